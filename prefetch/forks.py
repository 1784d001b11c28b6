"""Letting a fork happen only while no thread of ours holds a lock that the child will need."""

from __future__ import annotations

import contextlib
import logging  # noqa: F401  a fork must take its lock after ours, and hooks run last to first
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

_PATIENT_SECONDS = 5.0  # a worker may be stuck on a disk or a download

no_fork = threading.RLock()
"""Held for a late import, however slow, or to start a command."""

_held: list[Any] = [no_fork]
_gate = threading.RLock()
_at_work: set[int] = set()


def make_forks_wait_for(lock: Any) -> None:
    """Have each fork hold a re-entrant lock, which it takes once the workers have paused."""
    _held.append(lock)


@contextlib.contextmanager
def at_work() -> Iterator[None]:
    """Ask forks to wait: OpenCV, or the user's own code, may hold locks that we cannot see."""
    with _gate:
        _at_work.add(threading.get_ident())
    try:
        yield
    finally:
        _at_work.discard(threading.get_ident())


def _pause() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENT_SECONDS
    while _at_work - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)
    for lock in _held:
        lock.acquire()


def _resume() -> None:
    for lock in (*_held, _gate):
        with contextlib.suppress(RuntimeError):  # Ctrl-C cut the pause short
            lock.release()


def _resume_in_child() -> None:
    _at_work.clear()
    _resume()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
