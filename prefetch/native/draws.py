"""Counter-based randomness: each draw is a hash of what it is for, so none depends on another."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from prefetch.native.jit import inlined

Key: TypeAlias = Any  # a uint64


class Operation(IntEnum):
    """What a draw is for. The numbers are part of every run's results: only ever append."""

    ORDER = 0
    SUBSTITUTE = 1
    MIRROR = 2
    CROP = 3
    RESIZED_CROP = 4
    RANDOM_RESIZE = 5
    WINDOW = 6
    VERTICAL_FLIP = 7
    AFFINE = 8
    POLICY = 9
    JITTER = 10
    JITTER_ORDER = 11
    GRAYSCALE = 12
    BLUR = 13
    SOLARIZE = 14
    FUNCTION = 15
    ERASE = 16


def derived_seed(seed: int, number: int, step: int = 0xDA942042E4DD58B5) -> int:
    """Return a seed for one of several views or parts, as an int64. The first keeps `seed`."""
    return (seed + number * step + 2**63) % 2**64 - 2**63


@inlined
def scramble(key: Key, value: Any) -> Key:
    """Fold a value into a key, with SplitMix64's increment and finaliser."""
    bits = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def epoch_key(seed: int, epoch: int, operation: Operation) -> Key:
    """Return the key of one operation in one epoch."""
    return scramble(scramble(scramble(np.uint64(0), seed), epoch), operation.value)


@inlined
def sample_key(seed: int, epoch: int, position: int, operation: Operation) -> Key:
    """Return the key of one operation on the sample at one position of an epoch."""
    return scramble(epoch_key(seed, epoch, operation), position)


@inlined
def uniform(key: Key, draw: int, low: float, high: float) -> float:
    """Return the key's draw number `draw`, uniform on [low, high)."""
    return low + (high - low) * (float(scramble(key, draw) >> np.uint64(11)) * 2.0**-53)


@inlined
def integer(key: Key, draw: int, low: int, high: int) -> int:
    """Return the key's draw number `draw`, uniform on low..high with both ends included."""
    return low + int(uniform(key, draw, 0.0, float(high - low + 1)))
