"""Carrying out steps in place on planes of bytes, with Pillow's arithmetic where it has one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from prefetch.images.table import Kind, Order
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, start_of, view
from prefetch.native.scratch import aligned
from prefetch.native.simd import copy_bytes
from prefetch.transform.augment.steps import StepKind
from prefetch.transform.augment.warp import warp

single: Any = np.float32
_TABLES = 8192  # bytes, for histograms or a blur's weights
_WIDEST_RADIUS = 150


@kernel
def run_steps(images: Array, all_steps: Array, bilinear: bool, fill: int, arena: Array) -> int:
    """Change each image, whose planes are contiguous.

    Returns the size of arena that this takes, and does nothing if it is smaller.
    """
    size = 0
    for image in images:
        padded = signed(image.height + 2) * (image.width + 2)
        size = max(size, max(4, image.channels) * padded + 16 * (image.width + 2 * _WIDEST_RADIUS))
    if _TABLES + size + 256 > len(arena):
        return _TABLES + size + 256
    tables = aligned(start_of(arena))
    for i in range(len(images)):
        for step in all_steps[i]:
            if images[i].kind == Kind.BYTES and step.kind != StepKind.NONE:
                _run_step(images[i], step, bilinear, fill, tables, tables + _TABLES)
    return 0


@helper
def _run_step(image: Row, step: Row, bilinear: bool, fill: int, tables: int, spare: int) -> None:
    height, width, amount = signed(image.height), signed(image.width), single(step.amount)
    area = height * width
    everything = view(image.address, image.channels * area, np.uint8)
    outer = (everything[:area], everything[len(everything) - area :])
    red, blue = outer if image.order == Order.RGB else (outer[1], outer[0])
    green, grey = everything[area : 2 * area], view(spare, area, np.uint8)
    if step.kind == StepKind.WARP:
        warp(everything, height, width, step.matrix, bilinear, fill, spare)
    elif step.kind == StepKind.BRIGHTNESS:
        _blend_with_level(everything, single(0), amount)
    elif step.kind == StepKind.CONTRAST:
        if image.channels == 3:
            _to_grey(red, green, blue, grey)
        mean = _sum(grey if image.channels == 3 else everything) / area
        _blend_with_level(everything, single(int(mean + 0.5)), amount)
    elif step.kind == StepKind.SATURATION and image.channels == 3:
        _to_grey(red, green, blue, grey)
        for plane in (red, green, blue):
            _blend(plane, grey, amount)
    elif step.kind == StepKind.HUE and image.channels == 3:
        _turn_hue(red, green, blue, amount)
    elif step.kind == StepKind.POSTERIZE:
        mask = np.uint8(0xFF00 >> int(step.amount) & 0xFF)
        for i in range(len(everything)):
            everything[i] &= mask
    elif step.kind == StepKind.SOLARIZE:
        _solarize(everything, np.int32(math.ceil(step.amount)))
    for channel in range(image.channels):
        plane = everything[channel * area : (channel + 1) * area]
        if step.kind == StepKind.SHARPNESS:
            _smooth(plane, height, width, grey)
            _blend(plane, grey, amount)
        elif step.kind == StepKind.AUTOCONTRAST:
            _stretch_levels(plane, view(tables, 256, np.uint8))
        elif step.kind == StepKind.EQUALIZE:
            _equalize(plane, view(tables + 256, 1024, np.int32), view(tables, 256, np.uint8))
        elif step.kind == StepKind.BLUR:
            _blur(plane, height, width, step.amount, tables, spare)


@inlined
def _byte(value: float) -> Any:
    return np.uint8(np.int32(min(max(value, single(0)), single(255)) + single(0.5)))


@helper
def _blend_with_level(pixels: Array, level: float, factor: float) -> None:
    for i in range(len(pixels)):
        pixels[i] = _byte(level + factor * (single(pixels[i]) - level))


@helper
def _blend(pixels: Array, other: Array, factor: float) -> None:
    for i in range(len(pixels)):
        level = single(other[i])
        pixels[i] = _byte(level + factor * (single(pixels[i]) - level))


@helper
def _to_grey(red: Array, green: Array, blue: Array, grey: Array) -> None:
    for i in range(len(grey)):
        weighed = signed(red[i]) * 19595 + signed(green[i]) * 38470 + signed(blue[i]) * 7471
        grey[i] = np.uint32(weighed + 0x8000) >> np.uint32(16)


@helper
def _sum(pixels: Array) -> int:
    total = 0
    for i in range(len(pixels)):
        total += signed(pixels[i])
    return total


@helper
def _solarize(pixels: Array, threshold: Any) -> None:
    for i in range(len(pixels)):
        pixels[i] ^= np.uint8(255 if np.int32(pixels[i]) >= threshold else 0)


@helper
def _look_up(pixels: Array, table: Array) -> None:
    for i in range(len(pixels)):
        pixels[i] = table[pixels[i]]


@helper
def _stretch_levels(plane: Array, table: Array) -> None:
    darkest, lightest = np.uint8(255), np.uint8(0)
    for i in range(len(plane)):
        darkest, lightest = min(darkest, plane[i]), max(lightest, plane[i])
    if darkest < lightest:
        scale = 255 / (signed(lightest) - signed(darkest))
        for level in range(256):
            table[level] = min(255, max(0, int(level * scale - signed(darkest) * scale)))
        _look_up(plane, table)


@helper
def _equalize(plane: Array, counts: Array, table: Array) -> None:
    for i in range(len(counts)):
        counts[i] = 0
    for i in range(len(plane)):  # four histograms, as neighbours tend to be equal
        counts[np.uint64((i & 3) << 8) + np.uint64(plane[i])] += 1
    last = 0
    for level in range(256):
        counts[level] += counts[256 + level] + counts[512 + level] + counts[768 + level]
        last = signed(counts[level]) if counts[level] else last
    step = (len(plane) - last) // 255
    if step:
        below = step // 2
        for level in range(256):
            table[level], below = min(255, below // step), below + counts[level]
        _look_up(plane, table)


@helper
def _smooth(plane: Array, height: int, width: int, out: Array) -> None:
    """Apply Pillow's SMOOTH filter, which leaves the border as it is."""
    copy_bytes(start_of(out), start_of(plane), len(plane))
    for y in range(1, height - 1):
        above, here, below = plane[(y - 1) * width :], plane[y * width :], plane[(y + 1) * width :]
        row = out[y * width + 1 :]
        for x in range(width - 2):
            total = 4 * signed(here[x + 1])
            for line in (above, here, below):
                total += signed(line[x]) + signed(line[x + 1]) + signed(line[x + 2])
            row[x] = _byte(single(np.int32(total)) * single(1 / 13))


