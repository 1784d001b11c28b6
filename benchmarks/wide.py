"""Time many kinds of input and setting, each beside its fastest peer. Prints a table, worst first.

    python benchmarks/wide.py DATA PEERS [--rounds 5] [--only PNG batch] [--publish]

DATA and PEERS are as for compare.py. Each peer is timed twice on a row, and the fastest then runs
in every round. `--publish` puts the table and its chart into docs/performance.md.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from compare import HERE, NAMES, medians
from publish import publish
from wide_commands import races, seconds_of
from wide_rows import ROWS, write_datasets


class Result(NamedTuple):
    ratio: float  # infinite if there is no peer
    name: str
    ours: str
    theirs: str = "none"

    def __str__(self):
        ratio = f"{self.ratio:.2f}x" if self.ratio < math.inf else ""
        return f"| {self.name} | {self.ours} | {self.theirs} | {ratio} |"


def serve(python, loader, root, seconds):
    """Start a loader's process, and return a function that times a row in it."""
    command = [python, HERE / "wide_loaders.py", loader, root]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def time_row(name):
        print(name, seconds * ROWS[name].patience, sep="\t", file=process.stdin, flush=True)
        rate = float(next(x for x in process.stdout if x.startswith("images/s")).split()[1])
        time.sleep(min(2, 0.1 + 6 * ROWS[name].batch / rate) if rate else 0)  # it fills its queue
        return rate

    time_row(next(iter(ROWS)))  # so that its imports slow nobody else down
    return time_row


def loader_rows(args, is_wanted):
    root = args.data / "wide"
    ours = serve(sys.executable, "prefetch", root, args.seconds)
    peers = {
        NAMES[peer]: serve(args.peers / peer / "bin/python", peer, root, args.seconds)
        for peer in ("dali", "pytorch", "tfdata")
    }
    for name in filter(is_wanted, ROWS):
        best = max(peers, key=lambda peer: max(peers[peer](name) for _ in range(2)))
        ratio, a, b = medians([(ours(name), peers[best](name)) for _ in range(args.rounds)])
        yield Result(ratio, name, f"{a:,.0f}", f"{best}: {b:,.0f}")


def command_rows(args, is_wanted, scratch):
    for name, race in races(args.data.absolute(), args.peers, scratch).items():
        if not is_wanted(name):
            continue
        if not race.compiles:
            seconds_of(race, race.ours, scratch)  # which compiles whatever it needs
        commands, rounds = (race.theirs or ["true"], race.ours), 1 if race.compiles else args.rounds
        ratio, b, a = medians(
            [[seconds_of(race, c, scratch) for c in commands] for _ in range(rounds)]
        )
        if race.peer:
            yield Result(ratio, name, f"{a:.2f} s", f"{race.peer}: {b:.2f} s")
        else:
            yield Result(math.inf, name, f"{a:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.6)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of rows' names")
    parser.add_argument("--publish", action="store_true")
    args, results = parser.parse_args(), []

    def is_wanted(name):
        return any(part in name for part in args.only)

    write_datasets(args.data)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFETCH_CACHE_DIR"] = f"{scratch}/cache"
        for rows in (command_rows(args, is_wanted, Path(scratch)), loader_rows(args, is_wanted)):
            for result in rows:
                print(result, file=sys.stderr, flush=True)
                results.append(result)
    results.sort()
    header = "| Row | prefetch | Fastest peer | Ratio |\n|---|---|---|---|"
    print(table := "\n".join([header, *map(str, results)]))
    if args.publish:
        ratios = [(each.name, each.ratio) for each in results if each.ratio < math.inf]
        publish("Other inputs and settings", table, "wide.svg", ratios)


if __name__ == "__main__":
    main()
