"""From a path to the source that reads it."""

from __future__ import annotations

import os
from pathlib import Path

from prefetch.errors import ConfigError, SourceError
from prefetch.images.table import Order
from prefetch.sources.base import Source
from prefetch.sources.lmdb import LmdbSource


def open_source(path: str | os.PathLike[str], *, stored_order: str | None = None) -> Source:
    """Open the dataset at `path` for reading, whatever its format.

    `stored_order`, "BGR" or "RGB", gives the channel order of raw colour records, which they do
    not state themselves. It is needed only by a transform that asks for an order.
    """
    if stored_order not in (None, "BGR", "RGB"):
        raise ConfigError(f"stored_order must be 'BGR' or 'RGB', not {stored_order!r}")
    place = Path(path).expanduser()
    try:
        return LmdbSource(_lmdb_file(place), str(path), Order[stored_order or "UNKNOWN"])
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror or error}") from error


def _lmdb_file(place: Path) -> Path:
    if not place.exists():
        where = "" if place.is_absolute() else f" in {Path.cwd()}"
        raise SourceError(f"{place}: no such file or folder{where}")
    if not place.is_dir():
        return place
    if (place / "data.mdb").exists():
        return place / "data.mdb"
    if (place / "CURRENT").exists():
        raise SourceError(f"{place}: this is a LevelDB database, and only LMDB is supported")
    raise SourceError(
        f"{place}: not an LMDB database, as it holds no data.mdb "
        "(`prefetch convert` makes one from a folder of images)"
    )
