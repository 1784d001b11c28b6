"""Scaling, start-up, and the GIL: what the engine costs beyond its kernels.

python benchmarks/engine.py DATA [scaling] [startup] [gil] [held] [stages] [tuning]
"""

import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import simplejpeg
from product import WORKLOADS, images_per_second, open_layer, warm_up

from prefetch import open_source, proto

ROUNDS = 5


def rate(workload, data, seconds=1.5, **settings):
    with open_layer(workload, data, **settings) as layer:
        warm_up(layer)
        images_per_second(layer, 0.3)
        return images_per_second(layer, seconds)


def scaling(data):
    """Two transformers on two cores against one, alone on a core and with a core to spare."""
    cores = sorted(os.sched_getaffinity(0))
    for workload in ("raw256", "small", "jpeg256"):
        rates = collections.defaultdict(list)
        for _ in range(ROUNDS):
            for count, threads in ((1, 1), (2, 1), (2, 2)):
                os.sched_setaffinity(0, cores[:count])
                rates[count, threads].append(rate(workload, data, threads=threads))
        alone, spare, two = rates.values()
        gains = [
            statistics.median(b / a for a, b in zip(one, two, strict=True))
            for one in (alone, spare)
        ]
        print(f"{workload}: {gains[0]:.2f}x one core, {gains[1]:.2f}x one thread on two cores")
    os.sched_setaffinity(0, cores)
    buffers = np.ones((2, 40 << 20), np.float32)
    gain = statistics.median(fill_rate(buffers) / fill_rate(buffers[:1]) for _ in range(ROUNDS))
    print(f"only copying memory: {gain:.2f}x one thread")


