"""Erasing and mixing a finished blob in place. transform.cu does the same arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from prefetch.native import simd
from prefetch.native.draws import scramble
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, view
from prefetch.transform.cpu.write import Output, itemsize_of

single: Any = np.float32


@inlined
def _get(sample: int, at: int, output: int) -> Any:
    if output == Output.FLOAT32:
        return view(sample + 4 * at, 1, np.float32)[0]
    if output == Output.UINT8:
        return single(view(sample + at, 1, np.uint8)[0])
    bits = view(sample + 2 * at, 1, np.uint16)[0]
    return simd.from_half(bits, output == Output.BFLOAT16)


@inlined
def _put(sample: int, at: int, value: Any, output: int) -> None:
    if output == Output.FLOAT32:
        view(sample + 4 * at, 1, np.float32)[0] = value
    elif output == Output.UINT8:
        view(sample + at, 1, np.uint8)[0] = np.int32(
            min(max(value, single(0)), single(255)) + single(0.5)
        )
    else:
        view(sample + 2 * at, 1, np.uint16)[0] = simd.to_half(value, output == Output.BFLOAT16)


@inlined
def _noise(key: int, number: int) -> Any:
    """Sum four uniform draws, which is close to normal and needs no library's logarithm."""
    bits = signed(scramble(np.uint64(key), number))
    total = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
    return single(np.int32(total - 131070)) * single(2.6429e-5)


@inlined
def _finish_as(
    rows: Array, blob: int, shape: tuple[int, int, int], last: bool, output: int
) -> None:
    channels, height, width = shape
    size = channels * height * width
    itemsize = itemsize_of(output)
    for i in range(len(rows)):
        _erase(rows[i], blob + i * size * itemsize, shape, last, output)
    for i in range(len(rows) // 2):
        first, second = blob + i * size * itemsize, blob + (len(rows) - 1 - i) * size * itemsize
        own, box = rows[i].weight, rows[i].swapped
        if own != 1:
            _blend(first, second, size, own, output)
        planes, samples = (1, channels) if last else (channels, 1)
        for plane in range(planes):
            for y in range(box[0], box[2]):
                start = ((plane * height + y) * width + box[1]) * samples
                _swap(
                    first + start * itemsize,
                    second + start * itemsize,
                    (box[3] - box[1]) * samples * itemsize,
                )


@inlined
def _blend(first: int, second: int, size: int, own: Any, output: int) -> None:
    other = single(1) - own
    for at in range(size):
        a, b = _get(first, at, output), _get(second, at, output)
        _put(first, at, a * own + b * other, output)
        _put(second, at, b * own + a * other, output)


@helper
def _swap(first: int, second: int, size: int) -> None:
    a, b = view(first, size, np.uint8), view(second, size, np.uint8)
    for i in range(len(a)):
        a[i], b[i] = b[i], a[i]


@inlined
def _erase(row: Row, sample: int, shape: tuple[int, int, int], last: bool, output: int) -> None:
    (channels, height, width), box, key = shape, row.erased, row.noise
    for channel in range(channels):
        value = row.values[min(channel, 3)]
        for y in range(box[0], box[2]):
            for x in range(signed(box[1]), signed(box[3])):
                number = (channel * height + y) * width + x
                at = (y * width + x) * channels + channel if last else number
                _put(sample, at, _noise(key, number) if key else value, output)


@kernel
def finish_blob(
    rows: Array, blob: int, shape: tuple[int, int, int], channels_last: bool, output: int
) -> None:
    """Carry out a `FINISH` for each of the first samples at an address."""
    if output == Output.FLOAT32:  # a constant in each branch lets the loops be vectorised
        _finish_as(rows, blob, shape, channels_last, Output.FLOAT32.value)
    elif output == Output.FLOAT16:
        _finish_as(rows, blob, shape, channels_last, Output.FLOAT16.value)
    elif output == Output.BFLOAT16:
        _finish_as(rows, blob, shape, channels_last, Output.BFLOAT16.value)
    else:
        _finish_as(rows, blob, shape, channels_last, Output.UINT8.value)
