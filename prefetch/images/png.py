"""The usual PNGs, of 8 bits and not interlaced: libdeflate inflates, and a kernel unfilters.

That is over twice as fast as libpng with zlib. It also spares the rows below a window, and the
columns to its right. Whatever is unusual or damaged is left as it is, for the general decoder.
"""

from __future__ import annotations

from functools import partial

import deflate
import numpy as np

from prefetch.images.table import Images, Kind, Order
from prefetch.native import simd
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, start_of, view
from prefetch.native.scratch import Scratch, aligned

SIGNATURE, HEADER, PIXELS = 0x89504E47, 0x49484452, 0x49444154
_END, _PALETTE, _ANIMATION = 0x49454E44, 0x504C5445, 0x6163544C
_ANCILLARY = 0x20000000
_SAMPLES = (1, 0, 3, 0, 0, 0, 4, 0)  # by colour type: grey, colour, and colour with alpha
_SUB, _UP, _AVERAGE, _PAETH = range(1, 5)
_MOST_EXPANSION = 1032  # of any deflate stream
_INFLATED_AT_ONCE = 1 << 19  # bytes, which then are still in the cache

_JOB = np.dtype(
    [
        *((name, "i8") for name in ("row", "start", "end", "size")),  # of the stream, and inflated
        *((name, "i8") for name in ("samples", "stored_width", "height", "width", "target")),
    ]
)


class PngDecoder:
    """One thread's decoder. The pixels of one call last until the next."""

    def __init__(self) -> None:
        self._memory = Scratch()

    def decode(self, images: Images, windows: Array) -> None:
        """Replace the rows that it can by pixels that cover their window, in BGR or grey."""
        jobs = np.zeros(len(windows), _JOB)
        arena = self._memory.run(partial(_gather, images.rows, windows, jobs))
        images.owners.append(arena)
        jobs, streams = jobs[jobs["size"] > 0], arena.data
        parts, first, waiting = [], 0, 0
        for number, (start, end, size) in enumerate(jobs[["start", "end", "size"]].tolist()):
            try:
                part = deflate.zlib_decompress(streams[start:end], size)
            except deflate.DeflateError:
                part = b""
            if len(part) == size:
                parts.append(part)
            else:
                jobs["size"][number] = 0
            waiting += size
            if waiting >= _INFLATED_AT_ONCE or number == len(jobs) - 1:
                joined = parts[0] if len(parts) == 1 else bytearray().join(parts)
                _unfilter_all(
                    np.frombuffer(joined, np.uint8), jobs[first : number + 1], windows, images.rows
                )
                parts, first, waiting = [], number + 1, 0


@inlined
def big_endian32(data: Array, at: int) -> int:
    """Return a number as PNG stores it."""
    return int(signed(simd.swap_bytes(np.uint64(simd.read(data, at, np.uint32))) >> np.uint64(32)))


@inlined
def is_png(data: Array) -> bool:
    """Say whether some bytes start with a PNG's signature and header."""
    return (
        len(data) >= 33 and big_endian32(data, 0) == SIGNATURE and big_endian32(data, 12) == HEADER
    )


@helper
def _join_stream(data: Array, target: int) -> int:
    """Copy the chunks of pixels end to end, and return their size; 0 if anything is amiss."""
    at, size = 33, 0
    while at + 12 <= len(data):
        length, chunk = big_endian32(data, at), big_endian32(data, at + 4)
        if chunk == _END:
            return size
        is_known = chunk in (PIXELS, _PALETTE) or (chunk & _ANCILLARY and chunk != _ANIMATION)
        if not is_known or at + 12 + length > len(data):
            break
        if chunk == PIXELS:
            simd.copy_bytes(target + size, start_of(data) + at + 8, length)
            size += length
        at += 12 + length
    return 0


@inlined
def _describe(data: Array, image: Row, window: Row, job: Row) -> bool:
    if not is_png(data) or big_endian32(data, 8) != 13 or data[24] != 8:
        return False
    colours, height = data[25], big_endian32(data, 20)
    job.samples = _SAMPLES[min(colours, 7)]
    job.stored_width = job.width = big_endian32(data, 16)
    job.height = height
    if image.orientation <= 1:
        job.height = min(height, window.top + window.height)
        job.width = min(job.stored_width, window.left + window.width)
    job.size = height * (1 + job.stored_width * job.samples)
    suits = window.channels == 3 or (window.channels == 1 and job.samples == 1)
    is_plain = job.samples > 0 and data[26] | data[27] | data[28] == 0
    return bool(suits and is_plain and job.size <= min(_MOST_EXPANSION * len(data), 1 << 31))


