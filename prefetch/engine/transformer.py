"""The transformers' work: decode a slice of a job, and write it into its blobs."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from prefetch import activity
from prefetch.engine.job import Job, Samples, Step
from prefetch.engine.reader import settle_shapes
from prefetch.engine.resources import Resources
from prefetch.images.decode import Decoder
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.records import NO_LABEL
from prefetch.transform.augment.stage import Augmenter
from prefetch.transform.cache import CacheClient

MOST_SUBSTITUTES = 64


class Transformer:
    """The decoder, cache access and executors of one thread."""

    def __init__(self, shared: Resources) -> None:
        self._shared = shared
        self._decoder = Decoder(shared.index)
        self._caches = [
            CacheClient(cache, self._decoder, shared.backend) for cache in shared.caches
        ]
        self._executors = [shared.backend.executor(shared.output, v.norm) for v in shared.views]
        self._augmenters = [
            Augmenter(view) if view.transform.has_steps or view.transform.function else None
            for view in shared.views
        ]

    def __call__(self, job: Job, rows: slice) -> None:
        """Fill some rows of a job, and note those that fail. The last slice seals its blobs."""
        if job.rows:
            steps = job.steps[rows.start // job.rows : (rows.stop - 1) // job.rows + 1]
            filled = self._fill(job.samples, rows, steps, job.size)
            for row in filled.failures:
                self._handle_failure(job, rows.start + row, filled, row)
        with job.lock:
            job.slices_left -= 1
            last = not job.slices_left
        if last:
            for number, step in enumerate(job.steps):
                self._seal(job, step, range(number * job.rows, (number + 1) * job.rows))

    def finish(self) -> None:
        """Wait for all that this thread has asked of a device."""
        for executor in self._executors:
            executor.finish()

    def precache(self, records: range) -> None:
        """Add records to the caches. Bad ones are reported when a batch comes to them."""
        if not all(client.cache.full for client in self._caches):
            numbers = np.arange(records.start, records.stop)
            samples = self._shared.reader.read(np.zeros_like(numbers), numbers, None, numbers)
            for client in self._caches:
                client.serve(samples.images, samples.plans[0], numbers)

    def try_functions(self, samples: Samples, row: int) -> Images:
        """Give a sample's plans the shapes that the user's functions make of it."""
        rows = slice(row, row + 1)
        images = samples.images.part(rows)
        self._decoder.decode(images, samples.windows[rows], samples.records[rows])
        for augmenter, plans in zip(self._augmenters, samples.plans, strict=True):
            if augmenter:
                augmenter.apply(
                    images.twin(), plans[rows], samples.epochs[rows], samples.positions[rows], None
                )
        return images

    def _fill(
        self, samples: Samples, rows: slice, steps: Sequence[Step], size: int | None
    ) -> Images:
        started, blocked = time.perf_counter(), 0.0
        images, records = samples.images.part(rows), samples.records[rows]
        activity.begin("decoding", records, self._shared.reader.source.key)
        for client in self._caches:
            if size is None or not client.cache.rules.fixed_resize:
                client.serve(images, samples.plans[0][rows], records)
        self._decoder.decode(images, samples.windows[rows], records)
        decoded = time.perf_counter()
        activity.begin("transforming", records, self._shared.reader.source.key)
        for view, (augmenter, executor) in enumerate(
            zip(self._augmenters, self._executors, strict=True)
        ):
            own = images.twin() if len(self._executors) > 1 else images
            plans = samples.plans[view][rows]
            if augmenter:
                augmenter.apply(
                    own, plans, samples.epochs[rows], samples.positions[rows], steps[0].shapes[view]
                )
            blocked += executor.execute(own, plans, [step.blobs[view] for step in steps])
        transforming = time.perf_counter() - decoded - blocked
        self._shared.meters.add_slice(len(records), decoded - started, transforming)
        return images

    def _seal(self, job: Job, step: Step, rows: range) -> None:
        """Close the gaps that bad records left, erase and mix, and pad if asked to."""
        samples, size = job.samples, step.blobs[0].shape[0]
        kept: list[int] | None = None
        chosen: slice | Array = slice(rows.start, rows.stop)
        if job.lost or job.rows < size:
            kept = [row - rows.start for row in rows if row not in job.lost]
            chosen, size = np.array(kept, np.int64) + rows.start, size if job.pad else len(kept)
        step.index = _padded(samples.records[chosen], size, -1)
        step.fields = {name: _padded(v[chosen], size, 0) for name, v in samples.fields.items()}
        labels = (
            None
            if samples.labels is None or step.blobs[0].labels is None
            else samples.labels[chosen]
        )
        for view, finisher in enumerate(self._shared.finishers):
            blob, shape = step.blobs[view], step.shapes[view]
            finishes, labels = finisher.plan(
                shape, samples.epochs[chosen], samples.positions[chosen], labels
            )
            blob.labels = (
                None
                if labels is None
                else _padded(labels, size, 0 if finisher.classes else NO_LABEL)
            )
            self._executors[view].seal(blob, kept, finishes, shape)
            blob.shape, labels = (size, *blob.shape[1:]), None

    def _handle_failure(self, job: Job, row: int, failed: Images, its_row: int) -> None:
        reader, samples, step = self._shared.reader, job.samples, job.steps[row // job.rows]
        errors = job.failures[row] = [reader.error(int(samples.records[row]), failed, its_row)]
        epoch, position = samples.epochs[row : row + 1], samples.positions[row : row + 1]
        for attempt in range(MOST_SUBSTITUTES if self._shared.substitutes else 0):
            other = reader.read(
                epoch, position, job.size, reader.order.records(epoch, position, attempt)
            )
            settle_shapes(other, range(1), self._shared.views, step.shapes, insist=True)
            for ours, theirs in zip(samples.plans, other.plans, strict=True):
                theirs["target"] = ours["target"][row]
            filled = self._fill(other, slice(0, 1), [step], job.size)
            if not filled.failures:
                samples.take(row, other)
                return
            errors.append(reader.error(int(other.records[0]), filled, 0))
        job.lost.add(row)


def _padded(values: Array, size: int, filler: int) -> Array:
    if len(values) == size:
        return values
    shape = (size - len(values), *values.shape[1:])
    return np.concatenate(
        [values, np.full(shape, None if values.dtype == object else filler, values.dtype)]
    )
