"""Time many kinds of input and setting, each beside its fastest peer. Prints a table, worst first.

    python benchmarks/wide.py DATA PEERS [--rounds 5] [--only PNG batch]

DATA and PEERS are as for compare.py. Each peer is timed once on a row, and the fastest then runs
in every round.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compare import HERE
from wide_rows import ROWS, write_datasets

NAMES = {"dali": "DALI", "pytorch": "PyTorch", "tfdata": "tf.data"}


def serve(python, loader, root):
    """Start a loader's process, and return a function that times a row in it."""
    command = [python, HERE / "wide_loaders.py", loader, root]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def time_row(name, seconds):
        print(name, seconds, sep="\t", file=process.stdin, flush=True)
        rate = float(
            next(line for line in process.stdout if line.startswith("images/s")).split()[1]
        )
        time.sleep(min(2, 0.1 + 6 * ROWS[name].batch / rate) if rate else 0)  # it fills its queue
        return rate

    return time_row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.6)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of rows' names")
    args = parser.parse_args()
    root, results = write_datasets(args.data), []
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PREFETCH_CACHE_DIR"] = empty
        ours = serve(sys.executable, "prefetch", root)
        peers = {peer: serve(args.peers / peer / "bin/python", peer, root) for peer in NAMES}
        for name in (name for name in ROWS if any(part in name for part in args.only)):
            best = max(peers, key=lambda peer: peers[peer](name, args.seconds))
            pairs = [
                (ours(name, args.seconds), peers[best](name, args.seconds))
                for _ in range(args.rounds)
            ]
            ratio = statistics.median(a / b for a, b in pairs)
            a, b = (statistics.median(rates) for rates in zip(*pairs, strict=True))
            results.append(
                (ratio, f"| {name} | {a:,.0f} | {NAMES[best]}: {b:,.0f} | {ratio:.2f}x |")
            )
            print(results[-1][1], file=sys.stderr, flush=True)
    print("| Row | prefetch | Fastest peer | Ratio |\n|---|---|---|---|")
    print(*(line for _, line in sorted(results)), sep="\n")


if __name__ == "__main__":
    main()
