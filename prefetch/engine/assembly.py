"""Laying a job out in blobs and slices, and taking finished batches out of it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

import numpy as np

from prefetch.batch import PADDING_LABEL, Batch
from prefetch.config.spec import LayerSpec
from prefetch.engine.job import Job
from prefetch.engine.reader import settle_shape
from prefetch.engine.schedule import Schedule
from prefetch.engine.transformer import MOST_SUBSTITUTES, Resources
from prefetch.errors import RecordError, SourceError
from prefetch.images.table import Kind
from prefetch.native.jit import Array, brief_kernel

log = logging.getLogger("prefetch")

# A slice should dwarf the cost of handing it over, yet keep its pixels in the cache.
_SHORTEST_SLICE, _LONGEST_SLICE = 0.001, 0.02
_SKIPS_ALWAYS_ALLOWED, _SHARE_OF_SKIPS_ALLOWED = 100, 0.25
_SKIPS_LOGGED = 100


class Assembler:
    """The two ends of a job: `lay_out` runs on a parser, and `collect` on the consumer."""

    def __init__(self, spec: LayerSpec, schedule: Schedule, shared: Resources) -> None:
        self._spec, self._schedule, self._shared = spec, schedule, shared
        samples, row = shared.reader.first_samples()
        self.first_shape = samples.shape(row)
        self.first_is_encoded = samples.images.rows["kind"][row] >= Kind.ENCODED
        self._no_labels = None if samples.labels is None or not spec.labels else samples.labels[:0]
        self._itemsize = spec.output.numpy_dtype.itemsize
        self.batch_bytes = schedule.batch_size * math.prod(self.first_shape) * self._itemsize

    def lay_out(self, job: Job) -> list[slice]:
        """Read a job's samples, give each its place in a blob, and return the slices to fill."""
        started, rows, steps = time.perf_counter(), job.rows, job.span.steps
        job.shapes = [self.first_shape] * steps
        if rows:
            samples = job.samples = self._shared.reader.read(*self._schedule.places(job.span))
            if samples.labels is None and self._no_labels is not None:  # no record could be read
                samples.labels = np.zeros_like(
                    self._no_labels, shape=(rows * steps, *self._no_labels.shape[1:])
                )
            if samples.uniform:
                job.shapes = [samples.shape(0)] * steps
            else:
                batches = (range(step * rows, (step + 1) * rows) for step in range(steps))
                job.shapes = [settle_shape(samples, batch) or self.first_shape for batch in batches]
        count = self._schedule.batch_size if self._spec.last_batch == "pad" else rows
        places = []
        for shape in job.shapes:
            blob, address = self._shared.backend.allocate(
                self._spec.output.batch_shape(count, shape)
            )
            job.blobs.append(blob)
            places.append((address, math.prod(shape) * self._itemsize))
        if rows:
            _set_targets(job.samples.plans, np.array(places))
        self._shared.meters.add_read(time.perf_counter() - started)
        return self._slices(rows * steps, job.urgent)

    def _slices(self, total: int, urgent: bool) -> list[slice]:
        """Cut a job into as few slices as keep every transformer busy."""
        each = self._shared.meters.seconds_per_sample or (1e-3 if self.first_is_encoded else 5e-5)
        threads = self._spec.threads
        hands = threads if urgent else math.ceil(2 * threads / self._spec.prefetch)
        seconds = total * each
        count = min(
            total, int(max(seconds / _LONGEST_SLICE, min(hands, seconds / _SHORTEST_SLICE), 1))
        )
        return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]

    def collect(self, job: Job, step: int, endless: bool) -> Batch:
        """Return one of a finished job's batches, or raise for a bad record in it."""
        data, job.blobs[step] = job.blobs[step], None
        first, source = step * job.rows, self._shared.reader.source
        index, labels = np.empty(0, np.int64), self._no_labels
        if job.rows:
            index = job.samples.records[first : first + job.rows]
            if labels is not None and job.samples.labels is not None:
                labels = job.samples.labels[first : first + job.rows]
        batch = Batch(data, labels, index, source)
        if job.failures or len(data) > job.rows:
            lost = self._report_failures(job, range(first, first + job.rows))
            kept = np.delete(np.arange(job.rows), lost)
            if len(kept) < len(data):
                batch = self._only(batch, kept, pad=self._spec.last_batch == "pad" and not endless)
        self._shared.meters.batches += 1
        self._shared.meters.images += min(job.rows, len(batch.index))
        return batch

    def _only(self, batch: Batch, kept: Array, pad: bool) -> Batch:
        """Move the kept rows to the front, and drop or blank the rest."""
        data, count = batch.data, len(kept)
        data[:count] = data[kept]
        data[count:] = 0
        size = len(data) if pad else count
        index, labels = np.full(size, -1), batch.label
        index[:count] = batch.index[kept]
        if labels is not None:
            labels = np.full((size, *labels.shape[1:]), PADDING_LABEL, labels.dtype)
            labels[:count] = batch.label[kept]
        return Batch(data[:size], labels, index, self._shared.reader.source)

    def _report_failures(self, job: Job, rows: range) -> list[int]:
        """Raise, or count and report what was skipped. Return the rows that stay empty."""
        failed = sorted(row for row in job.failures if row in rows)
        for row in failed:
            errors = job.failures[row]
            if self._spec.on_error == "raise":
                raise errors[0]
            if row in job.lost and self._shared.substitutes:
                raise SourceError(
                    f"{MOST_SUBSTITUTES} substitutes in a row were bad too for {errors[0]}"
                )
            for error in errors:
                self._skip(error, self._spec.on_error, job.rows)
        return [row - rows.start for row in failed if row in job.lost]

    def _skip(
        self, error: RecordError, handler: str | Callable[[RecordError], object], rows: int
    ) -> None:
        meters = self._shared.meters
        meters.skipped += 1
        if callable(handler):
            handler(error)
            return
        if meters.skipped > max(
            _SKIPS_ALWAYS_ALLOWED, _SHARE_OF_SKIPS_ALLOWED * (meters.images + rows)
        ):
            raise SourceError(
                f"too many bad records to skip ({meters.skipped}), the latest: {error}"
            )
        if meters.skipped <= _SKIPS_LOGGED or meters.skipped % _SKIPS_LOGGED == 0:
            log.warning("skipped (%d so far) %s", meters.skipped, error)


@brief_kernel
def _set_targets(plans: Array, blobs: Array) -> None:
    """Give each plan its address, from each blob's address and the size of a sample in it."""
    rows = len(plans) // len(blobs)
    for step in range(len(blobs)):
        for row in range(rows):
            plans[step * rows + row].target = blobs[step, 0] + row * blobs[step, 1]
