"""Bit streams, and the byte stuffing that hides them among a JPEG's markers."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from prefetch.images.jpeg.header import FIRST_RESTART
from prefetch.native import simd
from prefetch.native.jit import Array, helper, inlined, signed

Word: TypeAlias = Any  # a uint64 whose first bit is its highest

_RUN = 32


@inlined
def peek(bits: Array, position: int) -> Word:
    """Return the 57 or more bits that start at a position."""
    return simd.swap_bytes(simd.read(bits, position >> 3, np.uint64)) << np.uint64(position & 7)


@inlined
def first_bits(word: Word, count: int) -> int:
    """Return a word's first 0 to 32 bits as a number."""
    return signed((word >> np.uint64(32)) >> np.uint64(32 - count))


@inlined
def put(bits: Array, position: int, word: Word) -> None:
    """Write 57 or more bits at a position, keeping those before it."""
    used = position & 7
    kept = np.uint64(signed(bits[position >> 3]) & (0xFF00 >> used)) << np.uint64(56)
    simd.store(bits, position >> 3, simd.swap_bytes(kept | word >> np.uint64(used)))


@helper
def copy_bits(source: Array, start: int, end: int, target: Array, position: int) -> int:
    """Append a range of bits to `target`, and return the position after them."""
    put(target, position, peek(source, start))
    byte, first = (position >> 3) + 1, start + 8 - (position & 7)
    while first < end:
        simd.store(target, byte, simd.swap_bytes(peek(source, first)))
        byte, first = byte + 7, first + 56
    return position + end - start


@inlined
def _copy_until_ff(source: Array, at: int, target: Array, to: int) -> int:
    """Copy bytes up to the next 0xFF or the end, and up to `_RUN` more. Return how many."""
    count = 0
    while at + count + _RUN <= len(source):
        run = simd.load(source, at + count, _RUN)
        simd.store(target, to + count, run)
        found = simd.find(run, np.uint8(0xFF))
        if found < _RUN:
            return int(count + found)
        count += _RUN
    while at + count < len(source) and source[at + count] != 0xFF:
        target[to + count] = source[at + count]
        count += 1
    return count


@helper
def unstuff(data: Array, bits: Array, ends: Array) -> tuple[int, int]:
    """Copy a scan without its stuffing and restart markers, noting where each interval ends.

    Returns the number of intervals, and the offset of the marker that ended the scan (or the
    length of `data`). `bits` must be as long as `data`, and `ends` over half as long.
    """
    at = size = restarts = 0
    while True:
        count = _copy_until_ff(data, at, bits, size)
        end, size = at + count, size + count
        at = end + 1
        if at < len(data) and data[at] == 0:
            bits[size] = 0xFF
            at, size = at + 1, size + 1
            continue
        while at < len(data) and data[at] == 0xFF:  # a marker may be preceded by fill bytes
            at += 1
        ends[restarts] = size
        if at >= len(data) or data[at] != FIRST_RESTART + restarts % 8:
            return restarts + 1, end
        at, restarts = at + 1, restarts + 1


@helper
def stuff(bits: Array, data: Array, at: int) -> int:
    """Append `bits` to `data` with a zero after each 0xFF. Return the end, or 0 if it is full."""
    done = 0
    while at + len(bits) - done + 2 * _RUN <= len(data):
        count = _copy_until_ff(bits, done, data, at)
        done, at = done + count, at + count
        if done == len(bits):
            return at
        data[at], data[at + 1] = 0xFF, 0
        done, at = done + 1, at + 2
    return 0
