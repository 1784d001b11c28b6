"""Locks that survive a fork and Ctrl-C, and a way to do without one."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from prefetch.background import POLL_SECONDS, Result, check_stop


class ProcessLock:
    """A lock that a forked or spawned process gets afresh, whoever held it."""

    def __init__(self, guarded: object = None) -> None:
        self._guarded = guarded
        self._locks: dict[int, threading.RLock] = {}

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Do something under the lock. A worker gives up waiting when it is told to stop."""
        lock = self._locks.get(os.getpid()) or self._locks.setdefault(
            os.getpid(), threading.RLock()
        )
        # Ctrl-C can land between a `with` and its block, or in any Python code before the release.
        try:
            while not lock.acquire(True, POLL_SECONDS):
                check_stop()
            return work(*arguments)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # this thread never got it
                pass

    def __reduce__(self) -> tuple[Any, ...]:
        return (ProcessLock, ()) if self._guarded is None else (lock_of, (self._guarded,))


_of_objects: weakref.WeakValueDictionary[int, ProcessLock] = weakref.WeakValueDictionary()
_of_objects_lock = ProcessLock()


def lock_of(guarded: object) -> ProcessLock:
    """Return the one lock that all users of an object share."""
    return _of_objects_lock.run(_of_objects.setdefault, id(guarded), ProcessLock(guarded))


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):  # noqa: N801
        """As in Python 3.12. Before it, all instances share a lock, and views can deadlock."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
