"""Mutation fuzzing of everything that we parse ourselves, with Numba's bounds checks on.

    make fuzz [INPUTS=100000] [TARGETS="jpeg tar"]

Checksums are mended after most mutations, so that these reach the code behind them.
"""

import contextlib
import faulthandler
import gzip
import json
import logging
import os
import pickle
import resource
import struct
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from prefetch import PrefetchError, derived, open_source
from prefetch.config import read_prototxt
from prefetch.images.decode import Decoder, whole_windows
from prefetch.images.jpeg.index import SeekIndex
from prefetch.images.png import PngDecoder
from prefetch.images.probe import probe
from prefetch.images.table import Images, Kind, Order
from prefetch.sources.formats.datum import parse_datums
from tests.images.test_jpeg import random_jpeg
from tests.images.test_png import random_png
from tests.sources import writers
from tests.sources.writers import example, masked, write
from tests.support import ROOT, encoded_datum, field, photo, raw_datum, save_image, write_lmdb

EDGES = [
    0,
    1,
    7,
    0x7F,
    0x80,
    0xFF,
    0xFFFF,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63 - 1,
    2**63,
    2**64 - 1,
]
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
PNG = save_image(PIXELS, "PNG")
OUT_OF_BOUNDS = "index is out of bounds"  # as Numba words it
TARGETS = {}
byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 moved it


def target(function):
    TARGETS[function.__name__] = function
    return function


def mutated(rng, data, hot=None, resize=True):
    """Change a few places, most of them among `hot`, where the structure lies."""
    copy = bytearray(data)
    for _ in range(rng.geometric(0.6)):
        at = int(
            hot[rng.integers(len(hot))]
            if hot is not None and rng.random() < 0.85
            else rng.integers(len(copy) + 1)
        )
        size, kind = 1 << int(rng.integers(4)), rng.integers(7 if resize else 4)
        if kind == 0 and at < len(copy):
            copy[at] ^= 1 << int(rng.integers(8))
        elif kind == 1:
            edge = EDGES[rng.integers(len(EDGES))] % 256**size
            copy[at : at + size] = edge.to_bytes(size, "little" if rng.random() < 0.7 else "big")
        elif kind == 2:
            copy[at : at + size] = rng.bytes(size)
        elif kind == 3:
            copy[at : at + size] = copy[rng.integers(len(copy) + 1) :][:size].ljust(size, b"7")
        elif kind == 4:
            del copy[at : at + size]
        elif kind == 5:
            copy[at:at] = copy[rng.integers(len(copy) + 1) :][: 8 * size]
        elif rng.random() < 0.3:
            del copy[at:]
    return bytes(copy if resize else copy[: len(data)])


def owned(owners):
    for owner in owners:
        if isinstance(owner, list):
            yield from owned(owner)
        else:
            yield byte_bounds(owner)


def check_rows(images):
    """Kernels trust addresses, so each row must lie within memory that its table keeps alive."""
    assert not any(OUT_OF_BOUNDS in cause for cause in images.failures.values()), images.failures
    bounds = list(owned(images.owners))
    for row in np.flatnonzero(images.rows["kind"]).tolist():
        is_file = images.rows["kind"][row] >= Kind.ENCODED
        low, high = byte_bounds((images.file if is_file else images.pixels)(row))
        assert low == high or any(start <= low < high <= end for start, end in bounds)
    return not images.failures


def exercise(path, **options):
    """Read a dataset in every way. Return whether all of it is sound."""
    try:
        source = open_source(path, **options)
        indices = np.arange(min(len(source), 6))
        sound = len(source) > 0 and check_rows(source.read(indices).images)
        for index in indices[-2:].tolist():
            source.key(index)
            source.read_sample(index)
        source.read_labels(indices[:1])
    except PrefetchError as error:
        assert OUT_OF_BOUNDS not in str(error), error  # noqa: PT017
        return False
    return sound


def decode_window(rng, decoder, data):
    images = Images.blank(1)
    images.put_file(0, data)
    probe(images, apply_exif=True)
    windows = whole_windows(images, 3)
    for start, size in (("top", "height"), ("left", "width")):
        whole = max(1, int(windows[size][0]))
        windows[start] = rng.integers(whole)
        windows[size] = rng.integers(1, min(99, whole - windows[start][0]) + 1)
    decoder.decode(images, windows, np.zeros(1, np.int64))
    return images


@target
def jpeg(rng, _folder):
    decoder = Decoder()
    while True:
        data = random_jpeg(rng)
        if rng.random() < 0.2:
            exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
            data = save_image(photo(rng, 50, 70), exif=exif, progressive=rng.random() < 0.3)
        for _ in range(50):
            hot = range(min(650, len(data))) if rng.random() < 0.5 else None
            yield check_rows(decode_window(rng, decoder, mutated(rng, data, hot)))


