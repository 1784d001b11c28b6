"""The parsers' work: order, read, probe and plan."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from prefetch.engine.job import Samples
from prefetch.engine.order import Order
from prefetch.errors import ConfigError, RecordError, SourceError
from prefetch.images.probe import probe
from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, brief_kernel
from prefetch.sources import Records, Source
from prefetch.transform.backend import Shape
from prefetch.transform.plan import Planner

_RECORDS_TRIED_AT_START = 32


@dataclass(frozen=True)
class DataReader:
    """Turns positions into planned samples. It keeps no state, so any thread may call it."""

    source: Source
    order: Order
    planner: Planner
    seed: int
    apply_exif: bool

    def read(self, epochs: Array, positions: Array, records: Array | None = None) -> Samples:
        """Return the samples at these positions, or these records in their place."""
        if records is None:
            records = self.order(self.seed, epochs, positions, len(self.source))
        images, labels = read_records(self.source, records, self.apply_exif)
        plans = self.planner.draw(images, epochs, positions)
        return Samples(epochs, positions, records, labels, images, *plans)

    def first_samples(self) -> tuple[Samples, int]:
        """Return some samples and a sound row among them, or say why the layer cannot work."""
        length = len(self.source)
        count = min(length, _RECORDS_TRIED_AT_START)
        for records in (np.arange(1), np.arange(count) * length // count):
            samples = self.read(np.zeros_like(records), records, records)
            for row in range(len(records)):
                if row not in samples.images.failures:
                    return samples, row
        misfits = np.flatnonzero(samples.plans["misfit"]).tolist()
        row = misfits[0] if misfits else 0
        error = self.error(int(samples.records[row]), samples.images.failures[row])
        if misfits:
            raise ConfigError(f"the transform does not fit the data: {error}")
        raise SourceError(f"{error} (none of the {count} records tried can be read)")

    def error(self, record: int, cause: str) -> RecordError:
        """Return the error that names a record."""
        return RecordError(self.source.name, self.source.key(record), record, cause)


def read_records(source: Source, records: Array, apply_exif: bool = False) -> Records:
    """Read and probe records. If the source raises, find out which of them it raises for."""
    try:
        result = _checked_read(source, records)
    except (SourceError, MemoryError):
        raise
    except Exception:
        result = _read_one_by_one(source, records)
    probe(result.images, apply_exif)
    return result


def _checked_read(source: Source, records: Array) -> Records:
    """Kernels trust a table's length, and sources may be anybody's."""
    images, labels = source.read(records)
    if labels is not None:
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iubf":
            raise SourceError(f"{source.name}: labels must be numbers, not {labels.dtype}")
        labels = labels.astype(labels.dtype if labels.dtype.kind == "f" else np.int64)
    if len(images.rows) != len(records) or (
        labels is not None and labels.shape[:1] != records.shape
    ):
        raise SourceError(f"{source.name}: read() must return a row and a label for each record")
    if _count_broken(images.rows) > len(images.failures):
        for row in np.flatnonzero(images.rows["kind"] == Kind.BROKEN).tolist():
            images.failures.setdefault(row, "the source gave nothing for it")
    return Records(images, labels)


@brief_kernel
def _count_broken(images: Array) -> int:
    count = 0
    for image in images:
        count += image.kind == Kind.BROKEN
    return count


def _read_one_by_one(source: Source, records: Array) -> Records:
    images, labels = Images.blank(len(records)), None
    for row in range(len(records)):
        try:
            one = _checked_read(source, records[row : row + 1])
        except (SourceError, MemoryError):
            raise
        except Exception as error:
            images.fail(
                row,
                error.cause
                if isinstance(error, RecordError)
                else f"{type(error).__name__}: {error}",
            )
            continue
        images.rows[row] = one.images.rows[0]
        images.owners.append(one.images.owners)
        if one.images.failures:
            images.fail(row, one.images.failures[0])
        if one.labels is not None:
            if labels is None:
                labels = np.zeros((len(records), *one.labels.shape[1:]), one.labels.dtype)
            labels[row] = one.labels[0]
    return Records(images, labels)


def settle_shape(samples: Samples, rows: range, wanted: Shape | None = None) -> Shape | None:
    """Return the commonest output shape among some rows, and fail those that have another."""
    part = slice(rows.start, rows.stop)
    shapes = samples.plans[part][["channels", "height", "width"]].tolist()
    kinds = samples.images.rows["kind"][part].tolist()
    sound = {
        row: shape
        for row, shape, kind in zip(rows, shapes, kinds, strict=True)
        if kind != Kind.BROKEN
    }
    if not sound:
        return wanted
    common = wanted or Counter(sound.values()).most_common(1)[0][0]
    for row, shape in sound.items():
        if shape != common:
            fix = "force_color or force_gray" if shape[1:] == common[1:] else "a crop or a resize"
            sizes = ["x".join(map(str, each)) for each in (shape, common)]
            samples.images.fail(row, f"it is {sizes[0]} in a batch of {sizes[1]}: set {fix}")
    return common
