"""Measuring a running layer, and deciding when to size it again."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from prefetch import machine
from prefetch.background import LiveSet
from prefetch.config.spec import LayerSpec
from prefetch.engine.resources import Resources
from prefetch.engine.sizing import Fixed, Load, Memory, decide, starting_counts

log = logging.getLogger("prefetch")

_BATCHES_BEFORE_SIZING = 2  # by then a trainer has its activations and its optimiser's state
_WINDOW_SECONDS = 0.2
_WINDOWS_REMEMBERED = 8  # counts rise at once, and fall only when all of these agree
_MEMORY_SECONDS = 2.0  # between looks at free memory
_MOST_RANKS_ASSUMED = 8


class _Reading(NamedTuple):
    away: float  # the consumer's time, less what it spent waiting for us
    images: int
    read_seconds: float
    samples_read: int
    fill_seconds: float
    samples_filled: int


class Tuner:
    """The counts of one layer. It runs on the consumer's thread, between batches."""

    _live: ClassVar[LiveSet[Tuner]] = LiveSet()

    def __init__(
        self,
        spec: LayerSpec,
        shared: Resources,
        job_bytes: Callable[[], int],
        waited: Callable[[], float],
    ) -> None:
        self._name, self._fixed = (
            spec.source.name,
            Fixed(spec.parser_threads, spec.threads, spec.prefetch),
        )
        self._backend, self._meters, self._waited = shared.backend, shared.meters, waited
        self._job_bytes = job_bytes
        # Where no launcher says how many ranks are local, the count is that of the whole job.
        local, world = spec.ranks.local_size, spec.ranks.world_size
        self._ranks = local if local < world else min(world, _MOST_RANKS_ASSUMED)
        self.cores = machine.usable_cores(self._ranks)
        self.counts = starting_counts(self._fixed)
        self.reason = "set by hand" if all(self._fixed) else "starting small"
        self._next_review = math.inf if all(self._fixed) else 0.0
        self._next_look, self._memories = 0.0, list[Memory]()
        self._last = _Reading(0, 0, 0, 0, 0, 0)
        self._loads: deque[Load] = deque(maxlen=_WINDOWS_REMEMBERED)
        self._live.add(self)

    def review(self) -> None:
        """Size the layer if that is due."""
        now = time.perf_counter()
        if now < self._next_review:
            return
        if self._meters.batches < _BATCHES_BEFORE_SIZING:
            self._last = self._last._replace(away=now - self._waited(), images=self._meters.images)
            return
        load = self._measure(now)
        if load is None:
            return
        self._loads.append(load)
        self._next_review = now + _WINDOW_SECONDS
        if now >= self._next_look:
            self._next_look, self._memories = now + _MEMORY_SECONDS, self._look_at_memory()
        decisions = [decide(self._memories, self.cores, each, self._fixed) for each in self._loads]
        counts, reason = max(decisions, key=lambda made: (made[0].threads, made[0].parser_threads))
        if counts != self.counts or len(self._loads) == 1:
            log.info(
                "%s: %d parser(s), %d transformer(s), prefetch %d: %s", self._name, *counts, reason
            )
        self.counts, self.reason = counts, reason

    def retire(self) -> None:
        """Stop counting this layer against the memory of others."""
        self._live.discard(self)

    def _measure(self, now: float) -> Load | None:
        """Return the load since the last time, once every stage has done something."""
        m = self._meters
        fill = m.decode_seconds + m.transform_seconds
        reading = _Reading(
            now - self._waited(), m.images, m.read_seconds, m.samples_read, fill, m.samples_filled
        )
        away, images, read, parsed, fill, filled = (
            a - b for a, b in zip(reading, self._last, strict=True)
        )
        if not (images and parsed and filled):
            return None
        self._last = reading
        return Load(read / parsed, fill / filled, away / images)

    def _look_at_memory(self) -> list[Memory]:
        layers = list(self._live)
        on_host = [layer for layer in layers if layer._backend.name == "cpu"]
        held = sum(layer._backend.pool.held() for layer in on_host)
        held += sum(layer._meters.thread_bytes * layer.counts.threads for layer in layers)
        available = machine.available_memory() // self._ranks + held
        # A GPU layer has no blobs on the host, and no need to shorten its queue for them.
        job_bytes = sum(layer._job_bytes() for layer in on_host) if self in on_host else 0
        memories = [
            Memory("host", available, job_bytes, sum(x._meters.thread_bytes for x in layers))
        ]
        if self not in on_host:
            alike = [layer for layer in layers if layer._backend.name == self._backend.name]
            held = sum(
                x._backend.pool.held() + x._backend.thread_bytes * x.counts.threads for x in alike
            )
            sizes = sum(x._job_bytes() for x in alike), sum(x._backend.thread_bytes for x in alike)
            memories.append(Memory("GPU", self._backend.free_memory() + held, *sizes))
        return memories
