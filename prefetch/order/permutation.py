"""Permutations and draws that keep no table, so that an epoch of any length starts at once."""

from __future__ import annotations

import numpy as np

from prefetch.native.draws import Key, Operation, epoch_key, integer, sample_key, scramble, uniform
from prefetch.native.jit import Array, brief_kernel, helper, signed

_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # narrower Feistel networks favour some permutations


def permutation(length: int, seed: int, epoch: int = 0, count: int | None = None) -> Array:
    """Return the first `count` records, by default all, of an epoch's shuffled order."""
    positions = np.arange(length if count is None else min(count, length))
    permute(seed, np.full_like(positions, epoch), positions, length, positions)
    return positions


@helper
def encipher(key: Key, value: int, length: int) -> int:
    """Permute 0..length-1 with a Feistel network, repeating until the result is in range."""
    half_bits = _FEWEST_HALF_BITS
    while 1 << 2 * half_bits < length:
        half_bits += 1
    mask = (1 << half_bits) - 1
    while True:
        high, low = value >> half_bits, value & mask
        for round_ in range(_ROUNDS):
            high, low = low, (high + signed(scramble(key, low * _ROUNDS + round_))) & mask
        value = high << half_bits | low
        if value < length:
            return value


@brief_kernel
def permute(seed: int, epochs: Array, positions: Array, length: int, records: Array) -> None:
    """Give the records of a different permutation in each epoch."""
    for i in range(len(positions)):
        records[i] = encipher(epoch_key(seed, epochs[i], Operation.ORDER), positions[i], length)


@brief_kernel
def draw(
    seed: int, epochs: Array, positions: Array, attempt: int, length: int, weights: Array,
    records: Array,
) -> None:  # fmt: skip
    """Give independent draws, by cumulative `weights` if any. `attempt` 0 is a first substitute."""
    for i in range(len(positions)):
        key = sample_key(seed, epochs[i], positions[i], Operation.SUBSTITUTE)
        if len(weights):
            records[i] = count_up_to(weights, uniform(key, attempt, 0.0, weights[-1]))
        else:
            records[i] = integer(key, attempt, 0, length - 1)


@helper
def count_up_to(ascending: Array, value: float) -> int:
    """Return how many entries are at most `value`, not counting the last."""
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] <= value else (low, middle)
    return low
