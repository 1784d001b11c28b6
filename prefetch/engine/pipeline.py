"""Keeping the workers a fixed distance ahead of the consumer, and delivering in order."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from prefetch import derived
from prefetch.batch import Batch
from prefetch.config.spec import LayerSpec
from prefetch.engine.assembly import Assembler
from prefetch.engine.job import Job
from prefetch.engine.order import shuffled_order, stored_order
from prefetch.engine.reader import DataReader
from prefetch.engine.schedule import Schedule, Span
from prefetch.engine.stats import Meters, summarise
from prefetch.engine.transformer import Resources, Transformer
from prefetch.engine.workers import Workers, in_parallel
from prefetch.images.jpeg.index import SeekIndex
from prefetch.transform.cache import PixelCache
from prefetch.transform.cpu.backend import CpuBackend
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import Planner

# Small batches travel in groups, so that Python's share of the work stays small.
_JOB_BYTES, _MOST_STEPS_PER_JOB = 16 << 20, 64


class Pipeline:
    """The running engine of one layer. Only the consumer's thread calls it, `close` apart."""

    def __init__(self, spec: LayerSpec, schedule: Schedule) -> None:
        self._spec, self._schedule = spec, schedule
        self._shared = _resources(spec)
        self._assembler = Assembler(spec, schedule, self._shared)
        self.shape = spec.output.batch_shape(spec.batch_size, self._assembler.first_shape)
        self._most_steps = min(
            _MOST_STEPS_PER_JOB, max(1, _JOB_BYTES // self._assembler.batch_bytes)
        )
        self._shared.backend.keep_idle((spec.prefetch + 1) * self._most_steps + 1)
        self._jobs: deque[Job] = deque()
        if spec.precache:
            for _ in in_parallel(
                schedule.length, 8, spec.threads, lambda: Transformer(self._shared).precache
            ):
                pass
        make_transformer = partial(Transformer, self._shared)
        self.workers = Workers(
            self._assembler.lay_out, make_transformer, spec.parser_threads, spec.threads
        )

    def look_ahead(self, start: int, endless: bool) -> Job:
        """Make sure that the steps from `start` on are under way, and return the first one's job.

        Whatever else was being prefetched is dropped. That covers a `break`, a new epoch number, a
        restored state, and a switch between `forward` and iteration.
        """
        wanted = self._schedule.span(start, endless, 1)
        if self._jobs and self._jobs[0].next_step != wanted:
            self._flush()
        jobs = self._jobs
        while len(jobs) < self._spec.prefetch:
            span = wanted  # one step only, so that the first batch comes soon
            if jobs:
                span = self._schedule.span(jobs[-1].span.end, endless, self._most_steps)
            job = Job(span, self._schedule.share(span.size)[1], urgent=not jobs)
            self.workers.submit(job)
            jobs.append(job)
        return jobs[0]

    def wait_for(self, start: int, endless: bool) -> Span:
        """Wait until the first step from `start` on is ready, and return it."""
        job = self.look_ahead(start, endless)
        if job.unfinished:
            self.workers.wait(job)
        if job.error:
            self._flush()  # so that asking again tries again
            raise job.error
        return job.next_step

    def take(self, endless: bool) -> Batch:
        """Return the batch that `wait_for` waited for, or raise for a bad record in it."""
        job = self._jobs[0]
        job.taken += 1
        if job.taken == job.span.steps:
            self._jobs.popleft()
            self.look_ahead(job.span.end, endless)
        return self._assembler.collect(job, job.taken - 1, endless)

    def stats(self) -> dict[str, Any]:
        """Return the totals so far, and the thread counts."""
        totals, workers, cache = self._shared.meters.totals(), self.workers, self._shared.cache
        totals["wait_seconds"] = workers.consumer_waited()
        return {
            **totals,
            **summarise(totals, workers.parsers, workers.transformers),
            "threads": workers.transformers,
            "parser_threads": workers.parsers,
            "prefetch": self._spec.prefetch,
            "cached_records": cache.kept if cache else 0,
            "cached_bytes": cache.used if cache else 0,
        }

    def close(self) -> None:
        """Stop the threads, and free the blobs that nobody holds."""
        self.workers.join()
        self._flush()
        self._shared.backend.keep_idle(0)

    def _flush(self) -> None:
        dropped, self._jobs = self._jobs, deque()
        for job in dropped:
            job.cancelled = True


def _resources(spec: LayerSpec) -> Resources:
    source, transform, train = spec.source, spec.transform, spec.phase == "TRAIN"
    norm = Normalisation.of(transform)
    planner = Planner(
        transform, norm, train=train, seed=spec.seed, bytes_only=spec.output.dtype == "uint8"
    )
    order = shuffled_order if spec.shuffle else stored_order
    reader = DataReader(source, order, planner, spec.seed, transform.apply_exif)
    index = (
        SeekIndex(source.fingerprint, len(source))
        if spec.seek_index and source.fingerprint
        else None
    )
    cache = None
    if spec.cache:
        name = source.fingerprint and derived.fingerprint(
            source.fingerprint, transform, train, norm.channels
        )
        budget = None if spec.cache is True else spec.cache
        cache = PixelCache(budget, len(source), transform, train, name, spec.ranks.local_size)
    substitutes = train and spec.on_error != "raise"
    return Resources(reader, CpuBackend(spec.output, norm), index, cache, substitutes, Meters())
