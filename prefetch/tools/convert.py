"""Images to an LMDB of Datums, as Caffe's `convert_imageset` does."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefetch import checks, machine, proto
from prefetch.engine.order import shuffled_order
from prefetch.engine.workers import in_parallel
from prefetch.errors import ConfigError, SourceError
from prefetch.images.decode import Decoder
from prefetch.images.probe import probe
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.listing import IMAGE_SUFFIXES, Entry, list_classes, read_list
from prefetch.tools.common import PathLike, progress_bar
from prefetch.transform.spec import MAX_SIDE

log = logging.getLogger("prefetch")

_CHUNK = 8
_LONGEST_KEY = 511
_BYTES_PER_COMMIT = 64 << 20


class Conversion(NamedTuple):
    """What `convert` did."""

    written: int
    skipped: list[str]  # for each unreadable image, its name and the cause
    classes: list[str]  # in label order, if the labels came from folders


class _Record(NamedTuple):
    key: bytes
    value: bytes  # empty if the image is unreadable
    detail: str  # its shape, or else the cause


@dataclass(frozen=True)
class _Settings:
    root: str
    entries: list[Entry]
    channels: int
    size: tuple[int, int]
    encoded: bool
    encode_type: str
    apply_exif: bool


def convert(
    root: PathLike,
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
) -> Conversion:
    """Write the images that `list_file` names below `root`, or else those in its class folders.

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
    threads = (
        machine.usable_cores()
        if threads is None
        else checks.whole_number("threads", threads, 1, 1024)
    )
    target = Path(database)
    _refuse_existing(target)
    classes, entries = ([], read_list(Path(list_file))) if list_file else list_classes(Path(root))
    if shuffle:
        positions = np.arange(len(entries))
        order = shuffled_order(
            checks.whole_number("seed", seed, 0), positions * 0, positions, len(entries)
        )
        entries = [entries[i] for i in order.tolist()]
    # Caffe glues the root to each name, so it may also be the start of a name.
    prefix = os.fspath(root)
    prefix += "/" if prefix and Path(prefix).is_dir() and not prefix.endswith("/") else ""
    settings = _Settings(
        prefix,
        entries,
        1 if gray else 3,
        (height, width),
        encoded or bool(encode_type),
        encode_type,
        apply_exif,
    )
    skipped: list[str] = []
    with closing(
        in_parallel(len(entries), _CHUNK, threads, lambda: _Converter(settings))
    ) as chunks:
        _write_new_database(target, _readable(chunks, len(entries), check_size, skipped, progress))
    return Conversion(len(entries) - len(skipped), skipped, classes)


class _Converter:
    """One thread's part of the work: from numbers in the list to records."""

    def __init__(self, settings: _Settings) -> None:
        self._settings, self._decoder = settings, Decoder()

    def __call__(self, numbers: range) -> list[_Record]:
        return [self._record(number, self._settings.entries[number]) for number in numbers]

    def _record(self, number: int, entry: Entry) -> _Record:
        settings = self._settings
        key, path = (
            os.fsencode(f"{number:08d}_{entry.name}")[:_LONGEST_KEY],
            settings.root + entry.name,
        )
        try:
            contents = Path(path).read_bytes()
            pixels = self._decoder.decode_file(contents, settings.channels, settings.apply_exif)
            datum, shape = self._datum(contents, pixels, Path(path).suffix)
        except OSError as error:
            return _Record(key, b"", f"{path}: {error.strerror}")
        except ValueError as error:
            return _Record(key, b"", f"{path}: {error}")
        value = proto.Datum(
            **datum, label=entry.label, encoded=settings.encoded
        ).SerializeToString()
        return _Record(key, value, "x".join(map(str, shape)))

    def _datum(
        self, contents: bytes, planes: Array, suffix: str
    ) -> tuple[dict[str, object], tuple[int, ...]]:
        import cv2

        settings, pixels = self._settings, planes.transpose(1, 2, 0)
        if settings.size[0]:
            pixels = np.atleast_3d(cv2.resize(np.ascontiguousarray(pixels), settings.size[::-1]))
        height, width, channels = pixels.shape
        own, wanted = (
            name.lower().lstrip(".").replace("jpeg", "jpg")
            for name in (suffix, settings.encode_type or suffix)
        )
        datum: dict[str, object] = {"data": contents}
        if not settings.encoded:
            planar = pixels.transpose(2, 0, 1).tobytes()
            datum = {"channels": channels, "height": height, "width": width, "data": planar}
        elif settings.size[0] or own != wanted or (settings.apply_exif and _is_turned(contents)):
            if f".{wanted}" not in IMAGE_SUFFIXES:
                raise ValueError("its name does not say which format to store: set encode_type")
            data = b""
            with suppress(cv2.error):
                done, encoded = cv2.imencode(f".{wanted}", np.ascontiguousarray(pixels))
                data = encoded.tobytes() if done else b""
            if not data:
                raise ValueError(f"{channels}x{height}x{width} cannot be stored as {wanted}")
            datum = {"data": data}
        return datum, (channels, height, width)


def _is_turned(contents: bytes) -> bool:
    images = Images.blank(1)
    images.put_file(0, contents)
    probe(images, apply_exif=True)
    return bool(images.rows["orientation"][0] > 1)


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
        with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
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