def fill_rate(buffers):
    def fill(buffer):
        for _ in range(40):
            buffer[: len(buffer) // 2] = buffer[len(buffer) // 2 :]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(buffers)) as pool:
        list(pool.map(fill, buffers))
    return len(buffers) / (time.perf_counter() - start)


def tuning(data):
    """Automatic counts, from 3 s after construction, against each hand-set pair."""
    cores = len(os.sched_getaffinity(0))
    settings = [
        {},
        *({"parser_threads": p, "threads": t} for p, t in ((1, 1), (1, cores), (2, cores))),
    ]
    for workload in WORKLOADS:
        with contextlib.ExitStack() as stack:
            layers = []
            for counts in reversed(settings):  # the last, automatic one finds the index warm
                layers.insert(0, stack.enter_context(open_layer(workload, data, **counts)))
                warm_up(layers[0]) if counts else images_per_second(layers[0], 3)
            chosen = [layers[0].stats()[name] for name in ("parser_threads", "threads", "prefetch")]
            rates = {layer: [] for layer in layers}
            for turn in range(2 * len(layers)):  # in rotating order, so that none is favoured
                for layer in (layers * 3)[turn : turn + len(layers)]:
                    rates[layer].append(settled_rate(layer))
            auto, *by_hand = np.array(list(rates.values()))
            share = min(np.median(auto / each) for each in by_hand)
            start = time.perf_counter()
            while time.perf_counter() - start < 3:
                layers[0].forward()
                time.sleep(4 * layers[0].shape[0] / np.median(auto))
            slow = layers[0].stats()["threads"]
        print(
            f"{workload}: {chosen} gives {share:.0%} of the best; slow consumer: {slow} thread(s)"
        )


def settled_rate(layer):
    time.sleep(0.25)  # for the layer before to fill its queue and stop
    images_per_second(layer, 0.2)  # and to use up this one's
    return images_per_second(layer, 0.5)


def startup(data):
    """From starting Python to the first batch, and opening a million records."""
    for workload in ("raw256", "train"):
        code = f"import product; product.open_layer({workload!r}, {str(data)!r}).forward()"
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
            seconds.append(time.perf_counter() - start)
        print(f"{workload}: first batch after {statistics.median(seconds):.2f} s")
    with tempfile.TemporaryDirectory() as path:
        value = proto.Datum(channels=1, height=28, width=28, data=bytes(784)).SerializeToString()
        with lmdb.open(path, map_size=1 << 32) as env, env.begin(write=True) as txn:
            txn.cursor().putmulti(((b"%08d" % i, value) for i in range(10**6)), append=True)
        open_source(data / "small_lmdb")  # loads the kernel, which is part of the figures above
        for name in ("opening", "reopening"):
            start = time.perf_counter()
            open_source(path)
            print(f"{name} a million records: {time.perf_counter() - start:.3f} s")


def spin(seconds):
    """Run pure Python, and return loops per second."""
    start, loops = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for _ in range(2000):
            loops += 1
    return loops / (time.perf_counter() - start)


def gil(data):
    """One transformer beside a consumer that is busy in pure Python between batches."""
    kept = collections.defaultdict(list)
    with open_layer("train", data, threads=1, prefetch=24) as layer:
        warm_up(layer)
        for _ in range(ROUNDS):
            alone = images_per_second(layer, 1.5)
            # The queue is empty now, and deep enough that the worker is busy for the whole spin.
            # Whatever it has not done by then is left for the time that draining takes.
            beside = spin(seconds := 1.0)
            start = time.perf_counter()
            images = sum(len(layer.forward().data) for _ in range(24))
            done_during_spin = images - alone * (time.perf_counter() - start)
            kept["transformer"].append(done_during_spin / seconds / alone)
            time.sleep(24 * 64 / alone + 0.5)
            kept["consumer"].append(beside / spin(1.0))
            for _ in range(30):
                layer.forward()
    for name, shares in kept.items():
        print(f"the {name} keeps {statistics.median(shares):.0%} of its speed")


def held(data):
    """Time under the GIL, from py-spy's samples of whichever thread holds it."""
    for workload in ("train", "val", "jpeg256"):
        with open_layer(workload, data, threads=1) as layer, tempfile.NamedTemporaryFile() as out:
            warm_up(layer)
            flags = f"--gil --nonblocking --rate 2000 --duration 8 --format raw --pid {os.getpid()}"
            spy = subprocess.Popen(
                ["py-spy", "record", *flags.split(), "-o", out.name], stdout=subprocess.DEVNULL
            )
            images = 8 * images_per_second(layer, 9)
            spy.wait()
            samples = sum(int(line.split()[-1]) for line in Path(out.name).read_text().splitlines())
        print(f"{workload}: {1e6 * samples / 2000 / images:.1f} us per image under the GIL")


def stages(data):
    """CPU time per image in each call that releases the GIL, and outside them."""
    spent, lock = collections.Counter(), threading.Lock()

    def timed(name, function):
        def call(*args, **kwargs):
            start = time.thread_time()
            result = function(*args, **kwargs)
            with lock:
                spent[name] += time.thread_time() - start
            return result

        return call

    for workload in ("train", "val", "jpeg256"):  # a kernel cannot be compiled to call a timer
        rate(workload, data, seconds=0.1)
    simplejpeg.decode_jpeg = timed("libjpeg-turbo", simplejpeg.decode_jpeg)
    for module in [m for name, m in sys.modules.items() if name.startswith("prefetch.")]:
        for name, value in list(vars(module).items()):
            if getattr(value, "targetoptions", {}).get("nogil"):
                setattr(module, name, timed(name.strip("_"), value))
    for workload in ("train", "val", "jpeg256"):
        with open_layer(workload, data, threads=1) as layer:
            warm_up(layer)
            spent.clear()
            start = time.process_time()
            images = sum(len(layer.forward().data) for _ in range(120))
            spent["the rest"] = time.process_time() - start - sum(spent.values())
            parts = (f"{name} {1e6 * s / images:.0f}" for name, s in spent.most_common())
            print(f"{workload}, us per image: {', '.join(parts)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PREFETCH_CACHE_DIR"] = empty
        for part in sys.argv[2:] or ("scaling", "startup", "gil", "held", "stages", "tuning"):
            globals()[part](Path(sys.argv[1]).resolve())
