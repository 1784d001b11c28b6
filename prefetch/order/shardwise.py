"""Shard-wise order: shuffle the shards, deal a run of them to each rank, shuffle within windows.

The shuffled shards, end to end, form a line of places. Each rank reads one stretch of that line,
so it shares at most its first and last shard with other ranks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prefetch.native.draws import Operation, epoch_key, integer, scramble
from prefetch.native.jit import Array, brief_kernel
from prefetch.order.permutation import count_up_to, encipher, permutation


class _Line(NamedTuple):
    bounds: Array  # the place at which each shard starts, and the last one ends
    firsts: Array  # the record with which each starts


class Windows:
    """The order of some consecutive shards, pass after pass."""

    def __init__(self, bounds: Array, window: int, seed: int, shuffle: bool) -> None:
        self._window, self._seed = window, seed
        self._line = functools.lru_cache(4)(
            functools.partial(_line, bounds, seed if shuffle else None)
        )

    def records(
        self, cycle: int, places: Array, low: Array, high: Array, draw: int | None
    ) -> Array:
        """Return the records at some places, each in a rank's stretch from `low` up to `high`.

        `draw` is -1 for a permutation of each window, a number for an independent draw from it, and
        None for stored order.
        """
        line, records = self._line(cycle), np.empty_like(places)
        window, number = (0, 0) if draw is None else (self._window, draw)
        _pick(self._seed, cycle, *line, window, number, places, low, high, records)
        return records

    def ahead(self, cycle: int, place: int, low: int, high: int) -> Iterator[Array]:
        """Yield a record of each shard of each window, from the one at `place` up to `high`."""
        bounds, firsts = self._line(cycle)
        first, now, last = np.searchsorted(bounds, [low, place, high - 1], "right") - 1
        for shard in range(now - (now - first) % self._window, last + 1, self._window):
            yield firsts[shard : min(shard + self._window, last + 1)]


def _line(bounds: Array, seed: int | None, cycle: int) -> _Line:
    sizes = np.diff(bounds)
    order = np.arange(len(sizes)) if seed is None else permutation(len(sizes), seed, cycle)
    return _Line(np.concatenate([[0], np.cumsum(sizes[order])]), bounds[order])


@brief_kernel
def _pick(
    seed: int, cycle: int, bounds: Array, firsts: Array, window: int, draw: int, places: Array,
    low: Array, high: Array, records: Array,
) -> None:  # fmt: skip
    for i in range(len(places)):
        place = places[i]
        if window:
            first, shard = count_up_to(bounds, low[i]) - 1, count_up_to(bounds, place) - 1
            shard -= (shard - first) % window
            start = max(low[i], bounds[shard])
            size = min(high[i], bounds[min(shard + window, len(firsts))]) - start
            key = scramble(epoch_key(seed, cycle, Operation.WINDOW), start)
            if draw < 0:
                place = start + encipher(key, place - start, size)
            else:
                place = start + integer(scramble(key, place), draw, 0, size - 1)
        shard = count_up_to(bounds, place) - 1
        records[i] = firsts[shard] + place - bounds[shard]
