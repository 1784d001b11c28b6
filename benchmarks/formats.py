"""Time each storage format beside LMDB, and beside webdataset and tf.data on the same files.

    python benchmarks/formats.py DATA PEERS [--only train small indexing] [--rounds 11]

The files are written once, into DATA/formats. PEERS is as for compare.py; its `pytorch` environment
needs webdataset.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from compare import HERE, medians, rate
from product import WORKLOADS, steady_rate, warm_up

from prefetch import DataLayer, open_source

sys.path.insert(0, str(HERE.parent))
from tests.sources import writers

MILLION = 1_000_000


def datasets(data, workload):
    """Return each format's source, writing them if that has not been done."""
    root = data / "formats" / workload
    if not (root / "sources.json").exists():
        root.mkdir(parents=True)
        if workload == "train":
            paths = sorted((data / "folder").glob("*/*.jpg"))
            files, labels = [p.read_bytes() for p in paths], [int(p.parent.name[5:]) for p in paths]
            sources = writers.encoded_sources(root, files, labels)
        else:
            pixels = np.load(data / "small.npy")
            sources = writers.raw_sources(root, pixels, np.arange(len(pixels)) % 10)
        paths = {name: str(path) for name, path in sources.items() if isinstance(path, str | Path)}
        (root / "sources.json").write_text(json.dumps(paths))
    sources = json.loads((root / "sources.json").read_text())
    if workload == "small":
        sources["arrays"] = np.load(root / "x.npy"), np.load(root / "y.npy")
    return sources


def throughput(args, workload):
    sources, (_, batch_size, transform, _) = datasets(args.data, workload), WORKLOADS[workload]
    peers = {"tar": ("pytorch", "webdataset"), "tfrecord": ("tfdata", "tf.data")}

    def warm_layer(source):
        layer = DataLayer(source, batch_size, transform, threads=2, stored_order="RGB")
        warm_up(layer)
        return layer

    print(f"\n| `{workload}` from | Images/s | Against LMDB | Against a peer |\n|---|---|---|---|")
    lmdb = warm_layer(sources.pop("lmdb"))
    for name, source in sources.items():
        with warm_layer(source) as layer:  # short turns, as the machine's speed drifts
            pairs = [
                [steady_rate(x, args.seconds) for x in (layer, lmdb)] for _ in range(args.rounds)
            ]
        against_lmdb, ours, _ = medians(pairs)
        versus = ""
        if workload == "small" and name in peers:
            command = args.peers / peers[name][0] / "bin/python", HERE / "format_peers.py"
            theirs = max(rate(*command, name, source) for _ in range(2))
            versus = f"{ours / theirs:.1f}x {peers[name][1]}"
        print(f"| {name} | {ours:,.0f} | {against_lmdb:.2f} | {versus} |", flush=True)


def indexing(args):
    root, image = args.data / "formats/million", bytes(100)
    if not root.exists():
        record = writers.tfrecord([writers.example({"image": image, "label": 1})])
        writers.write(root / "tfrecord", record * MILLION)
        writers.write(root / "tfrecord gzip", gzip.compress(record * MILLION, 1))
        writers.write(root / "recordio", writers.ir_record(image, 1) * MILLION)
        writers.write(root / "mindrecord", writers.mindrecord([image] * MILLION, [1] * MILLION))
        run = writers.shard([image] * 100, [1] * 100)
        for number in range(MILLION // 100):
            writers.write(root / f"tar, 10,000 shards/{number:05d}.tar", run)
        datum = writers.encoded_datum(image, 1)
        writers.write_leveldb(root / "leveldb", [datum] * MILLION)
        names = [f"n{n // 1000:08d}/n{n // 1000:08d}_{n % 1000}.JPEG" for n in range(MILLION)]
        for name in names:
            writers.write(root / "folder" / name, b"")
        writers.write(root / "list", "".join(f"folder/{name} 1\n" for name in names).encode())
    print(
        "\n| A million records in | First open, s | Later, s | Bytes per record |\n"
        + "|---" * 4
        + "|"
    )
    for path in sorted(root.iterdir()):
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            assert len(open_source(path)) == MILLION
            seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        source = open_source(path)
        held = tracemalloc.get_traced_memory()[0] + mapped_tables()
        tracemalloc.stop()
        del source
        print(f"| {path.name} | {seconds[0]:.2f} | {seconds[1]:.2f} | {held / MILLION:.0f} |")


def mapped_tables():
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = (line[0].split("-") for line in lines if line[-1].endswith(".table"))
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--only", nargs="+", default=["train", "small", "indexing"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PREFETCH_CACHE_DIR"] = empty
        for part in args.only:
            indexing(args) if part == "indexing" else throughput(args, part)


if __name__ == "__main__":
    main()
