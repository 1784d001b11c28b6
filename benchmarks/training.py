"""Time what a training script uses: the PyTorch loader, the full recipe, and resuming.

    python benchmarks/training.py DATA PEERS [--only torch recipe resume] [--rounds 5]

DATA and PEERS are as for compare.py.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from compare import HERE, medians, rate, spread
from product import WORKLOADS, steady_rate, warm_up

from prefetch import DataLayer, recipes

FULL_RECIPE = recipes.imagenet_train(
    trivial_augment=True, augment_interpolation="bilinear", erase_prob=0.1, mixup_alpha=0.2,
    num_classes=1000,
)  # fmt: skip


def ratio(first, second, rounds):
    pairs = [(first(), second()) for _ in range(rounds)]
    median, a, b = medians(pairs)
    return f"{a:,.0f} against {b:,.0f}: {median:.2f}x ({spread(pairs)})"


def torch(args):
    from prefetch.torch import Loader

    for name in ("train", "raw256", "small"):
        database, batch_size, transform, _ = WORKLOADS[name]
        arguments, settings = (
            (args.data / database, batch_size, transform),
            {"threads": 2, "stored_order": "BGR"},
        )
        with Loader(*arguments, **settings) as loader, DataLayer(*arguments, **settings) as layer:
            warm_up(loader)
            warm_up(layer)
            timers = [lambda each=each: steady_rate(each, 0.5) for each in (loader, layer)]
            print(f"{name}, Loader and DataLayer:", ratio(*timers, 8 * args.rounds))


def recipe(args):
    peer = (args.peers / "pytorch/bin/python", HERE / "training_peer.py", args.data / "folder")
    with DataLayer(args.data / "folder", 64, FULL_RECIPE, threads=2) as layer:
        warm_up(layer)
        theirs = lambda: max(rate(*peer, kind) for kind in ("tensor", "pillow"))  # noqa: E731
        print(
            "full recipe, and torchvision:",
            ratio(lambda: steady_rate(layer, 4), theirs, args.rounds),
        )


def resume(args):
    pixels = np.load(args.data / "small.npy")
    source = np.broadcast_to(pixels[0], (1_000_000, *pixels.shape[1:]))
    with DataLayer(source, 256, recipes.cifar_train()) as layer:
        layer.forward()
        state = layer.state_dict() | {"epoch": 89, "position": 999_000}
    start = time.perf_counter()
    with DataLayer(source, 256, recipes.cifar_train()) as layer:
        layer.load_state_dict(state)
        layer.forward()
        print(f"a new layer, resumed at record 999,000: {time.perf_counter() - start:.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--only", nargs="+", default=["torch", "recipe", "resume"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PREFETCH_CACHE_DIR"] = empty
        for part in args.only:
            globals()[part](args)


if __name__ == "__main__":
    main()