@target
def png(rng, _folder):
    decoder = PngDecoder()
    while True:
        data = random_png(rng, lambda rows: mutated(rng, rows) if rng.random() < 0.5 else rows)
        for copy in (data, *(mutated(rng, data, range(45)) for _ in range(3))):
            images = Images.blank(1)
            images.put_file(0, copy)
            probe(images, apply_exif=False)
            decoder.decode(images, whole_windows(images, 3))
            yield check_rows(images) and images.rows["kind"][0] == Kind.BYTES


@target
def datum(rng, _folder):
    tensors = field(
        1, b"".join(field(1, n) for n in (2, 4, 3)) + field(2, 3) + field(5, PIXELS.tobytes())
    )
    seeds = [
        raw_datum(PIXELS, 3),
        raw_datum(PIXELS.astype("f4")),
        encoded_datum(PNG),
        tensors + field(1, field(2, 2) + field(4, b"\5")),
    ]
    while True:
        data = np.frombuffer(mutated(rng, seeds[rng.integers(4)]), np.uint8)
        yield check_rows(parse_datums(data, np.array([[0, len(data)]]), Order.UNKNOWN).images)


@target
def lmdb(rng, folder):
    values = [raw_datum(np.zeros((1, 1, size), np.uint8)) for size in [5000, 9, *[600] * 14]]
    data = (write_lmdb(folder / "clean", values) / "data.mdb").read_bytes()
    hot = [at for at in range(len(data)) if at % 4096 < 160 and (data[at] or at % 4096 < 24)]
    hot += [
        at + i for at in range(len(data)) if data[at + 8 : at + 14] == b"000000" for i in range(8)
    ]
    while True:
        yield exercise(write(folder / "db", mutated(rng, data, hot, resize=rng.random() < 0.1)))


@target
def leveldb(rng, folder):
    values = [raw_datum(np.zeros((1, 2, size), np.uint8)) for size in (9, 40, 5)]
    kinds = [(True, None), (True, "snappy"), (False, None)]
    databases = [
        writers.write_leveldb(folder / str(n), values, compact, compression=c)
        for n, (compact, c) in enumerate(kinds)
    ]
    files = [
        (p, p.read_bytes())
        for db in databases
        for p in sorted(db.iterdir())
        if p.stat().st_size and p.name[0] in "0M"
    ]
    ends = {
        path: next((n for n in range(len(data)) if masked(data[:n]) == data[n : n + 4]), 0)
        for path, data in files
    }
    while True:
        path, data = files[rng.integers(len(files))]
        copy = bytearray(mutated(rng, data, resize=rng.random() < 0.2))
        if end := ends[path]:  # of a table's first block
            copy[end : end + 4] = masked(bytes(copy[:end]))
        at = 0
        while path.suffix != ".ldb" and at + 7 <= len(copy):  # of a log's fragments
            after = at + 7 + int.from_bytes(copy[at + 4 : at + 6], "little")
            copy[at : at + 4], at = masked(bytes(copy[at + 6 : after])), after
        write(path, copy)
        yield exercise(path.parent)
        write(path, data)


@target
def tfrecord(rng, folder):
    bare = {"image": PIXELS.tobytes(), "label": 1, "height": 2, "width": 4, "depth": 3}
    seeds = [
        example(bare),
        example(bare, packed=False),
        example({"image": PNG, "label": 2, "box": [0.5]}),
    ]
    while True:
        payload = seeds[rng.integers(3)]
        data = writers.tfrecord([payload, mutated(rng, payload), payload][rng.integers(2) :])
        if rng.random() < 0.2:
            data = mutated(rng, data)
        elif rng.random() < 0.05:
            size = struct.pack("<Q", EDGES[rng.integers(len(EDGES))])
            data += size + masked(size) + bytes(20)
        yield exercise(write(folder / "a", data), format="tfrecord", salvage=rng.random() < 0.5)


@target
def recordio(rng, folder):
    split = writers.RECORDIO_MAGIC * 2 + PNG[:21]
    data = b"".join(
        writers.ir_record(x, y, n)
        for n, (x, y) in enumerate([(PNG[:9], 1), (split, [1, 2]), (split, 3)])
    )
    while True:
        yield exercise(
            write(folder / "a", mutated(rng, data)), format="recordio", salvage=rng.random() < 0.5
        )


@target
def tar(rng, folder):
    members = [
        ("a.cls", b"1"),
        ("a.png", PNG),
        ("d/" * 55 + "b.cls", b"2"),
        ("d/" * 55 + "b.npy", writers.npy(PIXELS)),
    ]
    seeds = [
        writers.tar(members, kind)[:9216]
        for kind in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    ]
    hots = [[at for at, byte in enumerate(data) if byte] for data in seeds]
    while True:
        number = rng.integers(3)
        copy = bytearray(mutated(rng, seeds[number], hots[number], resize=rng.random() < 0.1))
        for at in range(0, len(copy) - 511, 512) if rng.random() < 0.9 else ():
            if seeds[number][at + 257 : at + 262] == b"ustar":
                copy[at + 148 : at + 156] = b" " * 8
                copy[at + 148 : at + 155] = b"%06o\0" % sum(copy[at : at + 512])
        yield exercise(write(folder / "a", copy), format="webdataset", salvage=rng.random() < 0.5)


