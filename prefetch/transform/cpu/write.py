"""The fused pass from pixels to blob: pad, crop, mirror, reorder, normalise and convert.

A band of rows is first arranged, still as bytes, in a tile that stays in the cache. The tile is
then normalised in one flat loop, so the output is written once and in whole cache lines.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from prefetch.images.table import Kind
from prefetch.native import simd
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, start_of, view
from prefetch.native.scratch import aligned
from prefetch.transform.plan import LEFT_RIGHT, UPSIDE_DOWN

LANES = 16
_TILE_PIXELS = 16384
_ENDLESS = 1 << 62


class Output(IntEnum):
    """The element type of a blob."""

    UINT8 = 0
    FLOAT32 = 1
    FLOAT16 = 2
    BFLOAT16 = 3


@inlined
def itemsize_of(output: int) -> int:
    """Return the bytes in an element of a blob."""
    return 1 if output == Output.UINT8 else 4 if output == Output.FLOAT32 else 2


class Constants(NamedTuple):
    """What all samples of a layer share."""

    means: Array  # one, or one for each channel of the output
    factors: Array
    mean_image: Array  # an `IMAGE` table of one row, or none
    mean_fill: Array  # the mean of padding, for each channel of that image
    output: int
    channels_last: bool


@inlined
def _copy_row(source: Array, step: int, count: int, flip: bool, tile: Array, at: int) -> None:
    """Copy `count` elements from every `step`th element of `source`, a vector at a time."""
    x = 0
    while True:
        run = simd.load(source, x, LANES) if step == 1 else simd.load_every_third(source, 3 * x)
        if flip:
            simd.store(tile, at + count - LANES - x, simd.reverse(run))
        else:
            simd.store(tile, at + x, run)
        if x == count - LANES:
            break
        x = min(x + LANES, count - LANES)  # the last vector overlaps the one before


@helper
def _arrange(
    image: Row, channel: int, top: int, left: int, rows: int, plan: Row, fill: Any, tile: Array
) -> None:
    """Copy a window of one channel into `tile`, with `fill` wherever it overhangs the image."""
    width, flip = signed(plan.width), plan.flip & LEFT_RIGHT != 0
    first_x, first_y = max(0, -left), max(0, -top)
    count = min(width, image.width - left) - first_x
    last_y = min(rows, image.height - top)
    if count < width or last_y - first_y < rows:
        for i in range(rows * width):
            tile[i] = fill
    stride, row_stride = image.pixel_stride, image.row_stride
    address = image.address + channel * image.channel_stride
    address += (top + first_y) * row_stride + (left + first_x) * stride
    at, step = first_y * width, width
    if plan.flip & UPSIDE_DOWN:
        at, step = (rows - 1 - first_y) * width, -width
    at += width - first_x - count if flip else first_x
    if count >= LANES and stride == tile.itemsize:
        for y in range(last_y - first_y):
            row = view(address + y * row_stride, count, tile.dtype)
            _copy_row(row, 1, count, flip, tile, at + y * step)
    elif count >= LANES and stride == 3 * tile.itemsize:
        for y in range(last_y - first_y):
            row = view(address + y * row_stride, 3 * count - 2, tile.dtype)
            _copy_row(row, 3, count, flip, tile, at + y * step)
    else:
        for y in range(last_y - first_y):
            for x in range(count):
                pixel = view(address + y * row_stride + x * stride, 1, tile.dtype)
                to = at + y * step + (count - 1 - x if flip else x)
                simd.store(tile, to, simd.read(pixel, 0, tile.dtype))


@helper
def _weave(planes: Array, channels: int, count: int, woven: Array) -> None:
    """Interleave planes of `count` pixels each."""
    if channels == 3:
        first, second, third = planes[:count], planes[count : 2 * count], planes[2 * count :]
        for i in range(count):
            woven[3 * i], woven[3 * i + 1], woven[3 * i + 2] = first[i], second[i], third[i]
    else:
        for channel in range(channels):
            for i in range(count):
                woven[i * channels + channel] = planes[channel * count + i]


@inlined
def _band(
    image: Row, top: int, left: int, rows: int, plan: Row, fills: Array, weave: bool, tiles: Array
) -> int:
    """Arrange some rows of every channel in the order of the blob. Return where in `tiles`."""
    channels, count = signed(plan.channels), rows * plan.width
    for channel in range(channels):
        stored = channels - 1 - channel if plan.reverse else channel
        fill = fills[min(stored, len(fills) - 1)]
        _arrange(image, stored, top, left, rows, plan, fill, tiles[channel * count :])
    if not weave or channels == 1:
        return 0
    _weave(tiles, channels, count, tiles[len(tiles) // 2 :])
    return len(tiles) // 2


@inlined
def _emit(values: simd.Vector, lanes: int, output: int, target: int) -> None:
    if output == Output.FLOAT32:
        floats = view(target, lanes, np.float32)
        if lanes == LANES:
            simd.stream(floats, 0, values)
        else:
            simd.store_first(floats, 0, values, lanes)
        return
    halves = view(target, lanes, np.uint16)
    bits = simd.float16_bits(values) if output == Output.FLOAT16 else simd.bfloat16_bits(values)
    if lanes == LANES:
        simd.stream(halves, 0, bits)
    else:
        simd.store_first(halves, 0, bits, lanes)


@inlined
def _normalised(tile: Array, i: int, means: Array, m: int, factors: Array, f: int) -> simd.Vector:
    pixels = simd.to_float32(simd.load(tile, i, LANES))
    return (pixels - simd.load(means, m, LANES)) * simd.load(factors, f, LANES)


@helper
def _normalise(
    tile: Array, count: int, means: Array, mean_period: int, factors: Array, output: int,
    target: int, ahead: int,
) -> None:  # fmt: skip
    """Write `(tile - means) * factors` to an address. The means and factors repeat."""
    if output == Output.UINT8:
        simd.copy_bytes(target, start_of(tile), count)
        return
    itemsize = itemsize_of(output)
    period = len(factors) - LANES
    i = min(count, -(target // itemsize) % LANES)  # streamed stores must be aligned
    if i:
        _emit(_normalised(tile, 0, means, 0, factors, 0), i, output, target)
    m = f = i
    while i + LANES <= count:
        simd.hint_read(ahead + i + (i >> 2))
        _emit(_normalised(tile, i, means, m, factors, f), LANES, output, target + i * itemsize)
        i, m, f = i + LANES, m + LANES, f + LANES
        m -= mean_period if m >= mean_period else 0
        f -= period if f >= period else 0
    if i < count:
        _emit(_normalised(tile, i, means, m, factors, f), count - i, output, target + i * itemsize)


@inlined
def _window_start(image: Row, plan: Row, channel: int, y: int) -> int:
    stored = plan.channels - 1 - channel if plan.reverse else channel
    row = max(0, plan.top - image.top + y)
    return int(image.address + stored * image.channel_stride + row * image.row_stride)


@helper
def _repeat(values: Array, channels: int, channels_last: bool, out: Array) -> int:
    """Lay out one period, and `LANES` more, of each run's constants. Return a run's length."""
    length = LANES * (channels if channels_last else 1) + LANES
    for i in range(length if channels_last else length * channels):
        out[i] = values[(i % channels if channels_last else i // length) % len(values)]
    return length


@kernel
def write_samples(
    images: Array, plans: Array, constants: Constants, like: Array, arena: Array
) -> int:
    """Write each image whose element type is that of `like`, a lone zero, to its plan's target.

    Returns the size of arena that this takes, and does nothing if it is smaller.
    """
    kind = Kind.BYTES if like.itemsize == 1 else Kind.FLOATS
    size = 0  # elements in each of six buffers
    for plan in plans:
        band = min(signed(plan.height) * plan.width, max(_TILE_PIXELS, plan.width))
        size = max(size, aligned(plan.channels * max(band, 2 * LANES) + LANES))
    if 24 * size + 64 > len(arena):
        return 24 * size + 64
    at = aligned(start_of(arena))
    tiles, mean_tiles = view(at, 2 * size, like.dtype), view(at + 8 * size, 2 * size, np.float32)
    means, factors = view(at + 16 * size, size, np.float32), view(at + 20 * size, size, np.float32)
    output, channels_last = constants.output, constants.channels_last
    mean_image = constants.mean_image
    itemsize = itemsize_of(output)
    channels = pattern = 0
    for i in range(len(images)):
        image, plan = images[i], plans[i]
        if image.kind != kind:
            continue
        if plan.channels != channels:
            channels = plan.channels
            pattern = _repeat(constants.means, channels, channels_last, means)
            _repeat(constants.factors, channels, channels_last, factors)
        height, band = plan.height, max(1, _TILE_PIXELS // plan.width)
        runs = 1 if channels_last else channels  # stretches of the blob that a band fills
        for y in range(0, height, band):
            rows = min(band, height - y)
            length = rows * plan.width * channels // runs
            from_y = height - y - rows if plan.flip & UPSIDE_DOWN else y
            top, left = plan.top - image.top + from_y, plan.left - image.left
            first = _band(image, top, left, rows, plan, like, channels_last, tiles)
            if len(mean_image):
                top, left = plan.mean_top + from_y, signed(plan.mean_left)
                fill = constants.mean_fill
                _band(mean_image[0], top, left, rows, plan, fill, channels_last, mean_tiles)
            after, next_y = (i, y + rows) if y + rows < height else (min(i + 1, len(images) - 1), 0)
            for run in range(runs):
                subtract, period = means[run * pattern :], pattern - LANES
                if len(mean_image):
                    subtract, period = mean_tiles[first + run * length :], _ENDLESS
                _normalise(
                    tiles[first + run * length :], length, subtract, period,
                    factors[run * pattern : (run + 1) * pattern], output,
                    plan.target + (run * height + y) * (length // rows) * itemsize,
                    _window_start(images[after], plans[after], run, next_y),
                )  # fmt: skip
    simd.fence()
    return 0
