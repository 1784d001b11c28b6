"""Working memory that a thread keeps, since fresh pages cost more than the work done in them."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from prefetch.native.jit import Array, inlined

_KEEP_AT_MOST = 64 << 20


class _Tally(threading.local):
    size = 0


kept_by_this_thread = _Tally()


class Scratch:
    """A buffer that grows on demand. Each use overwrites the one before."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        """Return at least `size` bytes."""
        if size <= len(self._buffer):
            return self._buffer
        buffer = np.empty(size + size // 4, np.uint8)
        if size <= _KEEP_AT_MOST:  # one giant image should not hold memory for the whole run
            kept_by_this_thread.size += len(buffer) - len(self._buffer)
            self._buffer = buffer
        return buffer

    def run(self, work: Callable[[Array], int]) -> Array:
        """Call a kernel that returns the size it needs, and does nothing if it is given less."""
        buffer = self._buffer
        size = work(buffer)
        if size > len(buffer):
            buffer = self.take(size)
            work(buffer)
        return buffer


@inlined
def aligned(size: int) -> int:
    """Round a size up to whole cache lines."""
    return (size + 63) & -64
