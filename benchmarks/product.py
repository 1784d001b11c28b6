"""Time prefetch on one workload through its public API, as peers.py times a peer. Prints JSON.

python benchmarks/product.py WORKLOAD DATA [--mode later|first|cache] [--threads N]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from prefetch import DataLayer, Transform, open_source, recipes

NORMALISE = {
    "channel_order": "RGB",
    "mean_value": [123.675, 116.28, 103.53],
    "std_value": [58.395, 57.12, 57.375],
}
CROP_227 = Transform(crop_size=227, mirror=True, **NORMALISE)

# name: (LMDB, batch size, transform, output side)
WORKLOADS = {
    "train": ("encoded_lmdb", 64, recipes.imagenet_train(), 224),
    "val": ("encoded_lmdb", 64, recipes.imagenet_val(), 224),
    "jpeg256": ("jpeg256_lmdb", 64, CROP_227, 227),
    "raw256": ("raw256_lmdb", 64, CROP_227, 227),
    "small": ("small_lmdb", 256, recipes.cifar_train(), 32),
}


def open_layer(workload, data, batch_size=None, **settings):
    database, usual_batch_size, transform, side = WORKLOADS[workload]
    batch_size = batch_size or usual_batch_size
    source = open_source(Path(data, database), stored_order="BGR")
    layer = DataLayer(source, batch_size, transform, **settings)
    assert layer.shape == (batch_size, 3, side, side)
    return layer


def warm_up(layer):
    """Run one whole epoch, which fills the seek index and the cache."""
    for _ in range(len(layer) + 1):
        layer.forward()


def images_per_second(layer, seconds):
    start, images = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        images += len(layer.forward().data)
    return images / (time.perf_counter() - start)


def steady_rate(layer, seconds):
    images_per_second(layer, 0.15)  # what was prefetched meanwhile does not count
    found = images_per_second(layer, seconds)
    time.sleep(0.15)  # it fills its queue
    return found


def first_epoch(workload, data, **settings):
    """Count from construction, in a process that has loaded no kernel yet."""
    start = time.perf_counter()
    with open_layer(workload, data, **settings) as layer:
        return sum(len(batch.data) for batch in layer) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--mode", choices=["later", "first", "cache"], default="later")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PREFETCH_CACHE_DIR"] = empty
        if args.mode == "first":
            rate = first_epoch(args.workload, args.data, threads=args.threads)
        else:
            cache = args.mode == "cache"
            with open_layer(args.workload, args.data, threads=args.threads, cache=cache) as layer:
                warm_up(layer)
                rate = images_per_second(layer, args.seconds)
    print(json.dumps({"workload": args.workload, "mode": args.mode, "images_per_s": round(rate)}))


if __name__ == "__main__":
    main()