@helper
def _turn_hue(red: Array, green: Array, blue: Array, turns: float) -> None:
    """Work in floats, as torchvision does for tensors. Pillow's HSV has only 256 hues."""
    shift = single(6) * turns + single(6)
    for i in range(len(red)):
        r, g, b = single(red[i]), single(green[i]), single(blue[i])
        high = max(r, g, b)
        span = high - min(r, g, b)
        sixths = (
            g - b
            if high == r
            else (b - r + single(2) * span if high == g else r - g + single(4) * span)
        )
        hue = sixths / max(span, single(1)) + shift
        red[i] = _of_hue(hue + single(5), high, span)
        green[i] = _of_hue(hue + single(3), high, span)
        blue[i] = _of_hue(hue + single(1), high, span)


@inlined
def _of_hue(sixths: float, high: float, span: float) -> Any:
    k = sixths - single(6) * single(np.int32(sixths * single(1 / 6)))
    return _byte(high - span * max(single(0), min(k, single(4) - k, single(1))))


@inlined
def _reflected(at: int, size: int) -> int:
    at = abs(at) % max(1, 2 * size - 2)
    return min(at, max(0, 2 * size - 2 - at))


@helper
def _blur(plane: Array, height: int, width: int, sigma: float, tables: int, spare: int) -> None:
    """Convolve with a Gaussian that is cut off at three sigma, mirroring at the edges."""
    radius, total = math.ceil(3 * sigma), 0.0
    weights = view(tables, radius + 1, np.float32)
    for offset in range(-radius, radius + 1):
        total += math.exp(-0.5 * (offset / sigma) ** 2)
    for offset in range(radius + 1):
        weights[offset] = math.exp(-0.5 * (offset / sigma) ** 2) / total
    source = view(spare, len(plane), np.uint8)
    copy_bytes(spare, start_of(plane), len(plane))
    padded = view(aligned(spare + len(plane)), width + 2 * radius, np.float32)
    line, sums = (
        padded[radius : radius + width],
        view(start_of(padded) + 4 * len(padded), width, np.float32),
    )
    for y in range(height):
        _start_sums(line, source[y * width :], weights[0])
        for offset in range(1, radius + 1):
            above, below = _reflected(y - offset, height), _reflected(y + offset, height)
            _add_pair(line, source[above * width :], source[below * width :], weights[offset])
        for offset in range(1, radius + 1):
            padded[radius - offset] = line[_reflected(offset, width)]
            padded[radius + width - 1 + offset] = line[_reflected(width - 1 + offset, width)]
        _start_sums(sums, line, weights[0])
        for offset in range(1, radius + 1):
            _add_pair(sums, padded[radius - offset :], padded[radius + offset :], weights[offset])
        row = plane[y * width :]
        for x in range(width):
            row[x] = _byte(sums[x])


@inlined
def _start_sums(sums: Array, values: Array, weight: float) -> None:
    for x in range(len(sums)):
        sums[x] = weight * single(values[x])


@inlined
def _add_pair(sums: Array, first: Array, second: Array, weight: float) -> None:
    for x in range(len(sums)):
        sums[x] += weight * (single(first[x]) + single(second[x]))
