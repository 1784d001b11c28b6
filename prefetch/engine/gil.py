"""Shortening Python's switch interval for as long as workers are starved of the GIL.

A worker that returns from native code waits a whole interval (5 ms) if the training thread is busy
in pure Python, and a JPEG takes less than 1 ms. The interval belongs to the whole process, so it is
changed only on evidence, and put back once the evidence stops.
"""

from __future__ import annotations

import os
import resource
import sys
import time
from typing import NamedTuple

from prefetch.locks import ProcessLock

SHORT_INTERVAL = 50e-6
HOLD_SECONDS = 1.0
_FEWEST_WAITS = 4

_lock = ProcessLock()
_original: float | None = None  # set while the interval is ours
_needed_until = 0.0


class Clock(NamedTuple):
    """A reading of the calling thread's counters."""

    wall: float
    cpu: float
    waits: int  # times that it blocked, other than on the disk
    consumer_waited: float


def read_clock(consumer_waited: float) -> Clock:
    """Read the counters. Only Linux has them for each thread, so elsewhere nothing ever waits."""
    waits = 0
    if hasattr(resource, "RUSAGE_THREAD"):
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        waits = usage.ru_nvcsw - usage.ru_majflt
    return Clock(time.perf_counter(), time.thread_time(), waits, consumer_waited)


def report_work(before: Clock, now: Clock) -> None:
    """Judge from a finished piece of work whether the calling thread was starved."""
    busy, waits = now.cpu - before.cpu, now.waits - before.waits
    # A consumer that is waiting for a batch is not what holds the GIL.
    idle = now.wall - before.wall - max(busy, now.consumer_waited - before.consumer_waited)
    interval = sys.getswitchinterval()
    # Each wait for the GIL blocks twice: once for the interval, and once for the hand-over.
    starved = waits >= _FEWEST_WAITS and idle >= interval * waits / 4 and idle >= busy / 20
    if starved and os.environ.get("PREFETCH_KEEP_SWITCH_INTERVAL") != "1":
        _lock.run(_shorten, now.wall + HOLD_SECONDS)
    else:
        restore(after_hold=True)


def is_shortened() -> bool:
    """Say whether the interval is ours at the moment."""
    return _original is not None


def restore(*, after_hold: bool) -> None:
    """Put the interval back, unless the program has set one of its own since."""
    if _original is not None and not (after_hold and time.perf_counter() < _needed_until):
        _lock.run(_put_back)


def _shorten(until: float) -> None:
    global _original, _needed_until
    _needed_until = until
    if _original is None and (interval := sys.getswitchinterval()) > SHORT_INTERVAL:
        _original = interval
        sys.setswitchinterval(SHORT_INTERVAL)


def _put_back() -> None:
    global _original
    if _original is not None and abs(sys.getswitchinterval() - SHORT_INTERVAL) < 2e-6:
        sys.setswitchinterval(_original)
    _original = None
