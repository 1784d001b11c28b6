"""A checksum that kernels can afford on every record. It detects accidents, not forgery."""

from __future__ import annotations

import numpy as np

from prefetch.native.draws import Key, scramble
from prefetch.native.jit import Array, helper, inlined, signed, start_of
from prefetch.native.simd import hint_read, read


@inlined
def _absorb(state: Key, data: Array, at: int) -> Key:
    product = (state ^ read(data, at, np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return product << np.uint64(29) | product >> np.uint64(35)


@helper
def checksum(data: Array) -> int:
    """Return 64 bits that depend on every byte."""
    a = b = c = d = scramble(np.uint64(0), len(data))
    whole = len(data) & -32
    for at in range(0, whole, 32):  # four chains keep the multiplier busy
        hint_read(start_of(data) + at + 2048)
        a, b = _absorb(a, data, at), _absorb(b, data, at + 8)
        c, d = _absorb(c, data, at + 16), _absorb(d, data, at + 24)
    for at in range(whole, len(data)):
        a = scramble(a, data[at])
    return signed(scramble(scramble(scramble(scramble(np.uint64(0), a), b), c), d))
