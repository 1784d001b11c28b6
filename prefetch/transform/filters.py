"""Resampling filters along one axis: the source pixels and weights of each output pixel."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from prefetch.native.jit import Array, Row, helper, inlined, signed
from prefetch.native.scratch import aligned

UNIT_WEIGHT = 1 << 14


class Filter(IntEnum):
    """How a box is resampled."""

    NONE = 0
    BILINEAR = 1  # these two are antialiased, as in Pillow
    BICUBIC = 2
    INTER_NEAREST = 3  # these are OpenCV's, as in Caffe
    INTER_LINEAR = 4
    INTER_CUBIC = 5
    INTER_AREA = 6


class Axis(NamedTuple):
    """One direction of a plan's resize."""

    box_start: int
    box_size: int
    resized: int
    first: int  # the part of the resized box that the crop keeps; it may be empty
    kept: int
    shrink: int
    filter: int


@inlined
def _axis(plan: Row, start: int, size: int, resized: int, offset: int, length: int) -> Axis:
    first = min(max(offset, 0), resized - 1)
    kept = max(0, min(offset + length, resized) - max(offset, 0))
    shrink, kind = signed(plan.shrink), signed(plan.filter)
    return Axis(signed(start), signed(size), signed(resized), first, kept, shrink, kind)


@helper
def axes_of(plan: Row) -> tuple[Axis, Axis]:
    """Return a plan's vertical and horizontal axes."""
    return (
        _axis(plan, plan.box_top, plan.box_height, plan.resized_height, plan.top, plan.height),
        _axis(plan, plan.box_left, plan.box_width, plan.resized_width, plan.left, plan.width),
    )


@inlined
def _stretch(axis: Axis) -> float:
    return max(axis.box_size / (axis.resized * axis.shrink), 1.0)


@inlined
def _support(axis: Axis) -> float:
    return _stretch(axis) * (2.0 if axis.filter == Filter.BICUBIC else 1.0)


@inlined
def _reach(axis: Axis, position: int) -> tuple[int, int, float]:
    """Return the range of pixels of the shrunk picture under a resized pixel, and its centre."""
    if axis.filter == Filter.INTER_NEAREST:
        offset = int(position * (1.0 / (axis.resized / axis.box_size)))  # rounded as in OpenCV
        pixel = axis.box_start + min(offset, axis.box_size - 1)
        return pixel, pixel + 1, pixel + 0.5
    start, step = axis.box_start / axis.shrink, axis.box_size / (axis.resized * axis.shrink)
    centre = start + (position + 0.5) * step
    first = max(int(centre - _support(axis) + 0.5), axis.box_start // axis.shrink)
    end = min(
        int(centre + _support(axis) + 0.5), -(-(axis.box_start + axis.box_size) // axis.shrink)
    )
    return first, end, centre


@helper
def needed_range(axis: Axis) -> tuple[int, int]:
    """Return the start and length of the source pixels that the kept part is made from."""
    if axis.filter > Filter.INTER_NEAREST:
        return axis.box_start, axis.box_size
    if axis.filter == Filter.NONE:
        return axis.first, max(axis.kept, 1)
    start = _reach(axis, axis.first)[0]
    return start, _reach(axis, axis.first + max(axis.kept, 1) - 1)[1] - start


@inlined
def tap_count(axis: Axis) -> int:
    """Return the most source pixels that go into one resized pixel."""
    return 1 if axis.filter == Filter.INTER_NEAREST else int(np.ceil(2 * _support(axis) + 1e-9))


@inlined
def _weight(axis: Axis, distance: float) -> float:
    x = abs(distance)
    if axis.filter != Filter.BICUBIC:
        return max(0.0, 1.0 - x)
    if x < 1.0:  # Keys' cubic with a = -0.5
        return (1.5 * x - 2.5) * x * x + 1.0
    return ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0 if x < 2.0 else 0.0


@helper
def weigh_taps(axis: Axis, spans: Array, weights: Array) -> int:
    """Give each kept pixel a start in `needed_range`, a count, and `tap_count` weights.

    Returns the largest count. Rounding the running total makes each pixel's weights add up to
    exactly `UNIT_WEIGHT`.
    """
    origin, taps, narrowing, most = needed_range(axis)[0], tap_count(axis), 1.0 / _stretch(axis), 0
    for i in range(axis.kept):
        first, end, centre = _reach(axis, axis.first + i)
        spans[2 * i], spans[2 * i + 1], most = first - origin, end - first, max(most, end - first)
        total = running = 0.0
        for pixel in range(first, end):
            total += _weight(axis, (pixel + 0.5 - centre) * narrowing)
        given, unit = 0, UNIT_WEIGHT / total
        for tap in range(taps):
            if first + tap < end:
                running += _weight(axis, (first + tap + 0.5 - centre) * narrowing)
            rounded = int(np.floor(running * unit + 0.5))
            weights[i * taps + tap], given = rounded - given, rounded
    return most


@inlined
def rows_go_first(down: Axis, across: Axis) -> bool:
    """Say whether to resample horizontally before vertically.

    The other order is quicker. But a cubic overshoots and is clipped between the passes, so for it
    the order shows, and we take Pillow's.
    """
    fewer_rows = down.box_size - down.resized
    mostly_vertical = fewer_rows > max(0, 2 * (across.box_size - across.resized))
    return down.filter == Filter.BICUBIC and not mostly_vertical


@inlined
def taps_room(axis: Axis) -> int:
    """Return the bytes that `weigh_taps` fills: two int32s and some int16s for each output."""
    return aligned(axis.kept * (8 + 2 * tap_count(axis)))
