"""Antialiased resizing in fixed point, of only the window that is kept.

As in Pillow there is a pass for each axis, with rounding to bytes between them. Both are the same
weighted sum of 32-byte vectors: the horizontal one works on a transposed strip of 32 rows, which
also turns interleaved pixels into planes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from prefetch.images.table import Kind, set_planes
from prefetch.native import simd
from prefetch.native.jit import Array, Row, helper, inlined, signed, start_of, view
from prefetch.native.scratch import aligned
from prefetch.transform.filters import (
    Axis,
    Filter,
    axes_of,
    needed_range,
    rows_go_first,
    tap_count,
    taps_room,
    weigh_taps,
)

_STRIP = 32
_ROWS_AHEAD = 8  # a slice's decoded pixels have left the cache by the time they are resized


class _Pixels(NamedTuple):
    """Planes of rows. At least 32 rows of 32 bytes of each can be read, whatever its size."""

    address: int
    planes: int
    rows: int
    width: int
    samples: int  # in each pixel of a plane: 1, or all channels if they are interleaved
    plane_stride: int
    row_stride: int


@inlined
def _laid_out(address: int, planes: int, rows: int, width: int, samples: int) -> _Pixels:
    stride = -(-width * samples // _STRIP) * _STRIP
    return _Pixels(address, planes, rows, width, samples, max(rows, _STRIP) * stride, stride)


@inlined
def _plane(pixels: _Pixels, plane: int) -> int:
    return pixels.address + plane * pixels.plane_stride


@inlined
def _room(channels: int, rows: int, width: int) -> int:
    return aligned(channels * max(rows, _STRIP) * (width + _STRIP))


@inlined
def _three_sums(
    source: int, step: int, gap: int, weights: Array, at: int, taps: int, target: int, out_gap: int
) -> None:
    """Weigh lines that are `step` apart, at three places that are `gap` apart."""
    first = second = third = simd.empty_sums()
    for tap in range(taps):
        line = view(source + tap * step, 2 * gap + _STRIP, np.uint8)
        weight = simd.read(weights, at + tap, np.int16)
        first = simd.add_weighted(first, simd.load(line, 0, _STRIP), weight)
        second = simd.add_weighted(second, simd.load(line, gap, _STRIP), weight)
        third = simd.add_weighted(third, simd.load(line, 2 * gap, _STRIP), weight)
    out = view(target, 2 * out_gap + _STRIP, np.uint8)
    simd.store(out, 0, simd.sums_as_bytes(first))
    simd.store(out, out_gap, simd.sums_as_bytes(second))
    simd.store(out, 2 * out_gap, simd.sums_as_bytes(third))


@helper
def _vertical(source: _Pixels, axis: Axis, target: int, work: int) -> _Pixels:
    taps = tap_count(axis)
    spans = view(work, 2 * axis.kept, np.int32)
    weights = view(work + 8 * axis.kept, axis.kept * taps, np.int16)
    weigh_taps(axis, spans, weights)
    out = _laid_out(target, source.planes, axis.kept, source.width, source.samples)
    length = max(source.width * source.samples, _STRIP)
    gap = min(_STRIP, (length - _STRIP) // 2)
    reach = _STRIP + 2 * gap
    for plane in range(source.planes):
        fetched = 0
        for y in range(axis.kept):
            while fetched < min(spans[2 * y] + taps + _ROWS_AHEAD, source.rows):
                for x in range(0, length + 63, 64):
                    simd.hint_read(_plane(source, plane) + fetched * source.row_stride + x)
                fetched += 1
            start = _plane(source, plane) + spans[2 * y] * source.row_stride
            to, count = _plane(out, plane) + y * out.row_stride, signed(spans[2 * y + 1])
            for block in range(-(-length // reach)):
                x = min(block * reach, length - reach)  # the last overlaps the one before
                _three_sums(
                    start + x, source.row_stride, gap, weights, y * taps, count, to + x, gap
                )
    return out


@helper
def _horizontal(source: _Pixels, axis: Axis, target: int, work: int) -> _Pixels:
    taps, channels = tap_count(axis), source.planes * source.samples
    spans = view(work, 2 * axis.kept, np.int32)
    weights = view(work + 8 * axis.kept, axis.kept * taps, np.int16)
    count = weigh_taps(axis, spans, weights)  # one count for all keeps the loop predictable
    out = _laid_out(target, channels, source.rows, axis.kept, 1)
    length, rows = max(source.width * source.samples, _STRIP), max(source.rows, _STRIP)
    summed = view(work + taps_room(axis), 3 * out.row_stride * _STRIP, np.uint8)
    strip = view(start_of(summed) + len(summed), source.planes * length * _STRIP, np.uint8)
    channel_step = _STRIP if source.samples > 1 else length * _STRIP
    pixel_step, together = source.samples * _STRIP, 3 if channels == 3 else 1
    gap, out_gap = (channel_step, len(summed) // 3) if together == 3 else (0, 0)
    for block in range(0, rows, _STRIP):
        y = min(block, rows - _STRIP)
        for plane in range(source.planes):
            start = _plane(source, plane) + y * source.row_stride
            lines = view(start, (_STRIP - 1) * source.row_stride + length, np.uint8)
            for column in range(0, length, 16):
                x = min(column, length - 16)
                simd.transpose(
                    lines, x, source.row_stride, strip, (plane * length + x) * _STRIP, _STRIP, 32
                )
        for channel in range(0, channels, together):
            for x in range(axis.kept):
                start = start_of(strip) + channel * channel_step + spans[2 * x] * pixel_step
                to = start_of(summed) + x * _STRIP
                _three_sums(start, pixel_step, gap, weights, x * taps, count, to, out_gap)
            for part in range(together):
                lines = view(
                    _plane(out, channel + part) + y * out.row_stride,
                    _STRIP * out.row_stride,
                    np.uint8,
                )
                for x in range(0, axis.kept, 16):
                    simd.transpose(
                        summed, part * out_gap + x * _STRIP, _STRIP, lines, x, out.row_stride, 16
                    )
    return out


@helper
def _readable(image: Row, down: Axis, across: Axis, spare: int) -> _Pixels:
    """Return the pixels that a plan needs: in place if vectors can read them, or else a copy."""
    (top, rows), (left, width) = needed_range(down), needed_range(across)
    row_stride, pixel_stride = image.row_stride, image.pixel_stride
    address = image.address + (top - image.top) * row_stride + (left - image.left) * pixel_stride
    channels = signed(image.channels) if image.channel_stride else 1
    if row_stride > 0 and min(rows, width) >= _STRIP:
        if pixel_stride == 1 and image.channel_stride >= 0:
            return _Pixels(address, channels, rows, width, 1, image.channel_stride, row_stride)
        if pixel_stride == channels and image.channel_stride == 1:
            return _Pixels(address, 1, rows, width, channels, 0, row_stride)
    copy = _laid_out(spare, channels, rows, width, 1)
    for channel in range(channels):
        for y in range(rows):
            line = view(_plane(copy, channel) + y * copy.row_stride, width, np.uint8)
            start = address + channel * image.channel_stride + y * row_stride
            for x in range(width):
                line[x] = view(start + x * pixel_stride, 1, np.uint8)[0]
    return copy


@inlined
def _sizes(image: Row, down: Axis, across: Axis) -> tuple[int, int, int, int]:
    """Return the bytes of the result, of a copy, of the first pass, and of a pass's own tables."""
    channels, rows, width = signed(image.channels), needed_range(down)[1], needed_range(across)[1]
    strips = (3 * (across.kept + _STRIP) + channels * (width + _STRIP + tap_count(across))) * _STRIP
    return (
        _room(channels, down.kept, across.kept),
        _room(channels, rows, width),
        max(_room(channels, down.kept, width), _room(channels, rows, across.kept)),
        max(taps_room(down), taps_room(across) + strips),
    )