@kernel
def _gather(images: Array, windows: Array, jobs: Array, arena: Array) -> int:
    """Fill in a job for each row that suits. Returns the size of arena that this takes."""
    at = 0
    for i in range(len(images)):
        image, job = images[i], jobs[i]
        data = view(image.address, image.size if image.kind == Kind.ENCODED else 0, np.uint8)
        if not _describe(data, image, windows[i], job):
            job.size = 0
            continue
        # A row of zeros stands above the first.
        job.row, job.start, job.target = i, at, start_of(arena) + at + aligned(len(data))
        at += aligned(len(data)) + aligned((job.height + 1) * job.width * min(3, job.samples))
        if at <= len(arena):
            job.end = job.start + _join_stream(data, start_of(arena) + job.start)
            job.size *= job.end > job.start
    return at


@kernel
def _unfilter_all(filtered: Array, jobs: Array, windows: Array, images: Array) -> None:
    at = 0
    for job in jobs:
        rows, at = filtered[at : at + job.size], at + job.size
        stride, channels = 1 + job.stored_width * job.samples, min(3, job.samples)
        is_sound = job.size > 0
        for start in range(0, len(rows), stride):  # all of them, whatever the window
            is_sound &= rows[start] <= _PAETH
        if not is_sound:
            continue
        length = job.width * channels
        out = view(job.target, (job.height + 1) * length, np.uint8)
        for i in range(length):
            out[i] = 0
        for y in range(job.height):
            line, above, here = (
                rows[y * stride + 1 :],
                out[y * length :],
                out[(y + 1) * length :][:length],
            )
            if job.samples == 1:
                simd.copy_bytes(start_of(here), start_of(line), length)
                _unfilter(rows[y * stride], above, here, 1)
            else:
                _as_bgr(line, here, 3) if job.samples == 3 else _as_bgr(line, here, 4)
                _unfilter(rows[y * stride], above, here, 3)
        image = images[job.row]
        image.kind, image.order, image.address = (
            Kind.BYTES.value,
            Order.BGR.value,
            job.target + length,
        )
        image.channels, image.height, image.width = windows[job.row].channels, job.height, job.width
        image.channel_stride, image.pixel_stride, image.row_stride = channels > 1, channels, length
        image.top = image.left = image.orientation = 0


@inlined
def _as_bgr(line: Array, out: Array, samples: int) -> None:
    """Each channel is filtered by itself, so they can be reordered, and alpha dropped, first."""
    for x in range(len(out) // 3):
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = (
            line[samples * x + 2],
            line[samples * x + 1],
            line[samples * x],
        )


@inlined
def _predicted(method: int, left: int, above: int, corner: int) -> int:
    if method != _PAETH:
        return left if method == _SUB else left + above >> 1
    # The same choice as the standard's three distances make, in fewer steps and with no branch.
    threshold, low, high = 3 * corner - above - left, min(left, above), max(left, above)
    middle = low if high <= threshold else corner
    return high if threshold <= low else middle


@inlined
def _predict_along(method: int, above: Array, here: Array, channels: int) -> None:
    a = b = c = up_a = up_b = up_c = 0
    for x in range(len(here) // channels):
        up = signed(above[channels * x])
        a, up_a = signed(here[channels * x]) + _predicted(method, a, up, up_a) & 255, up
        here[channels * x] = a
        if channels == 3:
            up = signed(above[3 * x + 1])
            b, up_b = signed(here[3 * x + 1]) + _predicted(method, b, up, up_b) & 255, up
            up = signed(above[3 * x + 2])
            c, up_c = signed(here[3 * x + 2]) + _predicted(method, c, up, up_c) & 255, up
            here[3 * x + 1], here[3 * x + 2] = b, c


@inlined
def _unfilter(method: int, above: Array, here: Array, channels: int) -> None:
    if method == _UP:
        for i in range(len(here)):
            here[i] += above[i]
    elif method == _SUB:
        _predict_along(_SUB, above, here, channels)
    elif method == _AVERAGE:
        _predict_along(_AVERAGE, above, here, channels)
    elif method == _PAETH:
        _predict_along(_PAETH, above, here, channels)
