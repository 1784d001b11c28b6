"""Reading from a source that may be anybody's, so that a fault stays with its record."""

from __future__ import annotations

import numpy as np

from prefetch import activity
from prefetch.background import CancelledError
from prefetch.errors import ConfigError, RecordError, SourceError
from prefetch.images.probe import probe
from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, brief_kernel
from prefetch.sources.base import Source
from prefetch.sources.records import Records, merged

_NOT_ONE_RECORDS_FAULT = (SourceError, ConfigError, CancelledError, MemoryError)


def refuse_empty(source: Source) -> None:
    """Raise if there is nothing to read."""
    if not len(source):
        raise SourceError(f"{source.name}: it holds no records")


def read_records(source: Source, records: Array, apply_exif: bool = False) -> Records:
    """Read and probe records. If the source raises, find out which of them it raises for."""
    activity.begin("reading", records, source.key)
    try:
        result = _checked_read(source, records)
    except _NOT_ONE_RECORDS_FAULT:
        raise
    except Exception:
        result = _read_one_by_one(source, records)
    probe(result.images, apply_exif)
    return result


def _checked_read(source: Source, records: Array) -> Records:
    """Kernels trust a table's length, and sources may be anybody's."""
    images, labels, fields = Records(*source.read(records))
    if labels is not None:
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iubf":
            raise SourceError(f"{source.name}: labels must be numbers, not {labels.dtype}")
        labels = labels.astype(labels.dtype if labels.dtype.kind == "f" else np.int64)
    fields = {name: _own_column(values) for name, values in fields.items()}
    columns = (images.rows, *([] if labels is None else [labels]), *fields.values())
    if any(column.shape[:1] != records.shape for column in columns):
        raise SourceError(f"{source.name}: read() must return a row and a label for each record")
    if _count_broken(images.rows) > len(images.failures):
        for row in np.flatnonzero(images.rows["kind"] == Kind.BROKEN).tolist():
            images.failures.setdefault(row, "the source gave nothing for it")
    return Records(images, labels, fields)


def _own_column(values: Array) -> Array:
    column = np.array(values)
    return column.astype(object) if column.dtype.kind in "US" else column


@brief_kernel
def _count_broken(images: Array) -> int:
    count = 0
    for image in images:
        count += image.kind == Kind.BROKEN
    return count


def _read_one_by_one(source: Source, records: Array) -> Records:
    def read(row: Array) -> Records:
        try:
            return _checked_read(source, records[row])
        except _NOT_ONE_RECORDS_FAULT:
            raise
        except Exception as error:
            images, named = Images.blank(1), f"{type(error).__name__}: {error}"
            images.fail(0, error.cause if isinstance(error, RecordError) else named, error)
            return Records(images, None)

    return merged(len(records), ((row, read(row)) for row in np.arange(len(records))[:, None]))