@inlined
def is_compiled(image: Row, plan: Row) -> bool:
    """Say whether an image has a resize still to come that `resample` does."""
    return bool(image.kind == Kind.BYTES and Filter.NONE < plan.filter <= Filter.INTER_NEAREST)


@helper
def resample(image: Row, plan: Row, arena: Array) -> int:
    """Replace an image of bytes by the kept window of its resized box.

    Returns the size of arena that this takes, and does nothing if it is smaller.
    """
    down, across = axes_of(plan)
    result, copy, between, tables = _sizes(image, down, across)
    needed = result + copy + between + tables + 64
    if needed > len(arena):
        return needed
    target = aligned(start_of(arena))
    halfway, work = target + result + copy, target + result + copy + between
    pixels = _readable(image, down, across, target + result)
    if down.kept and across.kept:  # else the crop fell wholly in the padding
        if rows_go_first(down, across):
            pixels = _vertical(_horizontal(pixels, across, halfway, work), down, target, work)
        else:
            pixels = _horizontal(_vertical(pixels, down, halfway, work), across, target, work)
    set_planes(image, target, down.kept, across.kept, pixels.row_stride)
    image.channel_stride = pixels.plane_stride if pixels.planes > 1 else 0
    image.top, image.left = down.first, across.first
    return needed
