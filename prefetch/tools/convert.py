"""Any source to an LMDB of Datums, as Caffe's `convert_imageset` writes them."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prefetch import checks, proto
from prefetch.background import in_parallel
from prefetch.errors import ConfigError, SourceError
from prefetch.images.decode import Decoder
from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array
from prefetch.order import permutation
from prefetch.progress import progress_bar
from prefetch.sources import Source, open_source
from prefetch.sources.reading import read_records, refuse_empty
from prefetch.sources.samples.decoding import IMAGE_SUFFIXES
from prefetch.tools.common import PathLike, scratch_beside, thread_count
from prefetch.transform.spec import MAX_SIDE

log = logging.getLogger("prefetch")

_CHUNK = 8
_LONGEST_KEY = 511
_BYTES_PER_COMMIT = 64 << 20


class Conversion(NamedTuple):
    """What `convert` did."""

    written: int
    skipped: list[str]  # for each unreadable image, its name and the cause
    classes: list[str]  # in label order, if the source names them


class _Record(NamedTuple):
    key: bytes
    value: bytes  # empty if the image is unreadable
    detail: str  # its shape, or else the cause


@dataclass(frozen=True)
class _Settings:
    source: Source
    order: Array
    gray: bool
    size: tuple[int, int]
    encoded: bool
    encode_type: str
    apply_exif: bool


def convert(
    root: Any,
    database: PathLike,
    list_file: PathLike | None = None,
    *,
    gray: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    resize_height: int = 0,
    resize_width: int = 0,
    check_size: bool = False,
    encoded: bool = False,
    encode_type: str = "",
    apply_exif: bool = False,
    threads: int | None = None,
    progress: bool = False,
    **source_options: Any,
) -> Conversion:
    """Write the images that `list_file` names below `root`, or else those of the source `root`.

    Unreadable images are logged and left out, as in Caffe. `database` must not exist, and appears
    only once it is complete.
    """
    height = checks.whole_number("resize_height", resize_height, 0, MAX_SIDE)
    width = checks.whole_number("resize_width", resize_width, 0, MAX_SIDE)
    if bool(height) != bool(width):
        raise ConfigError("resize_height and resize_width must be set together")
    encode_type = encode_type.lstrip(".")
    if encode_type and f".{encode_type.lower()}" not in IMAGE_SUFFIXES:
        raise ConfigError(f"encode_type {encode_type!r} is not one of {', '.join(IMAGE_SUFFIXES)}")
    threads = thread_count(threads)
    target = Path(database)
    _refuse_existing(target)
    if list_file:
        root, source_options = list_file, {"format": "list", "root": root, **source_options}
    source = open_source(root, **source_options)
    refuse_empty(source)
    count, labels = len(source), source.blank_labels()
    if labels is not None and (labels.shape[1:] not in ((), (1,))):
        raise ConfigError(
            f"{source.name}: a Datum's label is one whole number, and these are {labels.dtype} of "
            f"shape {labels.shape[1:]}: choose another with label=, or pass label=False"
        )
    order = (
        permutation(count, checks.whole_number("seed", seed, 0)) if shuffle else np.arange(count)
    )
    settings = _Settings(
        source, order, gray, (height, width), encoded or bool(encode_type), encode_type, apply_exif
    )
    skipped: list[str] = []
    with closing(in_parallel(count, _CHUNK, threads, lambda: _Converter(settings))) as chunks:
        _write_new_database(target, _readable(chunks, count, check_size, skipped, progress))
    return Conversion(count - len(skipped), skipped, list(source.classes or ()))


class _Converter:
    """One thread's part of the work: from numbers in the list to records."""

    def __init__(self, settings: _Settings) -> None:
        self._settings, self._decoder = settings, Decoder()

    def __call__(self, numbers: range) -> list[_Record]:
        settings, records = self._settings, []
        indices = settings.order[numbers.start : numbers.stop]
        images, labels, _ = read_records(settings.source, indices, settings.apply_exif)
        for row, (number, index) in enumerate(zip(numbers, indices.tolist(), strict=True)):
            name = settings.source.key(index)
            key = os.fsencode(f"{number:08d}_{name}")[:_LONGEST_KEY]
            try:
                if row in images.failures:
                    raise ValueError(images.failures[row])
                datum, shape = self._datum(images, row, Path(name).suffix)
                label = {} if labels is None else {"label": _whole(labels[row].item())}
                value = proto.Datum(**datum, **label, encoded=settings.encoded).SerializeToString()
                records.append(_Record(key, value, "x".join(map(str, shape))))
            except ValueError as error:
                records.append(_Record(key, b"", f"{name}: {error}"))
        return records

    def _datum(
        self, images: Images, row: int, suffix: str
    ) -> tuple[dict[str, object], tuple[int, ...]]:
        settings, image = self._settings, images.rows[row]
        contents = images.file(row).tobytes() if image["kind"] >= Kind.ENCODED else b""
        if suffix.lower() not in IMAGE_SUFFIXES:
            suffix = "jpg" if image["kind"] == Kind.JPEG else "png"
        own, wanted = (
            name.lower().lstrip(".").replace("jpeg", "jpg")
            for name in (suffix, settings.encode_type or suffix)
        )
        is_changed = settings.size[0] or own != wanted or image["orientation"] > 1
        if contents and settings.encoded and not is_changed:
            shape = (1 if settings.gray else 3, int(image["height"]), int(image["width"]))
            self._decoder.check_file(contents)
            return {"data": contents}, shape
        if contents:
            planes = self._decoder.decode_file(
                contents, 1 if settings.gray else 3, settings.apply_exif
            )
        else:
            planes = _as_caffe_has_them(images.pixels(row), Order(image["order"]), settings)
        if settings.size[0]:
            planes = _resized(planes, settings.size)
        if settings.encoded:
            return {"data": _encoded(planes, wanted)}, planes.shape
        sides = dict(zip(("channels", "height", "width"), planes.shape, strict=True))
        if planes.dtype == np.uint8:
            return {**sides, "data": _planar_bytes(planes)}, planes.shape
        return {**sides, "float_data": planes.ravel().tolist()}, planes.shape


