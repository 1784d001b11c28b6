"""HDF5 files whose datasets share their first axis, as Caffe's `HDF5Data` layer reads them."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.errors import SourceError
from prefetch.extras import require
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.arrays import ArraySource
from prefetch.sources.formats.listing import text_lines
from prefetch.sources.options import Options
from prefetch.sources.samples.fields import image_name, layout_of
from prefetch.sources.storage import staging
from prefetch.sources.storage.shards import LocalShards

MAGIC = b"\x89HDF\r\n\x1a\n"
_UNPACKED_AT_ONCE = 32 << 20


def open_hdf5(places: Sequence[str], name: str, options: Options) -> Source:
    """Take HDF5 files, or text files that list them."""
    files = []
    for place in map(Path, places):
        with place.open("rb") as stream:
            is_list = b"\0" not in (start := stream.read(4096)) and not start.startswith(MAGIC)
        for number, line in text_lines(place) if is_list else ():
            for word in [line] if _listed(place, line).exists() else line.split():
                if not (file := _listed(place, word)).is_file():
                    raise SourceError(f"{place}:{number}: there is no file {word!r}")
                files.append(str(file))
        files += [] if is_list else [str(place)]
    if not files:
        raise SourceError(f"{name}: it lists no files")
    return _open_files(files, name, options)


def _listed(list_file: Path, name: str) -> Path:
    """Look in the working folder, as Caffe does, and then beside the list."""
    return Path(name) if Path(name).exists() else list_file.parent / name


def is_hdf5(_name: str, start: bytes) -> bool:
    """Recognise an HDF5 file, or a list of them."""
    return start.startswith(MAGIC) or bool(re.match(rb"\s*[^\0\n]*\.(h5|hdf5?)(\s+\D|\s*$)", start))


def _open_files(files: Sequence[str], name: str, options: Options) -> Source:
    """Open some files as one dataset."""
    described = [_describe(file) for file in files]
    shards = LocalShards.unindexed(files, [Path(file).stat() for file in files])
    keys = [key for key in described[0] if all(key in each for each in described)]
    if not keys:
        raise SourceError(f"{name}: its files have no dataset of numbers in common")
    columns = {key: _Column(shards, key, [each[key] for each in described]) for key in keys}
    pixels = columns.get(str(options.image or image_name(keys) or keys[0]))
    shape = pixels.shape[1:] if pixels else ()
    layout = options.stored_layout or (len(shape) == 3 and layout_of(shape)) or "CHW"
    source = _Hdf5Source(
        name,
        columns,
        dataclasses.replace(options, stored_layout=layout),
        order=options.order,
        keep_axes=True,
    )
    source.bounds = next(iter(columns.values())).bounds if pixels is None else pixels.bounds
    for key in (str(source.label_field or ""), *source.field_forms):
        if key and not np.array_equal(columns[key].bounds, source.bounds):
            raise SourceError(f"{name}: in one of its files, {key} has another number of rows")
    return source


class _Hdf5Source(ArraySource):
    format = "HDF5"
    bounds: Array

    def shard_bounds(self) -> Array:
        """Return where each file's rows start."""
        return self.bounds


@dataclasses.dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int | None  # None unless its rows lie plainly in the file


def _opened(file: str) -> Any:
    try:
        return require("h5py", "hdf5").File(file, "r", locking=False)
    except OSError as error:
        raise SourceError(f"{file}: not a whole HDF5 file: {error}") from None


def _describe(file: str) -> dict[str, _Stored]:
    found = {}
    with _opened(file) as root:
        names: list[str] = []
        root.visit(names.append)
        for name in names:
            item = root[name]
            if getattr(item, "shape", None) and item.dtype.kind in "buif":
                found[name] = _Stored(item.shape, item.dtype, item.id.get_offset())
    return found


class _Column:
    """One dataset, over all files. Rows are read without h5py, which admits one thread only."""

    def __init__(self, shards: LocalShards, key: str, parts: list[_Stored]) -> None:
        self._shards, self._key, self._parts = shards, key, parts
        self.bounds = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = (int(self.bounds[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*(part.dtype for part in parts)).newbyteorder("=")
        self._unpacked = functools.lru_cache(64)(self._unpack)

    def __getitem__(self, indices: Array) -> Array:
        files = np.searchsorted(self.bounds, indices, "right") - 1
        values = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for file in np.unique(files).tolist():
            part, own = self._parts[file], files == file
            if part.shape[1:] != self.shape[1:]:
                raise SourceError(
                    f"{self._shards.names[file]}: its {self._key} is {part.shape}, not {self.shape}"
                )
            rows = indices[own] - self.bounds[file]
            values[own] = (
                self._unpacked(file)[rows] if part.offset is None else self._read(file, part, rows)
            )
        return values

    def _read(self, file: int, part: _Stored, rows: Array) -> Array:
        size = part.dtype.itemsize * int(np.prod(part.shape[1:]))
        places = self._shards.rows_in(rows, np.full(len(rows), file))
        fetched, failures = self._shards.fetch(
            places, (part.offset or 0) + rows * size, np.full(len(rows), size)
        )
        if failures:
            raise SourceError(f"{self._shards.names[file]}: a row: {next(iter(failures.values()))}")
        data = fetched.data.reshape(len(rows), -1)[:, :size]
        return np.ascontiguousarray(data).view(part.dtype).reshape(-1, *part.shape[1:])

    def _unpack(self, file: int) -> Array:
        """Write a chunked or compressed dataset plainly to the cache folder, and map it."""
        path, part = self._shards.names[file], self._parts[file]
        size = part.dtype.itemsize * int(np.prod(part.shape))
        step = max(1, _UNPACKED_AT_ONCE * part.shape[0] // max(1, size))

        def contents() -> Any:
            with _opened(path) as root:
                for start in range(0, part.shape[0], step):
                    yield root[self._key][start : start + step].tobytes()

        def check(copy: staging.Copy) -> None:
            if copy.size != size:
                raise SourceError(f"{path}: {self._key} has changed since it was opened")

        try:
            name = derived.fingerprint(derived.file_identity(Path(path).stat()), self._key)
            copy = staging.staged(name, contents, size, check)
            return np.memmap(copy.path, part.dtype, "r", shape=part.shape).view(np.ndarray)
        except (OSError, ValueError) as error:
            raise SourceError(f"{path}: cannot read {self._key}: {error}") from None
