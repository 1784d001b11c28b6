"""The transformers' work: decode a slice of a job, and write it into its blobs."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from prefetch.engine.job import Job, Samples
from prefetch.engine.order import substitute
from prefetch.engine.reader import DataReader, settle_shape
from prefetch.engine.stats import Meters
from prefetch.images.decode import Decoder
from prefetch.images.jpeg.index import SeekIndex
from prefetch.transform.backend import Backend
from prefetch.transform.cache import CacheClient, PixelCache

MOST_SUBSTITUTES = 64


@dataclass(frozen=True)
class Resources:
    """What all threads of a layer share."""

    reader: DataReader
    backend: Backend
    index: SeekIndex | None
    cache: PixelCache | None
    substitutes: bool  # whether another record stands in for a bad one
    meters: Meters


class Transformer:
    """The decoder, cache access and executor of one thread."""

    def __init__(self, shared: Resources) -> None:
        self._shared = shared
        self._decoder = Decoder(shared.index)
        self._cache = CacheClient(shared.cache, self._decoder) if shared.cache else None
        self._executor = shared.backend.executor()

    def __call__(self, job: Job, rows: slice) -> None:
        """Fill some rows of a job, and note those that fail."""
        for row, cause in self._fill(job.samples, rows).items():
            self._handle_failure(job, rows.start + row, cause)

    def precache(self, records: range) -> None:
        """Add records to the cache. Bad ones are reported when a batch comes to them."""
        if self._cache and self._shared.cache and not self._shared.cache.full:
            numbers = np.arange(records.start, records.stop)
            samples = self._shared.reader.read(np.zeros_like(numbers), numbers, numbers)
            self._cache.serve(samples.images, samples.plans, numbers)

    def _fill(self, samples: Samples, rows: slice) -> dict[int, str]:
        started = time.perf_counter()
        images, plans, records = (
            samples.images.part(rows),
            samples.plans[rows],
            samples.records[rows],
        )
        if self._cache:
            self._cache.serve(images, plans, records)
        self._decoder.decode(images, samples.windows[rows], records)
        decoded = time.perf_counter()
        self._executor.execute(images, plans)
        self._shared.meters.add_slice(len(plans), decoded - started, time.perf_counter() - decoded)
        return images.failures

    def _handle_failure(self, job: Job, row: int, cause: str) -> None:
        reader, samples = self._shared.reader, job.samples
        errors = job.failures[row] = [reader.error(int(samples.records[row]), cause)]
        epoch, position = samples.epochs[row : row + 1], samples.positions[row : row + 1]
        for attempt in range(MOST_SUBSTITUTES if self._shared.substitutes else 0):
            record = substitute(reader.seed, epoch[0], position[0], attempt, len(reader.source))
            other = reader.read(epoch, position, np.array([record]))
            settle_shape(other, range(1), job.shapes[row // job.rows])
            other.plans["target"] = samples.plans["target"][row]
            failures = self._fill(other, slice(0, 1))
            if not failures:
                samples.records[row] = record
                if samples.labels is not None and other.labels is not None:
                    samples.labels[row] = other.labels[0]
                return
            errors.append(reader.error(record, failures[0]))
        job.lost.add(row)
