"""Thread counts and prefetch depth, as a pure function of memory, cores and measured times."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_SHARE_OF_MEMORY = 0.5  # the rest is headroom: trainers grow, and allocators fragment
_HELD_BY_CONSUMER = 2  # a loop still holds one batch while it takes the next
_SPARE_SPEED = 1.3  # so that a full queue recovers from a hiccup
_USUAL_PREFETCH = 4


class Counts(NamedTuple):
    """How many of each a layer has."""

    parser_threads: int
    threads: int
    prefetch: int


class Fixed(NamedTuple):
    """The counts that the user chose."""

    parser_threads: int | None = None
    threads: int | None = None
    prefetch: int | None = None


class Memory(NamedTuple):
    """One kind of memory. The sizes are summed over all live layers that use it."""

    name: str
    available: int  # free, or held by those layers
    job_bytes: int  # one step of prefetch depth
    thread_bytes: int  # one transformer


class Load(NamedTuple):
    """Seconds per sample: one parser's, one transformer's, and the consumer's own."""

    read: float
    fill: float
    consume: float


def starting_counts(fixed: Fixed) -> Counts:
    """Return the least that delivers real batches, before the trainer has taken its memory."""
    return Counts(fixed.parser_threads or 1, fixed.threads or 1, fixed.prefetch or 2)


def decide(memories: Sequence[Memory], cores: int, load: Load, fixed: Fixed) -> tuple[Counts, str]:
    """Return enough to keep the consumer fed, and no more than fits, with the reason."""
    threads, reason = cores, f"limited by {cores} usable core(s)"
    if load.fill * _SPARE_SPEED <= cores * load.consume:
        threads = max(1, math.ceil(load.fill * _SPARE_SPEED / load.consume)) if load.fill else 1
        reason = "enough to keep the consumer fed"
    threads = fixed.threads or threads
    pace = max(load.consume, load.fill / threads, 1e-9)
    parsers = fixed.parser_threads or max(1, math.ceil(min(cores, load.read * _SPARE_SPEED / pace)))
    prefetch = fixed.prefetch or max(_USUAL_PREFETCH, parsers + 2)
    for memory in memories:
        wanted, room = (threads, prefetch), memory.available * _SHARE_OF_MEMORY
        room -= _HELD_BY_CONSUMER * memory.job_bytes
        # A depth of two, which lets work overlap, comes first; then threads; then more depth.
        depth_first = (fixed.prefetch or 2) * memory.job_bytes
        threads = fixed.threads or _as_many_as_fit(threads, room - depth_first, memory.thread_bytes)
        room -= threads * memory.thread_bytes
        prefetch = fixed.prefetch or _as_many_as_fit(prefetch, room, memory.job_bytes)
        if (threads, prefetch) != wanted:
            reason = f"limited by {memory.available >> 20:,} MB of free {memory.name} memory"
    # A parser works on a job of its own, so any beyond the depth would be idle.
    return Counts(fixed.parser_threads or min(parsers, prefetch), threads, prefetch), reason


def _as_many_as_fit(wanted: int, room: float, each: int) -> int:
    return max(1, min(wanted, int(room // each))) if each else wanted