@target
def mindrecord(rng, folder):
    data = writers.mindrecord([PNG[:20]] * 3, [1, 2, 3], "a")
    size = 8 + data[0] + 256 * data[1]
    hot, words = (
        [*range(8), *range(4096, len(data))],
        [-1, 0, 1, 2**70, 0.5, "x", "int64", None, [], {}],
    )

    def altered(value):
        if isinstance(value, dict | list) and value and rng.random() < 0.85:
            key = (
                list(value)[rng.integers(len(value))]
                if isinstance(value, dict)
                else rng.integers(len(value))
            )
            value[key] = altered(value[key])
            return value
        return words[rng.integers(len(words))]

    while True:
        copy = mutated(rng, data, hot)
        if rng.random() < 0.4:
            text = json.dumps(altered(json.loads(data[8:size]))).encode()
            copy = (struct.pack("<Q", len(text)) + text).ljust(4096, b"\0") + data[4096:]
        yield exercise(write(folder / "a", copy), format="mindrecord")


@target
def pickles(rng, folder):
    batch = {"data": np.zeros((1, 3072), np.uint8), "labels": [np.int64(1)], "filenames": [b"a"]}
    seeds = [pickle.dumps(batch, protocol) for protocol in (2, 3, 4, 5)]
    hots = [[at for at, byte in enumerate(data) if byte] for data in seeds]
    while True:
        number = rng.integers(4)
        yield exercise(
            write(folder / "a", mutated(rng, seeds[number], hots[number])), format="cifar"
        )


@target
def arrays(rng, folder):
    seeds = [
        ("numpy", writers.npy(PIXELS)),
        ("mnist", writers.idx(PIXELS)),
        ("mnist", gzip.compress(writers.idx(PIXELS))),
    ]
    while True:
        kind, data = seeds[rng.integers(3)]
        yield exercise(write(folder / "a", mutated(rng, data)), format=kind, label=False)


@target
def lists(rng, folder):
    write(folder / "a b.png", PNG)
    while True:
        name, text = [
            ("l.txt", b"a b.png 1\na b.png -22\r\n"),
            ("l.lst", b"0\t1.5\t2\ta b.png\n1\t3\ta b.png\n"),
        ][rng.integers(2)]
        yield exercise(write(folder / name, mutated(rng, text)))


@target
def prototxt(rng, folder):
    seeds = [path.read_bytes() for path in sorted((ROOT / "configs").iterdir())]
    seeds = [data[data.index(b"layer {") : data.index(b"\n}") + 2] for data in seeds]
    while True:
        with contextlib.suppress(PrefetchError):
            yield bool(
                read_prototxt(write(folder / "a", mutated(rng, seeds[rng.integers(len(seeds))])))
            )
            continue
        yield False


@target
def offset_cache(rng, _folder):
    table, path = np.arange(40), derived.folder() / "a.table"
    derived.remember("a", table)
    data = path.read_bytes()
    while True:
        write(path, mutated(rng, data))
        found = derived.recall("a")
        assert found is None or np.array_equal(found, table)
        yield found is not None


@target
def seek_index(rng, _folder):
    data, index = save_image(photo(rng, 90, 120), quality=98), SeekIndex("a", 1)
    decoder = Decoder(index)
    whole = decoder.decode_file(data, 3).copy()
    clean, index.writable = index.path.read_bytes(), False
    while True:
        copy = write(
            index.path, mutated(rng, clean, range(48) if rng.random() < 0.5 else None)
        ).read_bytes()
        images = decode_window(rng, decoder, data)
        pixels, (top, left) = images.pixels(0), images.rows[["top", "left"]][0].item()
        expected = whole[:, top:, left:][:, : pixels.shape[1], : pixels.shape[2]]
        assert np.array_equal(
            pixels[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2]
        )  # chroma differs at a cut
        yield copy[: len(clean)] == clean


def main(count, *names):
    assert os.environ.get("NUMBA_BOUNDSCHECK") == "1"
    logging.disable()
    warnings.simplefilter("ignore")
    os.environ["PREFETCH_MAX_PIXELS"] = "4000000"
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            os.environ["PREFETCH_CACHE_DIR"] = folder
            inputs, sound = TARGETS[name](np.random.default_rng(0), Path(folder)), 0
            started = time.perf_counter()
            for number in range(int(count)):
                if number % 100 == 0:  # long enough to compile
                    faulthandler.dump_traceback_later(120, exit=True)
                sound += bool(next(inputs))
            print(
                f"{name} {count} inputs, {sound} sound, {time.perf_counter() - started:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
