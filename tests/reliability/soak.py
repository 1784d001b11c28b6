"""Long runs that must leave threads, descriptors and memory flat.

make soak [LAYERS=10000] [MINUTES=20]
"""

import contextlib
import gc
import logging
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from prefetch import DataLayer, RecordError, recipes
from tests.sources import writers
from tests.support import engine_threads, eventually, photo, save_image

RICH = {"trivial_augment": True, "erase_prob": 0.5, "mixup_alpha": 1, "num_classes": 5}


def datasets(folder):
    rng = np.random.default_rng(0)
    files = [save_image(photo(rng, *rng.integers(90, 200, 2)), quality=95) for _ in range(24)]
    files[7] = files[7][:999]
    return list(writers.encoded_sources(folder, files, [n // 5 for n in range(24)]).values())


def usage():
    """Return threads, descriptors, maps and resident megabytes."""
    gc.collect()
    process = psutil.Process()
    maps = Path("/proc/self/maps").read_text().count("\n")
    return threading.active_count(), process.num_fds(), maps, process.memory_info().rss >> 20


def abandon_layers(sources, count, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        transform = recipes.imagenet_train(16, **(RICH if rng.random() < 0.3 else {}))
        settings = {"threads": int(rng.integers(1, 5)), "shard_window": int(rng.integers(2))}
        settings |= {
            "cache": int(rng.choice([0, 1 << 20])),
            "on_error": str(rng.choice(["raise", "skip"])),
        }
        layer = DataLayer(
            sources[rng.integers(len(sources))], 64, transform, last_batch="pad", **settings
        )
        with contextlib.suppress(RecordError):
            for _ in range(rng.integers(3)):
                next(iter(layer))
        if rng.random() < 0.3:
            layer.close()
        elif rng.random() < 0.3:
            layer.cycle = layer
    del layer
    assert eventually(lambda: gc.collect() is None or not engine_threads())
    return usage()


def run_epochs(layers, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for layer in layers:
            for _ in layer:
                layer.state_dict()
    return usage()


def assert_flat(readings):
    (threads, descriptors, maps, megabytes), last = readings[0], readings[-1]
    assert last[0] <= threads + 2, readings
    assert last[1] <= descriptors + 4, readings
    assert last[2] <= maps + 100, readings
    assert last[3] <= megabytes + 50, readings


def main(count, minutes):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREFETCH_CACHE_DIR"] = f"{folder}/cache"
        sources = datasets(Path(folder))
        abandon_layers(sources, 150, seed=99)  # load every kernel and library
        readings = [abandon_layers(sources, int(count) // 10, seed) for seed in range(10)]
        print(f"after each tenth of {count} layers:", *readings, flush=True)
        assert_flat(readings)
        transform = recipes.imagenet_train(64, **RICH)
        layers = [
            DataLayer(source, 8, transform, on_error="skip", threads=1, parser_threads=1)
            for source in sources
        ]
        readings = [run_epochs(layers, 6 * float(minutes)) for _ in range(10)]
        print(
            f"over {sum(x.epoch for x in layers):,} epochs in {minutes} minutes:",
            *readings,
            flush=True,
        )
        for layer in layers:
            layer.close()
        assert_flat(readings[1:])


if __name__ == "__main__":
    main(*sys.argv[1:])
