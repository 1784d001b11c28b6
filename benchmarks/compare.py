"""Time prefetch beside its peers, interleaved, and print the medians as a Markdown table.

    python benchmarks/compare.py DATA PEERS [--rounds 5] [--only train val] [--publish]

DATA comes from ../shared/bench/make_datasets.py. PEERS is a folder with an environment for each
peer, named after it (PEERS/dali/bin/python, ...); peers without one are left out. Every installed
peer is timed once on each workload, and the two fastest then run in every round. `--publish` puts
the table and its chart into docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from publish import publish

HERE = Path(__file__).parent
PEERS_SCRIPT = HERE.parents[1] / "shared" / "bench" / "peers.py"
NAMES = {
    "dali": "DALI", "ffcv": "FFCV", "tfdata": "tf.data", "turboloader": "TurboLoader",
    "mindspore": "MindSpore", "spdl": "SPDL", "pytorch": "PyTorch", "caffe": "Caffe",
}  # fmt: skip
MODES = {"later": "later epochs", "first": "first epoch", "cache": "cache"}
CANNOT = {"caffe": ("train", "val"), "turboloader": ("val", "jpeg256", "raw256", "small")}

# Our workload and mode, and the peers' workload that it is held against. A cache is compared only
# with peers that also hold decoded pixels.
ROWS = [
    *((name, mode, name) for name in ("train", "val", "jpeg256") for mode in ("later", "first")),
    ("raw256", "later", "raw256"),
    ("small", "later", "small"),
    ("train", "cache", "train_raw"),
    ("val", "cache", "raw256"),
    ("jpeg256", "cache", "raw256"),
]


def rate(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
    found = json.loads(result.stdout.splitlines()[-1])["images_per_s"]
    print(*(Path(str(word)).name for word in command[1:]), found, file=sys.stderr, flush=True)
    return found


def medians(pairs):
    """Return the median of the ratios, and of each side."""
    sides = map(statistics.median, zip(*pairs, strict=True))
    return statistics.median(a / b for a, b in pairs), *sides


def spread(pairs):
    """Return the range of the ratios."""
    ratios = [a / b for a, b in pairs]
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", default="4")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--only", nargs="+", help="workloads")
    parser.add_argument("--against", nargs="+", help="WORKLOAD=PEER,PEER: skip the screening")
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    common = (args.data, "--threads", args.threads, "--seconds", args.seconds)
    rows = [row for row in ROWS if not args.only or row[0] in args.only]

    def time_peer(peer, workload):
        python = args.peers / peer / "bin" / "python"
        if workload == "train_raw":
            return rate(python, HERE / "ffcv_raw.py", PEERS_SCRIPT, *common)
        return rate(python, PEERS_SCRIPT, peer, workload, *common)

    rivals = {"train_raw": ["ffcv"]}
    rivals |= {w: peers.split(",") for w, peers in (a.split("=") for a in args.against or ())}
    for workload in dict.fromkeys(row[2] for row in rows if row[2] not in rivals):
        able = [p for p in NAMES if (args.peers / p).exists() and workload not in CANNOT.get(p, ())]
        rivals[workload] = sorted(able, key=lambda peer: -time_peer(peer, workload))[:2]

    rates = defaultdict(list)
    for _ in range(args.rounds):
        for theirs in dict.fromkeys(row[2] for row in rows):
            for peer in rivals[theirs]:
                rates[theirs, peer].append(time_peer(peer, theirs))
            for ours, mode, _ in (row for row in rows if row[2] == theirs):
                command = (sys.executable, HERE / "product.py", ours, *common, "--mode", mode)
                rates[ours, mode].append(rate(*command))

    report(rows, rivals, rates, args.publish)


def report(rows, rivals, rates, publishes):
    lines = ["| Workload | When | prefetch | Fastest peer | Ratio | Range of rounds |"]
    lines.append("|---" * 6 + "|")
    bars = []
    for ours, mode, theirs in rows:
        peer = max(rivals[theirs], key=lambda name: statistics.median(rates[theirs, name]))
        pairs = list(zip(rates[ours, mode], rates[theirs, peer], strict=True))
        ratio, mine, other = medians(pairs)
        where = {ours: "", "train_raw": ", storing raw pixels"}.get(theirs, f" on `{theirs}`")
        lines.append(
            f"| `{ours}` | {MODES[mode]} | {mine:,.0f} "
            f"| {NAMES[peer]}{where}: {other:,.0f} "
            f"| **{ratio:.2f}x** | {spread(pairs)} |"
        )
        bars.append((f"{ours}, {MODES[mode]}", ratio))
    print(table := "\n".join(lines))
    if publishes:
        publish("Against other loaders", table, "headline.svg", bars)


if __name__ == "__main__":
    main()
