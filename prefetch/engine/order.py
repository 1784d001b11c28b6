"""Which record stands at each position of an epoch: pure functions that keep no table."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from prefetch.native.draws import Operation, epoch_key, integer, mix, sample_key
from prefetch.native.jit import Array, brief_kernel, signed

Order = Callable[[int, Array, Array, int], Array]
"""From (seed, epochs, positions, number of records) to record numbers."""

_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # narrower Feistel networks favour some permutations


def stored_order(_seed: int, _epochs: Array, positions: Array, _length: int) -> Array:
    """Give the records as the source has them."""
    return positions.copy()


def shuffled_order(seed: int, epochs: Array, positions: Array, length: int) -> Array:
    """Give a different permutation of all records in each epoch."""
    records = np.empty_like(positions)
    half_bits = max(_FEWEST_HALF_BITS, ((length - 1).bit_length() + 1) // 2)
    _permute(seed, epochs, positions, length, half_bits, records)
    return records


@brief_kernel
def _permute(
    seed: int, epochs: Array, positions: Array, length: int, half_bits: int, records: Array
) -> None:
    """Encipher each position with a Feistel network, repeating until it names a record."""
    mask = (1 << half_bits) - 1
    for i in range(len(positions)):
        key, value = epoch_key(seed, epochs[i], Operation.ORDER), positions[i]
        while True:
            high, low = value >> half_bits, value & mask
            for round_ in range(_ROUNDS):
                high, low = low, (high + signed(mix(key, low * _ROUNDS + round_))) & mask
            value = high << half_bits | low
            if value < length:
                break
        records[i] = value


@brief_kernel
def substitute(seed: int, epoch: int, position: int, attempt: int, length: int) -> int:
    """Return the record that stands in for a bad one."""
    return integer(sample_key(seed, epoch, position, Operation.SUBSTITUTE), attempt, 0, length - 1)