def _resized(planes: Array, size: tuple[int, int]) -> Array:
    import cv2

    pixels = cv2.resize(np.ascontiguousarray(planes.transpose(1, 2, 0)), size[::-1])
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _planar_bytes(planes: Array) -> bytes:
    import cv2

    pixels = planes.transpose(1, 2, 0)  # OpenCV separates channels much faster than NumPy does
    parts = cv2.split(pixels) if pixels.flags.c_contiguous else [planes]
    return b"".join(part.tobytes() for part in parts)


def _encoded(planes: Array, suffix: str) -> bytes:
    import cv2

    with suppress(cv2.error):
        done, encoded = cv2.imencode(f".{suffix}", np.ascontiguousarray(planes.transpose(1, 2, 0)))
        if done and planes.dtype == np.uint8:
            return encoded.tobytes()
    shape = "x".join(map(str, planes.shape))
    raise ValueError(f"{shape} {planes.dtype} cannot be stored as {suffix}")


def _whole(label: float) -> int:
    if label % 1:
        raise ConfigError(f"a Datum's label is one whole number, not {label}: pass label=False")
    return int(label)


def _as_caffe_has_them(planes: Array, order: Order, settings: _Settings) -> Array:
    """Return raw pixels in BGR if their order is known, or in grey."""
    import cv2

    if len(planes) != 3:
        return planes
    if order == Order.UNKNOWN and (settings.gray or settings.encoded):
        raise ConfigError(
            f"{settings.source.name}: say which order its colours have, with stored_order"
        )
    planes = planes[::-1] if order == Order.RGB else planes
    if settings.gray:
        pixels = np.ascontiguousarray(planes.transpose(1, 2, 0))
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[None]
    return planes


def _readable(
    chunks: Iterable[list[_Record]],
    total: int,
    check_size: bool,
    skipped: list[str],
    progress: bool,
) -> Iterator[_Record]:
    first: _Record | None = None
    with progress_bar(total, progress) as bar:
        for chunk in chunks:
            for record in chunk:
                if not record.value:
                    log.warning("skipped %s", record.detail)
                    skipped.append(record.detail)
                    continue
                first = first or record
                if check_size and record.detail != first.detail:
                    name = os.fsdecode(record.key).partition("_")[2]
                    raise SourceError(
                        f"{name} is {record.detail}, but the first image is {first.detail}"
                    )
                yield record
            bar.update(len(chunk))
    if first is None:
        raise SourceError(f"none of the {total} images could be read; the first was {skipped[0]}")


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise SourceError(f"{target} already exists, and is left as it is: choose another name")


def _write_new_database(target: Path, records: Iterable[_Record]) -> None:
    import lmdb

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(target) as scratch:
            partial, total = Path(scratch, "database"), 0
            with lmdb.open(str(partial), map_size=1 << 20, sync=False, lock=False) as environment:
                for pairs, size in _commits(records):
                    total += size
                    environment.set_mapsize(3 * total + (64 << 20))  # pages may be half empty
                    with environment.begin(write=True) as transaction:
                        transaction.cursor().putmulti(pairs)
                environment.sync(True)
            _refuse_existing(target)
            partial.rename(target)
    except (OSError, lmdb.Error) as error:
        raise SourceError(f"cannot write {target}: {error}") from error


def _commits(records: Iterable[_Record]) -> Iterator[tuple[list[tuple[bytes, bytes]], int]]:
    pairs, size = [], 0
    for key, value, _ in records:
        pairs.append((key, value))
        size += len(key) + len(value) + 32
        if size >= _BYTES_PER_COMMIT:
            yield pairs, size
            pairs, size = [], 0
    yield pairs, size
