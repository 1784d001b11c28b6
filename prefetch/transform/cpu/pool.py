"""Host memory for blobs, lent out and taken back when the last reference to it goes."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from typing import Any

import numpy as np

from prefetch.native.jit import Array, address_of

_ALIGNMENT = 64  # a cache line, and what JAX needs to take a buffer without copying

_Memory = tuple[Array, int]  # a buffer and its first aligned address


class _Lease:
    """The base of a blob, and so of every view and DLPack tensor made from it."""

    __slots__ = ("__array_interface__", "_memory", "_pool")

    def __init__(self, memory: _Memory, pool: BlobPool, interface: dict[str, Any]) -> None:
        self._memory, self._pool, self.__array_interface__ = memory, pool, interface

    def __del__(self) -> None:
        self._pool.idle.append(self._memory)  # atomic, so it is safe in any thread at any moment


class BlobPool:
    """Blobs of one element type."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self.idle: deque[_Memory] = deque(maxlen=0)

    def allocate(self, shape: tuple[int, ...]) -> tuple[Array, int]:
        """Return an uninitialised blob and its address."""
        memory = self._memory(math.prod(shape) * self._dtype.itemsize + _ALIGNMENT)
        typestr = f"<u{self._dtype.itemsize}"  # bfloat16 has no type string of its own
        interface = {"data": (memory[1], False), "shape": shape, "typestr": typestr, "version": 3}
        return np.asarray(_Lease(memory, self, interface)).view(self._dtype), memory[1]

    def keep_idle(self, blobs: int) -> None:
        """Set how many buffers may lie idle, and drop those that do now."""
        self.idle = deque(maxlen=blobs)

    def _memory(self, size: int) -> _Memory:
        with contextlib.suppress(IndexError):
            while True:
                memory = self.idle.pop()  # the most recently used is likeliest to be in the cache
                if len(memory[0]) >= size:
                    return memory
        buffer = np.empty(size, np.uint8)
        return buffer, -(-address_of(buffer) // _ALIGNMENT) * _ALIGNMENT
