"""Antialiased resizing in fixed point, of only the window that is kept.

As in Pillow, rows are resampled first and rounded to bytes, and columns second. Both passes are
the same weighted sum of 32-byte vectors: the first works on a transposed strip of 32 rows, which
also turns interleaved pixels into planes.
"""

from __future__ import annotations

import numpy as np

from prefetch.images.table import Kind, set_planes
from prefetch.native import simd
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, start_of, view
from prefetch.native.scratch import aligned
from prefetch.transform.filters import Filter, axes_of, needed_range, tap_count, weigh_taps

_STRIP = 32


@inlined
def _whole_strips(size: int) -> int:
    return (size + _STRIP - 1) & -_STRIP


@inlined
def _weighted_sum(lines: Array, at: int, step: int, weights: Array) -> simd.Vector:
    sums = simd.empty_sums()
    for tap in range(len(weights)):
        sums = simd.add_weighted(sums, simd.load(lines, at + tap * step, _STRIP), weights[tap])
    return simd.sums_as_bytes(sums)


@helper
def _gather_strip(
    image: Row, top: int, rows: int, left: int, width: int, strip: Array
) -> tuple[int, int]:
    """Transpose up to 32 rows. Return the steps in `strip` between channels and between pixels."""
    channels, stride, pixel_stride = image.channels, image.row_stride, image.pixel_stride
    address = image.address + top * stride + left * pixel_stride
    interleaved = pixel_stride == channels and image.channel_stride == 1
    planes, length = (1, width * channels) if interleaved else (channels + 0, width)
    if image.channel_stride == 0:
        planes = 1
    for plane in range(planes):
        start, to = address + plane * image.channel_stride, plane * length * _STRIP
        if rows == _STRIP and length >= 16 and stride > 0 and (interleaved or pixel_stride == 1):
            source = view(start, (_STRIP - 1) * stride + length, np.uint8)
            for block in range(0, length, 16):
                x = min(block, length - 16)
                simd.transpose(source, x, stride, strip, to + x * _STRIP, _STRIP, 32)
        else:
            for x in range(length):
                column = start + x * (1 if interleaved else pixel_stride)
                for y in range(rows):
                    strip[to + x * _STRIP + y] = view(column + y * stride, 1, np.uint8)[0]
    if interleaved:
        return _STRIP, channels * _STRIP
    return (width * _STRIP if planes > 1 else 0), _STRIP


@helper
def _resample(image: Row, plan: Row, out: Array, work: Array) -> tuple[int, int]:
    """Resample one image into `out` if both buffers suffice. Return the sizes that they need."""
    down, across = axes_of(plan)
    height, width, channels = down.kept, across.kept, signed(image.channels)
    (first_row, rows), (first_column, columns) = needed_range(down), needed_range(across)
    taps_y, taps_x, stride = tap_count(down), tap_count(across), _whole_strips(width)
    # Taps past the last pixel weigh nothing, but are read.
    plane = (max(rows, _STRIP) + taps_y) * stride
    sizes = (
        aligned(4 * height), aligned(2 * height * taps_y),
        aligned(4 * width), aligned(2 * width * taps_x),
        (columns + taps_x) * channels * _STRIP, stride * _STRIP, channels * plane,
    )  # fmt: skip
    needed = aligned(channels * height * stride), sum(sizes) + 64
    if needed[0] > len(out) or needed[1] > len(work):
        return needed
    at = aligned(start_of(work))
    starts_y, at = view(at, height, np.int32), at + sizes[0]
    weights_y, at = view(at, height * taps_y, np.int16), at + sizes[1]
    starts_x, at = view(at, width, np.int32), at + sizes[2]
    weights_x, at = view(at, width * taps_x, np.int16), at + sizes[3]
    strip, at = view(at, sizes[4], np.uint8), at + sizes[4]
    summed, at = view(at, sizes[5], np.uint8), at + sizes[5]
    narrowed = view(at, sizes[6], np.uint8)
    weigh_taps(down, first_row, starts_y, weights_y)
    weigh_taps(across, first_column, starts_x, weights_x)
    distinct = 1 if image.channel_stride == 0 else channels
    for block in range(0, rows, _STRIP):
        y = max(0, min(block, rows - _STRIP))  # the last strip overlaps the one before
        channel_step, pixel_step = _gather_strip(
            image,
            first_row - image.top + y,
            min(rows, _STRIP),
            first_column - image.left,
            columns,
            strip,
        )
        for channel in range(distinct):
            _narrow(
                strip[channel * channel_step :], pixel_step, starts_x, weights_x, taps_x, summed
            )
            for x in range(0, width, 16):
                to = channel * plane + y * stride + x
                simd.transpose(summed, x * _STRIP, _STRIP, narrowed, to, stride, 16)
    for channel in range(distinct):
        target = out[channel * height * stride :]
        _shorten(narrowed[channel * plane :], stride, starts_y, weights_y, taps_y, target)
    set_planes(image, start_of(out), height, width, stride)
    image.top, image.left = down.first, across.first
    image.channel_stride *= distinct > 1
    return needed


@helper
def _narrow(strip: Array, step: int, starts: Array, weights: Array, taps: int, out: Array) -> None:
    for x in range(len(starts)):
        own = view(start_of(weights) + 2 * x * taps, taps, np.int16)
        simd.store(out, x * _STRIP, _weighted_sum(strip, starts[x] * step, step, own))


@helper
def _shorten(
    plane: Array, stride: int, starts: Array, weights: Array, taps: int, out: Array
) -> None:
    for y in range(len(starts)):
        own, at = view(start_of(weights) + 2 * y * taps, taps, np.int16), starts[y] * stride
        for x in range(0, stride, _STRIP):
            simd.store(out, y * stride + x, _weighted_sum(plane, at + x, stride, own))


@inlined
def is_compiled(image: Row, plan: Row) -> bool:
    """Say whether an image has a resize still to come that `resample_images` does."""
    return bool(image.kind == Kind.BYTES and Filter.NONE < plan.filter <= Filter.INTER_NEAREST)


@kernel
def resample_images(images: Array, plans: Array, arena: Array) -> int:
    """Replace each image of bytes by the kept window of its resized box.

    Returns the size of arena that this takes, and does nothing if it is smaller.
    """
    outputs = work = 0
    for i in range(len(images)):
        if is_compiled(images[i], plans[i]):
            sizes = _resample(images[i], plans[i], arena[:0], arena[:0])
            outputs, work = outputs + sizes[0], max(work, sizes[1])
    if outputs + work + 64 <= len(arena):
        at = aligned(start_of(arena) + work) - start_of(arena)
        for i in range(len(images)):
            if is_compiled(images[i], plans[i]):
                at += _resample(images[i], plans[i], arena[at:], arena[:work])[0]
    return outputs + work + 64
