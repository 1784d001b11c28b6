"""Which positions make up each step, and which of those are this rank's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prefetch.native.jit import Array, brief_kernel


class Span(NamedTuple):
    """Steps of one size that follow each other."""

    start: int  # epoch * number of records + position
    size: int  # positions in each step, over all ranks
    steps: int

    @property
    def end(self) -> int:
        """Where the next step starts."""
        return self.start + self.size * self.steps

    def after(self, steps: int) -> Span:
        """Return the one step that follows the first few."""
        return Span(self.start + steps * self.size, self.size, 1)


@dataclass(frozen=True)
class Schedule:
    """The epochs laid end to end, cut into steps. `endless` steps straddle the ends of epochs."""

    length: int
    batch_size: int
    rank: int
    world_size: int
    last_batch: str
    in_turn: bool = False  # whether ranks take a step's positions singly, rather than in runs

    @property
    def step_size(self) -> int:
        """The positions in a full step."""
        return self.batch_size * self.world_size

    def steps_left(self, position: int) -> int:
        """Return how many steps iteration takes from a position to the end of its epoch."""
        whole, tail = divmod(self.length - position, self.step_size)
        return whole + (tail > 0 and self.last_batch != "drop")

    def span(self, start: int, endless: bool, most_steps: int) -> Span:
        """Return the steps that come first from `start` on."""
        if endless:
            return Span(start, self.step_size, most_steps)
        left = self.length - start % self.length
        if left >= self.step_size:
            return Span(start, self.step_size, min(most_steps, left // self.step_size))
        if self.last_batch == "drop":
            return self.span(start + left, endless, most_steps)
        return Span(start, left, 1)

    def share(self, size: int) -> tuple[int, int]:
        """Return the offset and number of this rank's positions in a step."""
        each, extra = divmod(size, self.world_size)
        return self.rank * each + min(self.rank, extra), each + (self.rank < extra)

    def places(self, span: Span) -> tuple[Array, Array]:
        """Return the epoch and position of each of this rank's samples."""
        offset, count = self.share(span.size)
        epochs, positions = np.empty((2, span.steps * count), np.int64)
        offset, gap = (self.rank, self.world_size) if self.in_turn else (offset, 1)
        _fill_places(span.start + offset, span.size, count, gap, self.length, epochs, positions)
        return epochs, positions

    def next_start(self, position: int, endless: bool) -> int:
        """Return where this rank enters the next epoch, if it takes positions in turn."""
        return (position - self.length) % self.world_size if endless else self.rank


@brief_kernel
def _fill_places(
    start: int, stride: int, count: int, gap: int, length: int, epochs: Array, positions: Array
) -> None:
    for i in range(len(epochs)):
        epochs[i], positions[i] = divmod(start + i // count * stride + i % count * gap, length)
