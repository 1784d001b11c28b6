"""Making test data with liblmdb, Pillow and hand-written bytes, not with the code under test."""

import contextlib
import io
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import lmdb
import numpy as np
from PIL import Image

from prefetch import DataLayer, Source, Transform
from prefetch.sources import Images, Records

ROOT = Path(__file__).parents[1]


def varint(value):
    value &= 2**64 - 1
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def field(number, value):
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    return varint(number << 3) + varint(int(value))


def dims(planes):
    return b"".join(field(number, size) for number, size in enumerate(planes.shape, 1))


def raw_datum(planes, label=0):
    if planes.dtype == np.float32:
        return dims(planes) + field(5, label) + b"".join(b"5" + v.tobytes() for v in planes.flat)
    return dims(planes) + field(4, planes.tobytes()) + field(5, label)


def encoded_datum(data, label=0):
    return field(4, data) + field(5, label) + field(7, 1)


def write_lmdb(path, values, **options):
    with (
        lmdb.open(str(path), map_size=1 << 30, lock=False, **options) as env,
        env.begin(write=True) as txn,
    ):
        for number, value in enumerate(values):
            txn.put(b"%08d" % number, value)
    return path


def raw_lmdb(path, images):
    return write_lmdb(path, (raw_datum(image, label) for label, image in enumerate(images)))


def photo(rng, height, width):
    """RGB pixels with smooth areas, hard edges and grain."""
    size = int(width), int(height)
    smooth = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize(size, Image.BICUBIC)
    blocks = Image.fromarray(rng.integers(0, 2, (9, 9, 3), np.uint8) * 120).resize(
        size, Image.NEAREST
    )
    grain = rng.normal(0, 8, (height, width, 3))
    return (
        (np.asarray(smooth) * 0.7 + np.asarray(blocks) + grain - 20).clip(0, 255).astype(np.uint8)
    )


def save_image(image, kind="JPEG", **options):
    out = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(out, kind, **options)
    return out.getvalue()


def pillow(data, mode="RGB"):
    return Image.open(io.BytesIO(data)).convert(mode)


class Memory(Source):
    """Image files or (channels, height, width) arrays in a list."""

    name = "memory"

    def __init__(self, items, fingerprint=None, before_read=None):
        self.items, self.fingerprint, self.before_read = items, fingerprint, before_read

    def __len__(self):
        return len(self.items)

    def read(self, indices):
        if self.before_read:
            self.before_read(indices)
        images = Images.blank(len(indices))
        for row, index in enumerate(indices):
            item = self.items[index]
            (images.put_file if isinstance(item, bytes) else images.put_pixels)(row, item)
        return Records(images, indices.copy())


def decoded(data, **settings):
    """One image file through a layer, as (height, width, channels)."""
    transform = Transform(
        **({} if "force_gray" in settings else {"channel_order": "RGB"}) | settings
    )
    with DataLayer(
        Memory([data]), 1, transform, phase="TEST", dtype="uint8", layout="NHWC"
    ) as layer:
        return layer.forward().data[0]


def stream(source, batch_size, transform=None, steps=1, **settings):
    """The data and record numbers of the first steps, joined."""
    with DataLayer(source, batch_size, transform, **settings) as layer:
        batches = [layer.forward() for _ in range(steps)]
    return np.concatenate([b.data for b in batches]), np.concatenate([b.index for b in batches])


def difference(a, b):
    return np.abs(np.asarray(a, np.float64) - np.asarray(b, np.float64))


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("prefetch-")]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


@contextlib.contextmanager
def switching_anywhere(paths, share, seed):
    """Pause after a share of the instructions of the source files under some paths."""
    chance = random.Random(seed).random

    def step(frame, event, argument):
        if chance() < share:
            time.sleep(chance() * 3e-4)
        return step

    def enter(frame, event, argument):
        frame.f_trace_opcodes = frame.f_code.co_filename.startswith(paths)
        return step if frame.f_trace_opcodes else None

    earlier = sys.gettrace(), threading.gettrace()
    sys.settrace(enter)
    threading.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(earlier[0])
        threading.settrace(earlier[1])
