"""Affine transforms of planes of bytes, which sample where Pillow's do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from prefetch.native.jit import Array, helper, inlined, signed, start_of, view
from prefetch.native.scratch import aligned
from prefetch.native.simd import copy_bytes

_OUTSIDE = 0xFFFFFFFF
unsigned: Any = np.uint64


@helper
def warp(
    planes: Array, height: int, width: int, matrix: Array, bilinear: bool, fill: int, spare: int
) -> None:
    """Transform in place. `spare` has room for the planes with a border, and 12 bytes a column."""
    channels, stride = len(planes) // (height * width), width + 2
    area = (height + 2) * stride
    source = view(spare, channels * area, np.uint8)
    for channel in range(channels):
        for y in range(-1, height + 1):  # a border of repeated pixels spares clamping
            row = planes[(channel * height + min(max(y, 0), height - 1)) * width :]
            at = channel * area + (y + 1) * stride
            copy_bytes(spare + at + 1, start_of(row), width)
            source[at], source[at + width + 1] = row[0], row[width - 1]
    places = view(aligned(spare + len(source)), width, np.uint32)
    shares = view(start_of(places) + 4 * width, 2 * width, np.uint32)
    # Pillow's nearest neighbour steps in units of 2**-16, and that shows in which pixel it takes.
    bits = 32 if bilinear else 16
    a, b, d, e = (
        _fixed(matrix[0], bits),
        _fixed(matrix[1], bits),
        _fixed(matrix[3], bits),
        _fixed(matrix[4], bits),
    )
    c = _fixed(matrix[2] + (matrix[0] + matrix[1]) / 2, bits)
    f = _fixed(matrix[5] + (matrix[3] + matrix[4]) / 2, bits)
    is_shift = (
        abs(a) == abs(e) == 1 << 32
        and b == d == 0
        and (c | f) & 0x7FFFFFFF == 0
        and c & f & 1 << 31
    )
    blends = bilinear and not is_shift
    for y in range(height):
        first, end = _locate(c + b * y, a, f + e * y, d, height, width, blends, places, shares)
        for channel in range(channels):
            plane, row = source[channel * area :], planes[(channel * height + y) * width :][:width]
            for x in range(len(row)):
                row[x] = fill
            if blends:
                _interpolate(
                    plane,
                    stride,
                    places[first:end],
                    shares[first:],
                    shares[width + first :],
                    row[first:],
                )
            else:
                _pick(plane, places[first:end], row[first:])


@inlined
def _fixed(value: float, bits: int) -> int:
    return math.floor(min(max(value, -1e8), 1e8) * (1 << bits) + 0.5) << 32 - bits


@helper
def _locate(
    x: int, x_step: int, y: int, y_step: int, height: int, width: int, blends: bool, places: Array,
    shares: Array,
) -> tuple[int, int]:  # fmt: skip
    """Find each pixel of a row in the source. Return the run of those that lie inside it."""
    half, across, down = 1 << 31 if blends else 0, shares[:width], shares[width:]
    for i in range(len(places)):
        left, top = x + i * x_step, y + i * y_step
        inside = (unsigned(left) < unsigned(width << 32)) & (unsigned(top) < unsigned(height << 32))
        left, top = left + (1 << 32) - half, top + (1 << 32) - half
        place = (unsigned(top) >> unsigned(32)) * unsigned(np.uint32(width + 2)) + (
            unsigned(left) >> unsigned(32)
        )
        places[i] = place if inside else unsigned(_OUTSIDE)
        across[i], down[i] = np.uint32(left) >> np.uint32(20), np.uint32(top) >> np.uint32(20)
    first, end = 0, len(places)
    while first < end and places[first] == _OUTSIDE:
        first += 1
    while first < end and places[end - 1] == _OUTSIDE:
        end -= 1
    return first, end


@inlined
def _pick(plane: Array, places: Array, row: Array) -> None:
    for i in range(len(places)):
        row[i] = plane[places[i]]


@inlined
def _interpolate(
    plane: Array, stride: int, places: Array, across: Array, down: Array, row: Array
) -> None:
    right, below, both = plane[1:], plane[stride:], plane[stride + 1 :]
    for i in range(len(places)):
        at, share = places[i], signed(across[i])
        upper = (signed(plane[at]) << 12) + (signed(right[at]) - signed(plane[at])) * share
        lower = (signed(below[at]) << 12) + (signed(both[at]) - signed(below[at])) * share
        row[i] = (upper << 12) + (lower - upper) * signed(down[i]) >> 24
