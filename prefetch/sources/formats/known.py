"""Every format by name: how its files are recognised, and how they are opened."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from prefetch.sources.base import Source
from prefetch.sources.formats import arrays, cifar, databases, hdf5, image_files, mnist
from prefetch.sources.formats.leveldb import LevelDb
from prefetch.sources.formats.lmdb import BTree
from prefetch.sources.formats.mindrecord import MindRecordSource
from prefetch.sources.formats.recordio import RecordIoSource
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.formats.tfrecord import TfRecordSource
from prefetch.sources.formats.webdataset import WebDatasetSource
from prefetch.sources.options import Options
from prefetch.sources.samples.decoding import NPY_MAGIC
from prefetch.sources.views.combined import Concatenated

Opener = Callable[[Sequence[str], str, Options], Source]


class Format(NamedTuple):
    """One way of storing a dataset."""

    open: Opener  # given its files, and a name for messages
    accepts: tuple[str, ...]  # the options that apply, beyond those of every format
    recognises: Callable[[str, bytes], bool] = lambda _name, _start: False
    streams: bool = False  # whether its files may be remote


def _sharded(kind: type[ShardedSource]) -> Format:
    return Format(
        lambda files, name, options: kind(name, files, options),
        kind.accepts,
        lambda _, start: kind.recognises(start),
        streams=True,
    )


def _singly(open_one: Callable[[Path, str, Options], Source]) -> Opener:
    def open_all(files: Sequence[str], name: str, options: Options) -> Source:
        if len(files) == 1:
            return open_one(Path(files[0]), name, options)
        return Concatenated([open_one(Path(file), file, options) for file in files])

    return open_all


def _lmdb(place: Path, name: str, options: Options) -> Source:
    return databases.open_database(
        BTree(place / "data.mdb" if place.is_dir() else place, name), name, options
    )


def _leveldb(folder: Path, name: str, options: Options) -> Source:
    return databases.open_database(LevelDb(folder, name), name, options)


def _is_cifar(name: str, start: bytes) -> bool:
    return bool(cifar.FILE_NAME.fullmatch(name)) and (name.endswith(".bin") or start[:1] == b"\x80")


def _is_list(name: str, start: bytes) -> bool:
    return name.endswith((".txt", ".lst", ".list")) or (
        b"\0" not in start and bool(re.match(rb"\s*[^\n]*\.\w+\s", start))
    )


# In the order in which they are tried. Folders are recognised in recognise.py.
FORMATS = {
    "tfrecord": _sharded(TfRecordSource),
    "recordio": _sharded(RecordIoSource),
    "mindrecord": _sharded(MindRecordSource),
    "lmdb": Format(_singly(_lmdb), databases.ACCEPTS, lambda _, start: BTree.recognises(start)),
    "cifar": Format(cifar.open_cifar, (), _is_cifar),
    "webdataset": _sharded(WebDatasetSource),
    "numpy": Format(
        _singly(arrays.open_numpy),
        arrays.ACCEPTS,
        lambda name, start: start.startswith(NPY_MAGIC) or name.endswith(".npz"),
    ),
    "mnist": Format(
        _singly(mnist.open_mnist), arrays.ACCEPTS[1:], lambda _, start: mnist.is_idx(start)
    ),
    "hdf5": Format(hdf5.open_hdf5, arrays.ACCEPTS, hdf5.is_hdf5),
    "list": Format(_singly(image_files.open_list), ("root",), _is_list),
    "leveldb": Format(_singly(_leveldb), databases.ACCEPTS),
    "folder": Format(_singly(image_files.open_folder), ()),
}
