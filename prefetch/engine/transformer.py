"""The transformers' work: decode a slice of a job, and write it into its blobs."""

from __future__ import annotations

import time

import numpy as np

from prefetch.batch import PADDING_LABEL
from prefetch.engine.job import Job, Samples
from prefetch.engine.reader import settle_shape
from prefetch.engine.resources import Resources
from prefetch.images.decode import Decoder
from prefetch.native.jit import Array
from prefetch.transform.backend import Blob
from prefetch.transform.cache import CacheClient

MOST_SUBSTITUTES = 64


class Transformer:
    """The decoder, cache access and executor of one thread."""

    def __init__(self, shared: Resources) -> None:
        self._shared = shared
        self._decoder = Decoder(shared.index)
        self._caches = [
            CacheClient(cache, self._decoder, shared.backend) for cache in shared.caches
        ]
        self._executor = shared.backend.executor(shared.output, shared.norm)
        self.finish = self._executor.finish

    def __call__(self, job: Job, rows: slice) -> None:
        """Fill some rows of a job, and note those that fail. The last slice seals its blobs."""
        if job.rows:
            blobs = job.blobs[rows.start // job.rows : (rows.stop - 1) // job.rows + 1]
            for row, cause in self._fill(job.samples, rows, blobs).items():
                self._handle_failure(job, rows.start + row, cause)
        with job.lock:
            job.slices_left -= 1
            last = not job.slices_left
        if last:
            for step in range(job.span.steps):
                self._seal(job, step)

    def precache(self, records: range) -> None:
        """Add records to the caches. Bad ones are reported when a batch comes to them."""
        if not all(client.cache.full for client in self._caches):
            numbers = np.arange(records.start, records.stop)
            samples = self._shared.reader.read(np.zeros_like(numbers), numbers, numbers)
            for client in self._caches:
                client.serve(samples.images, samples.plans, numbers)

    def _fill(self, samples: Samples, rows: slice, blobs: list[Blob]) -> dict[int, str]:
        started = time.perf_counter()
        images, plans = samples.images.part(rows), samples.plans[rows]
        for client in self._caches:
            client.serve(images, plans, samples.records[rows])
        self._decoder.decode(images, samples.windows[rows], samples.records[rows])
        decoded = time.perf_counter()
        blocked = self._executor.execute(images, plans, blobs)
        transforming = time.perf_counter() - decoded - blocked
        self._shared.meters.add_slice(len(plans), decoded - started, transforming)
        return images.failures

    def _seal(self, job: Job, step: int) -> None:
        """Close the gaps that bad records left, and pad if asked to."""
        blob, first = job.blobs[step], step * job.rows
        index, labels, fields = np.empty(0, np.int64), blob.labels, {}
        if job.rows:
            index = job.samples.records[first : first + job.rows]
            fields = {k: v[first : first + job.rows] for k, v in job.samples.fields.items()}
            if labels is not None and job.samples.labels is not None:
                labels = job.samples.labels[first : first + job.rows]
        kept = None
        if job.lost or job.rows < blob.shape[0]:
            kept = [row for row in range(job.rows) if first + row not in job.lost]
            size = blob.shape[0] if job.pad else len(kept)
            index = _padded(index[kept], size, -1)
            labels = None if labels is None else _padded(labels[kept], size, PADDING_LABEL)
            fields = {name: _padded(values[kept], size, 0) for name, values in fields.items()}
        blob.labels = labels
        self._executor.seal(blob, kept)
        blob.shape = (len(index), *blob.shape[1:])
        job.indices.append(index)
        job.fields.append(fields)

    def _handle_failure(self, job: Job, row: int, cause: str) -> None:
        reader, samples = self._shared.reader, job.samples
        errors = job.failures[row] = [reader.source.record_error(int(samples.records[row]), cause)]
        epoch, position = samples.epochs[row : row + 1], samples.positions[row : row + 1]
        for attempt in range(MOST_SUBSTITUTES if self._shared.substitutes else 0):
            other = reader.read(epoch, position, reader.order.records(epoch, position, attempt))
            record = int(other.records[0])
            settle_shape(other, range(1), job.shapes[row // job.rows])
            other.plans["target"] = samples.plans["target"][row]
            failures = self._fill(other, slice(0, 1), [job.blobs[row // job.rows]])
            if not failures:
                samples.records[row] = record
                if samples.labels is not None and other.labels is not None:
                    samples.labels[row] = other.labels[0]
                for name, values in other.fields.items():
                    samples.fields[name][row] = values[0]
                return
            errors.append(reader.source.record_error(record, failures[0]))
        job.lost.add(row)


def _padded(values: Array, size: int, filler: int) -> Array:
    padding = np.full(
        (size - len(values), *values.shape[1:]),
        None if values.dtype == object else filler,
        values.dtype,
    )
    return np.concatenate([values, padding])
