"""Memory for blobs, lent out and taken back when the last reference to it goes."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prefetch.background import LiveSet

_SLACK = 1 << 20  # a kept batch holds its whole slot, so a small one gets no slot much larger
_MOST_PASSES = 64


@dataclass(eq=False)
class Slot:
    """A stretch of host or device memory."""

    owner: object
    address: int
    size: int
    streams: dict[int, Any] = field(default_factory=dict)  # that may still have work queued on it
    passed_over: int = 0
    free_after: list[Any] = field(default_factory=list)  # the release fence: events on those


class Lease:
    """What every array, view and DLPack tensor over a slot refers to."""

    __array_interface__: dict[str, Any]

    def __init__(self, slot: Slot, pool: Pool) -> None:
        self.slot, self._pool = slot, pool

    def __del__(self) -> None:
        self._pool.take_back(self.slot)


class Pool:
    """Slots for reuse. It makes a new one rather than wait for one that is still held.

    It takes no lock, as a lease may end in any thread at any moment.
    """

    def __init__(
        self,
        new_slot: Callable[[int], Slot],
        fence: Callable[[Slot], None] | None = None,
        reuses: bool = True,
    ) -> None:
        self._new_slot, self._fence, self._reuses = new_slot, fence, reuses
        self._slots = LiveSet[Slot]()
        self._idle: deque[Slot] = deque()
        self.most_idle = 0

    def lease(self, size: int) -> Lease:
        """Return the lease on a slot of at least this many bytes."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._idle)):
                slot = self._idle.popleft()  # the oldest, whose last user is likeliest to be done
                if size <= slot.size <= 2 * size + _SLACK and len(self._idle) < self.most_idle:
                    slot.passed_over = 0
                    return Lease(slot, self)
                slot.passed_over += 1
                if slot.passed_over < _MOST_PASSES and len(self._idle) < self.most_idle:
                    self._idle.append(slot)  # it may suit another view
        slot = self._new_slot(size)
        self._slots.add(slot)
        return Lease(slot, self)

    def take_back(self, slot: Slot) -> None:
        """Keep a slot that nothing refers to any more, if there is room."""
        if self._reuses and len(self._idle) < self.most_idle and not sys.is_finalizing():
            if self._fence:
                self._fence(slot)
            self._idle.append(slot)

    def close(self) -> None:
        """Free the idle slots now, and the others when they come back."""
        self.most_idle = 0
        self._idle.clear()

    def held(self) -> int:
        """Return the bytes of all slots, lent or idle."""
        return sum(slot.size for slot in self._slots)
