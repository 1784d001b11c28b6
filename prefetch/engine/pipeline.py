"""Keeping the workers a fixed distance ahead of the consumer, and delivering in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from prefetch import activity
from prefetch.background import in_parallel
from prefetch.batch import Batch
from prefetch.config.spec import LayerSpec
from prefetch.engine.assembly import Assembler
from prefetch.engine.job import Job
from prefetch.engine.resources import gather_resources
from prefetch.engine.schedule import Schedule, Span
from prefetch.engine.stats import summarise
from prefetch.engine.transformer import Transformer
from prefetch.engine.tuner import Tuner
from prefetch.engine.workers import Workers
from prefetch.errors import PrefetchError
from prefetch.transform.pool import Slot


class Pipeline:
    """The running engine of one layer. Only the consumer's thread calls it, `close` apart."""

    def __init__(
        self, spec: LayerSpec, schedule: Schedule, allocate: Callable[[int], Slot] | None
    ) -> None:
        self._spec, self._schedule = spec, schedule
        with activity.watched(spec.source.name):
            self._assembler = Assembler(spec, schedule, gather_resources(spec, allocate))
        self._shared = shared = self._assembler.shared
        self.size: int | None = None  # of the output, in place of what the transform says
        self._jobs: deque[Job] = deque()
        self._failed = range(0)  # the positions of the last job of several steps to fail
        self.workers = Workers(
            spec.source.name,
            self._assembler.lay_out,
            partial(Transformer, shared),
            shared.backend.bind_thread,
        )
        self._tuner = Tuner(spec, shared, self._assembler.job_bytes, self.workers.consumer_waited)
        if spec.precache:
            threads = spec.threads or self._tuner.cores
            for _ in in_parallel(len(spec.drawn_from), 8, threads, self._precacher):
                pass
        try:
            self._resize()
        except BaseException:
            self.workers.stop()
            raise

    def shapes(self, epoch: int) -> list[tuple[int, ...]]:
        """Return the shape of each view of a full batch in some epoch."""
        usual = self._assembler.usual_shapes(self.size or self._spec.size_at(epoch))
        return [self._spec.output.batch_shape(self._spec.batch_size, shape) for shape in usual]

    def _size_of(self, span: Span) -> int | None:
        return self.size or self._spec.size_at(span.start // self._schedule.length)

    def _precacher(self) -> Callable[[range], None]:
        self._shared.backend.bind_thread()
        return activity.watched(self._spec.source.name)(Transformer(self._shared).precache)

    def _resize(self) -> None:
        counts = self._tuner.counts
        self.workers.resize(counts.parser_threads, counts.threads)
        self._assembler.counts = counts

    def look_ahead(self, start: int, endless: bool) -> Job:
        """Make sure that the steps from `start` on are under way, and return the first one's job.

        Whatever else was being prefetched is dropped. That covers a `break`, a new epoch number, a
        restored state, a new size, and a switch between `forward` and iteration.
        """
        wanted = self._schedule.span(start, endless, 1)
        pad = self._schedule.last_batch == "pad" and not endless
        jobs = self._jobs  # `close` may replace it at any moment
        if jobs and jobs[0].taken == jobs[0].span.steps:
            jobs.popleft()
        oldest = jobs[0] if jobs else None
        size = self._size_of(wanted)
        if oldest and (oldest.next_step, oldest.pad, oldest.size) != (wanted, pad, size):
            self._flush()
        jobs, depth = self._jobs, self._tuner.counts.prefetch
        while len(jobs) < depth:
            steps = self._assembler.steps_per_job
            batches = (depth + 1) * steps + 1
            self._shared.backend.pool.most_idle = batches * len(self._shared.views)
            span = wanted  # one step only, so that the first batch comes soon
            if jobs:
                end = jobs[-1].span.end
                span = self._schedule.span(end, endless, 1 if end in self._failed else steps)
            size = self._size_of(span)
            while self._spec.transforms[0].size_schedule and any(
                self._size_of(span.after(n)) != size for n in range(1, span.steps)
            ):
                span = span._replace(steps=span.steps // 2)
            self._assembler.usual_shapes(size)
            job = Job(span, self._schedule.share(span.size)[1], size, endless, pad, urgent=not jobs)
            self.workers.submit(job)
            jobs.append(job)
        return jobs[0]

    def wait_for(self, start: int, endless: bool) -> Job:
        """Wait until the first step from `start` on is ready, and return its job."""
        self._tuner.review()
        if self._assembler.counts != self._tuner.counts:
            self._resize()
        job = self.look_ahead(start, endless)
        if job.unfinished:
            self.workers.wait(job)
        if job.cancelled:
            raise PrefetchError("the layer is closed")
        if not job.error:
            return job
        self._flush()  # so that asking again tries again
        if job.span.steps == 1:
            raise job.error
        self._failed = range(job.span.start, job.span.end)  # go singly, to find the step at fault
        return self.wait_for(start, endless)

    def take(self, job: Job, endless: bool) -> Batch:
        """Return the batch that `wait_for` waited for, or raise for a bad record in it."""
        job.taken += 1
        if job.taken == job.span.steps:
            self.look_ahead(job.span.end, endless)
        return self._assembler.collect(job, job.taken - 1)

    def stats(self) -> dict[str, Any]:
        """Return the totals so far, and the thread counts."""
        totals = self._shared.meters.totals()
        counts, caches = self._tuner.counts, self._shared.caches
        totals["wait_seconds"] = self.workers.consumer_waited()
        return {
            **totals,
            **summarise(totals, counts.parser_threads, counts.threads),
            **counts._asdict(),
            "skipped_keys": list(self._assembler.skips.keys.values()),
            "tuning": self._tuner.reason,
            "device": self._shared.backend.name,
            "cached_records": sum(cache.kept for cache in caches),
            "cached_bytes": sum(cache.used for cache in caches),
        }

    def close(self) -> None:
        """Stop the threads, and free the blobs that nobody holds."""
        self._tuner.retire()
        self.workers.join()
        self._flush()
        self._assembler.shards = None
        self._shared.backend.pool.close()

    def _flush(self) -> None:
        dropped, self._jobs = self._jobs, deque()
        for job in dropped.copy():
            job.cancelled = True
