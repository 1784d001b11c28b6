"""Laying a job out in blobs and slices, and taking finished batches out of it."""

from __future__ import annotations

import logging
import math
import time

import numpy as np

from prefetch.batch import Batch
from prefetch.config.spec import LayerSpec
from prefetch.engine.job import Job, Samples, Step
from prefetch.engine.reader import RECORDS_TRIED_AT_START, settle_shapes
from prefetch.engine.resources import Resources
from prefetch.engine.schedule import Schedule
from prefetch.engine.sizing import Counts
from prefetch.engine.skips import Skips
from prefetch.engine.transformer import Transformer
from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, brief_kernel
from prefetch.transform.backend import Blob, Shape

log = logging.getLogger("prefetch")

# Small batches travel in groups, so that Python's share of the work stays small.
_JOB_BYTES, _MOST_STEPS_PER_JOB = 16 << 20, 64
# A slice should dwarf the cost of handing it over, yet keep its pixels in the cache.
_SHORTEST_SLICE, _LONGEST_SLICE = 0.001, 0.035


class Assembler:
    """The two ends of a job: `lay_out` runs on a parser, and `collect` on the consumer."""

    def __init__(self, spec: LayerSpec, schedule: Schedule, shared: Resources) -> None:
        self._spec, self._schedule, self._shared = spec, schedule, shared
        self.shards: object = None  # the latest job's, so that no gap between jobs releases them
        self._first_positions = None
        if spec.shard_window:  # any other record could cost a download
            own = range(schedule.rank, schedule.length, schedule.world_size)
            first = self._first_positions = np.array(own[:RECORDS_TRIED_AT_START])
            self.shards = shared.reader.hold_shards(first[:1] * 0, first[:1], schedule.rank)
        self._usual: dict[int | None, list[Shape]] = {}
        sample = self._first_sample(spec.size_at(0))
        self._is_encoded = sample.images.rows["kind"][0] >= Kind.ENCODED
        _warn_of_fractions(sample.images, shared.views[0].norm.means)
        self._blank = sample.emptied()
        labels = self._blank.labels if spec.labels else None
        self._shared = shared.knowing(labels)
        self._no_labels = self._shared.finishers[0].blank_labels(labels)
        self._label_bytes = 0 if self._no_labels is None else _zeros(self._no_labels, 1).nbytes
        self._itemsize = spec.output.numpy_dtype.itemsize
        self._batch_bytes = self._bytes_of(self.usual_shapes(spec.size_at(0)))  # the largest so far
        self.skips = Skips(spec, self._shared)
        self.counts = Counts(1, 1, 1)  # kept up to date by the pipeline

    @property
    def shared(self) -> Resources:
        """The layer's resources, completed from its first record."""
        return self._shared

    def usual_shapes(self, size: int | None) -> list[Shape]:
        """Return the shapes that the first sound record gives at some output size."""
        if size not in self._usual:
            self._first_sample(size)
        return self._usual[size]

    def _first_sample(self, size: int | None) -> Samples:
        reader, errors = self._shared.reader, []
        for sample in reader.sound_samples(size, self._first_positions):
            if any(view.transform.function for view in self._shared.views):
                untouched = sample.images.copy()
                tried, sample.images = Transformer(self._shared).try_functions(sample, 0), untouched
                if tried.failures:
                    errors.append(reader.error(int(sample.records[0]), tried, 0))
                    continue
            self._usual[size] = sample.shapes(0)
            return sample
        raise errors[0]

    @property
    def steps_per_job(self) -> int:
        """How many batches travel together."""
        return min(_MOST_STEPS_PER_JOB, max(1, _JOB_BYTES // self._batch_bytes))

    def job_bytes(self) -> int:
        """Return the size of a job's blobs."""
        return self.steps_per_job * self._batch_bytes

    def _bytes_of(self, shapes: list[Shape]) -> int:
        values = sum(map(math.prod, shapes))
        return self._schedule.batch_size * (values * self._itemsize + self._label_bytes)

    def lay_out(self, job: Job) -> list[slice]:
        """Read a job's samples, give each its place in a blob, and return the slices to fill."""
        started, rows, steps = time.perf_counter(), job.rows, job.span.steps
        samples = job.samples = self._read(job) if rows else self._blank
        views, usual = self._shared.views, self._usual[job.size]
        if samples.uniform and not any(view.transform.function for view in views):
            shapes = [samples.shapes(0)] * steps
            self._batch_bytes = max(self._batch_bytes, self._bytes_of(shapes[0]))
        else:
            batches = (range(step * rows, (step + 1) * rows) for step in range(steps))
            shapes = [settle_shapes(samples, batch, views, usual) for batch in batches]
            self._batch_bytes = max(self._batch_bytes, *map(self._bytes_of, shapes))
        if steps > (most := self.steps_per_job):  # its images are the largest yet: drop the excess
            steps = most
            job.span = job.span._replace(steps=steps)
        count = self._schedule.batch_size if job.pad else rows
        job.steps = [Step(each, self._blobs(count, each)) for each in shapes[:steps]]
        for view, plans in enumerate(samples.plans if rows else ()):
            blobs = (step.blobs[view] for step in job.steps)
            places = [(blob.lease.slot.address, blob.sample_bytes) for blob in blobs]
            _set_targets(plans[: rows * steps], np.array(places))
        self._shared.meters.add_read(rows * steps, time.perf_counter() - started)
        slices = self._slices(rows * steps, job.urgent)
        job.slices_left = len(slices)
        return slices

    def _blobs(self, count: int, shapes: list[Shape]) -> list[Blob]:
        allocate, output = self._shared.backend.allocate, self._spec.output
        blobs = [
            allocate(output.batch_shape(count, shape), 0 if view else count * self._label_bytes)
            for view, shape in enumerate(shapes)
        ]
        blobs[0].labels = self._no_labels
        return blobs

    def _read(self, job: Job) -> Samples:
        reader, (epochs, positions) = self._shared.reader, self._schedule.places(job.span)
        if self._spec.shard_window:
            next_start = self._schedule.next_start(int(positions[-1]), job.endless)
            self.shards = job.shards = reader.hold_shards(epochs, positions, next_start)
        samples = reader.read(epochs, positions, job.size)
        if samples.labels is None and self._blank.labels is not None:  # no record could be read
            samples.labels = _zeros(self._blank.labels, len(epochs))
        for name in self._blank.fields.keys() - samples.fields.keys():
            samples.fields[name] = _zeros(self._blank.fields[name], len(epochs))
        return samples

    def _slices(self, total: int, urgent: bool) -> list[slice]:
        """Cut a job into as few slices as keep every transformer busy."""
        each = self._shared.meters.seconds_per_sample or (1e-3 if self._is_encoded else 5e-5)
        _, threads, prefetch = self.counts
        hands = threads if urgent else math.ceil(2 * threads / max(2, prefetch))
        seconds = total * each
        wanted = max(seconds / _LONGEST_SLICE, min(hands, seconds / _SHORTEST_SLICE))
        count = max(1, min(total, int(wanted)))
        return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]

    def collect(self, job: Job, number: int) -> Batch:
        """Return the next of a finished job's batches, or raise for a bad record in it."""
        step, meters = job.steps[number], self._shared.meters
        blobs, step.blobs = step.blobs, []  # so that they can be reused before the job ends
        if job.failures:
            self.skips.report(job, range(number * job.rows, (number + 1) * job.rows))
        meters.batches += 1
        meters.images += min(job.rows, len(step.index))
        data, labels = zip(*map(self._shared.backend.deliver, blobs), strict=True)
        fields = {name: list(v) if v.dtype == object else v for name, v in step.fields.items()}
        key_of = self._shared.reader.source.key
        return Batch(data if len(data) > 1 else data[0], labels[0], step.index, key_of, fields)


def _warn_of_fractions(first: Images, means: Array) -> None:
    if (
        first.rows["kind"][0] == Kind.FLOATS
        and means.min() > 16
        and 0 < np.abs(first.pixels(0)).max() < 4
    ):
        log.warning(
            "the first image's pixels are all below 4, and the transform is for 0..255: "
            "take ToTensor, Normalize or the like out of the dataset"
        )


def _zeros(like: Array, count: int) -> Array:
    return np.zeros_like(like, shape=(count, *like.shape[1:]))


@brief_kernel
def _set_targets(plans: Array, blobs: Array) -> None:
    """Give each plan its address, from each blob's address and the size of a sample in it."""
    rows = len(plans) // len(blobs)
    for step in range(len(blobs)):
        for row in range(rows):
            plans[step * rows + row].target = blobs[step, 0] + row * blobs[step, 1]
