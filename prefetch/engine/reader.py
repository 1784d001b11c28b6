"""The parsers' work: order, read, probe and plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from prefetch.engine.job import Samples
from prefetch.errors import ConfigError, RecordError, SourceError
from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array
from prefetch.order import RecordOrder
from prefetch.sources import Source
from prefetch.sources.reading import read_records
from prefetch.transform.backend import Shape
from prefetch.transform.views import OutputView, ViewPlanner

RECORDS_TRIED_AT_START = 32


@dataclass(frozen=True)
class DataReader:
    """Turns positions into planned samples. It keeps no state, so any thread may call it."""

    source: Source
    order: RecordOrder
    planner_at: Callable[[int | None], ViewPlanner]  # for each output size
    apply_exif: bool
    classes: int = 0  # how many there are, if labels become soft

    def read(
        self, epochs: Array, positions: Array, size: int | None, records: Array | None = None
    ) -> Samples:
        """Return the samples at these positions, or these records in their place."""
        if records is None:
            records = self.order.records(epochs, positions)
        images, labels, fields = read_records(self.source, records, self.apply_exif)
        if self.classes and labels is not None:
            for row in np.flatnonzero(
                (labels < 0) | (labels >= self.classes) | (labels % 1 != 0)
            ).tolist():
                cause = f"its label is {labels[row]}, and num_classes is {self.classes}"
                images.fail(row, images.failures.get(row, cause))
        plans = self.planner_at(size).draw(images, epochs, positions)
        return Samples(epochs, positions, records, labels, dict(fields), images, *plans)

    def hold_shards(self, epochs: Array, positions: Array, next_start: int) -> object:
        """Under shard-wise order, get ready the shards of some positions and those that follow."""
        now, then = self.order.ahead(int(epochs[-1]), int(positions[-1]), next_start)
        return self.source.hold_shards(np.append(self.order.records(epochs, positions), now), then)

    def sound_samples(self, size: int | None, positions: Array | None) -> Iterator[Samples]:
        """Yield a few lone samples, or say why the layer cannot work if none is sound.

        They are the first record and others from all over, unless `positions` says which.
        """
        count = min(len(self.source), RECORDS_TRIED_AT_START)
        tried = np.arange(count) * len(self.source) // count
        misfits, others = list[RecordError](), list[RecordError]()
        if positions is not None:
            tried = self.order.records(np.zeros_like(positions), positions)
        for record in tried[:, None]:
            sample = self.read(np.zeros_like(record), record, size, record)
            if not sample.images.failures:
                yield sample
                continue
            is_misfit = any(plans["misfit"][0] for plans in sample.plans)
            (misfits if is_misfit else others).append(self.error(int(record[0]), sample.images, 0))
        if len(misfits) + len(others) < len(tried):
            return
        if misfits:
            raise ConfigError(f"the transform does not fit the data: {misfits[0]}")
        raise SourceError(f"{others[0]} (none of the {len(tried)} records tried can be read)")

    def error(self, record: int, images: Images, row: int) -> RecordError:
        """Return the error for a row that has failed."""
        error = self.source.record_error(record, images.failures[row])
        error.__cause__ = images.exceptions.get(row)
        return error


def settle_shapes(
    samples: Samples,
    rows: range,
    views: Sequence[OutputView],
    usual: list[Shape],
    insist: bool = False,
) -> list[Shape]:
    """Return each view's commonest shape among some rows, and fail the rows that have another.

    With `insist` it is the usual shape, as it always is for the results of a user's function.
    """
    return [
        shape if view.transform.function else _settle(samples, plans, rows, shape, insist)
        for view, plans, shape in zip(views, samples.plans, usual, strict=True)
    ]


def _settle(samples: Samples, plans: Array, rows: range, usual: Shape, insist: bool) -> Shape:
    part = slice(rows.start, rows.stop)
    shapes = plans[part][["channels", "height", "width"]].tolist()
    kinds = samples.images.rows["kind"][part].tolist()
    sound = {
        row: shape
        for row, shape, kind in zip(rows, shapes, kinds, strict=True)
        if kind != Kind.BROKEN
    }
    common = usual if insist or not sound else Counter(sound.values()).most_common(1)[0][0]
    for row, shape in sound.items():
        if shape != common:
            fix = "force_color or force_gray" if shape[1:] == common[1:] else "a crop or a resize"
            sizes = ["x".join(map(str, each)) for each in (shape, common)]
            samples.images.fail(row, f"it is {sizes[0]} in a batch of {sizes[1]}: set {fix}")
    return common
