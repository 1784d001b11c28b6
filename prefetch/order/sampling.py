"""How an epoch is drawn from a source's records, and the order that follows from it.

Each part of the source is an endless stream of passes over its records. An epoch takes a fixed
quota from each stream, evenly interleaved. The usual case is one part whose quota is one pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prefetch import derived
from prefetch.errors import ConfigError
from prefetch.native.draws import derived_seed
from prefetch.native.jit import Array
from prefetch.order.permutation import draw, permute
from prefetch.order.shardwise import Windows

LONGEST_EPOCH = 2**31 - 1  # so that the product of two positions fits in 64 bits
_UNWEIGHTED = np.empty(0)
_FIRST_CHOICE = 1 << 32  # a draw's number, beyond those of substitutes


class Part(NamedTuple):
    """Consecutive records, and how many of them an epoch takes."""

    start: int
    size: int
    quota: int
    replace: bool = False  # whether draws are independent, rather than passes over all records
    weights: Array = _UNWEIGHTED  # cumulative


@dataclass(frozen=True)
class Sampling:
    """The make-up of an epoch."""

    parts: tuple[Part, ...]
    repeats: int = 1  # how many positions in a row each draw fills
    shuffle: bool = False  # whether the source itself asks for a shuffle
    seed: int = 0  # combined with the layer's

    @classmethod
    def whole(cls, length: int) -> Sampling:
        """Return the sampling that takes every record once."""
        return cls((Part(0, length, length),))

    def takes_each_once(self, records: int) -> bool:
        """Say whether an epoch is one pass over so many records."""
        (part, *others) = self.parts
        return not (others or part.start or part.replace) and part.size == part.quota == records

    @property
    def length(self) -> int:
        """The number of positions in an epoch."""
        return sum(part.quota for part in self.parts)

    @property
    def digest(self) -> str:
        """What tells it from any other sampling."""
        parts = [(*part[:-1], derived.digest(part.weights)) for part in self.parts]
        return derived.fingerprint(parts, self.repeats, self.seed)[:16]


class RecordOrder:
    """From epochs and positions to record numbers.

    With a `window` the order is shard-wise, and a position belongs to rank `position % lanes`.
    """

    def __init__(
        self, sampling: Sampling, seed: int, shuffle: bool, window: int = 0,
        shard_bounds: Array | None = None, lanes: int = 1,
    ) -> None:  # fmt: skip
        self.length, self._repeats = sampling.length, sampling.repeats
        self._parts = [part for part in sampling.parts if part.quota] or [Part(0, 0, 0)]
        self._shuffle, self._lanes = shuffle, lanes if window else 1
        combined = derived_seed(seed, sampling.seed, 0xD1342543DE82EF95)
        self._seeds = [derived_seed(combined, number) for number in range(len(self._parts))]
        self._windows = []
        if window and shard_bounds is not None:
            if any(len(part.weights) for part in self._parts):
                raise ConfigError(
                    "weights draw from all shards at once, which shard-wise order cannot: "
                    "pass shard_window=0, or use mix"
                )
            for part, own_seed in zip(self._parts, self._seeds, strict=True):
                bounds = np.unique(shard_bounds.clip(part.start, part.start + part.size))
                self._windows.append(Windows(bounds, window, own_seed, shuffle))
        only = self._parts[0]
        self._is_one_pass = only.quota == only.size == self.length and self._repeats == 1

    def records(self, epochs: Array, positions: Array, attempt: int | None = None) -> Array:
        """Return the records at these positions or, given an `attempt`, substitutes for them."""
        if self._is_one_pass and not self._windows:
            return self._of_part(0, epochs, positions, attempt)
        records = np.empty_like(positions)
        stretches = self._stretches(positions)
        for number, (part, chosen, *own) in enumerate(self._interleave(*stretches)):
            at, low, high = (epochs[chosen] * part.quota + value for value in own)
            cycles, places = np.divmod(at, part.size)
            if not self._windows:
                records[chosen] = part.start + self._of_part(number, cycles, places, attempt)
                continue
            first_choice = _FIRST_CHOICE if part.replace else -1 if self._shuffle else None
            for cycle in np.unique(cycles).tolist():
                rows, origin = cycles == cycle, cycle * part.size
                floor, ceiling = ((end[rows] - origin).clip(0, part.size) for end in (low, high))
                records[chosen[rows]] = self._windows[number].records(
                    cycle,
                    places[rows],
                    floor,
                    ceiling,
                    first_choice if attempt is None else attempt,
                )
        return records

    def ahead(self, epoch: int, position: int, next_start: int | None) -> tuple[Array, Array]:
        """Return a record of each shard that a rank needs at a position, and of each that is next.

        `next_start` is the rank's first position in the next epoch, if it goes on to one.
        """
        nothing, found = np.empty(0, np.int64), []
        for number in range(len(self._windows)):
            spots = [(epoch, position), *([] if next_start is None else [(epoch + 1, next_start)])]
            windows = itertools.chain(*(self._windows_from(number, *spot) for spot in spots))
            found.append((next(windows, nothing), next(windows, nothing)))
        now, then = (np.concatenate([nothing, *(pair[i] for pair in found)]) for i in (0, 1))
        return now, then

    def _of_part(self, number: int, cycles: Array, places: Array, attempt: int | None) -> Array:
        part, seed, records = self._parts[number], self._seeds[number], places.copy()
        if part.replace or attempt is not None:
            which = _FIRST_CHOICE if attempt is None else attempt
            draw(seed, cycles, places, which, part.size, part.weights, records)
        elif self._shuffle:
            permute(seed, cycles, places, part.size, records)
        return records

    def _stretches(self, positions: Any) -> tuple[Any, Any, Any]:
        """Lay the lanes end to end. Return each position's place, and the ends of its lane."""
        (step, lane), (each, extra) = (
            divmod(positions, self._lanes),
            divmod(self.length, self._lanes),
        )
        low = lane * each + np.minimum(lane, extra)
        return low + step // self._repeats, low, low + each + (lane < extra)

    def _interleave(self, at: Array, low: Array, high: Array) -> Iterator[tuple[Any, ...]]:
        """Yield each part, the rows that fall to it, and their three numbers within its quota."""
        rows, left = np.arange(len(at)), self.length
        for part in self._parts:
            before = [value * part.quota // left for value in (at, low, high)]
            taken = (at + 1) * part.quota // left > before[0]
            yield part, rows[taken], *(value[taken] for value in before)
            at, low, high = (
                (value - own)[~taken] for value, own in zip((at, low, high), before, strict=True)
            )
            rows, left = rows[~taken], left - part.quota

    def _windows_from(self, number: int, epoch: int, position: int) -> Iterator[Array]:
        values, left = [int(value) for value in self._stretches(position)], self.length
        for earlier in self._parts[:number]:
            values = [value - value * earlier.quota // left for value in values]
            left -= earlier.quota
        part = self._parts[number]
        at, low, high = (epoch * part.quota + value * part.quota // left for value in values)
        while at < high:
            cycle, place = divmod(at, part.size)
            origin = at - place
            ends = max(0, low - origin), min(part.size, high - origin)
            yield from self._windows[number].ahead(cycle, place, *ends)
            at = origin + part.size
