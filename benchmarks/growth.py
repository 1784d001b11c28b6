"""Time opening and the turn of an epoch, and measure memory, from 100,000 to 10 million records.

python benchmarks/growth.py DATA
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from prefetch import DataLayer

sys.path.insert(0, str(Path(__file__).parents[1]))

SIZES = (100_000, 1_000_000, 10_000_000)
PIXELS = np.zeros((1, 4, 4), np.uint8)


def written(root, kind, count):
    from tests.sources import writers

    path, features = (
        root / f"{kind}-{count}",
        {"image": PIXELS.tobytes(), "label": 1, "height": 4, "width": 4},
    )
    if not path.exists() and kind == "lmdb":
        writers.write_lmdb(path, [writers.raw_datum(PIXELS)] * count)
    elif not path.exists():
        shard = writers.tfrecord([writers.example(features)]) * 10_000
        for number in range(count // 10_000):
            writers.write(path / f"{number:05d}", shard)
    return path


def measure(warm_up, path, shard_window):
    """Run in a process of its own, once kernels are loaded."""
    settings = {"shard_window": int(shard_window), "threads": 1, "parser_threads": 1, "prefetch": 4}
    with DataLayer(warm_up, 256, **settings) as layer:
        list(layer)
    before, start = psutil.Process().memory_info(), time.perf_counter()
    with DataLayer(path, 256, **settings) as layer:
        layer.forward()
        opening, waits = time.perf_counter() - start, []
        for epoch in range(5):
            layer.load_state_dict(
                layer.state_dict() | {"epoch": 2 * epoch, "position": len(layer.source) - 256 * 150}
            )
            for _ in layer:
                time.sleep(0.002)  # a consumer that the layer can keep up with
            start = time.perf_counter()
            next(iter(layer))
            waits.append(time.perf_counter() - start)
        after = psutil.Process().memory_info()
    own = (after.rss - after.shared) - (before.rss - before.shared)
    print(f"{opening:.2f}", f"{1e3 * max(waits):.2f}", f"{own / 1e6:.0f}")


def main(data):
    root = Path(data, "growth")
    root.mkdir(exist_ok=True)
    print("| Source | Records | First open, s | Later, s | Longest turn, ms | MB: first, later |")
    print("|---" * 6 + "|")
    for kind, window in (("lmdb", 0), ("tfrecord", 0), ("tfrecord", 4)):
        for count in SIZES:
            with tempfile.TemporaryDirectory() as empty:
                os.environ["PREFETCH_CACHE_DIR"] = empty
                command = [
                    sys.executable,
                    __file__,
                    written(root, kind, 10_000),
                    written(root, kind, count),
                    str(window),
                ]
                first, later = (
                    subprocess.check_output(command, text=True).split() for _ in range(2)
                )
            name = kind + ", shard-wise" * bool(window)
            print(
                f"| {name} | {count:,} | {first[0]} | {later[0]} | {later[1]} "
                f"| {first[2]}, {later[2]} |",
                flush=True,
            )


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else measure)(*sys.argv[1:])
