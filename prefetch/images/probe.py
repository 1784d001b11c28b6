"""Finding an image file's size from its header, by content and without decoding."""

from __future__ import annotations

import numpy as np

from prefetch import limits
from prefetch.images import other_formats
from prefetch.images.jpeg import header
from prefetch.images.orientation import swaps_sides
from prefetch.images.png import PIXELS, big_endian32, is_png
from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array, Row, brief_kernel, helper, kernel, signed, view

_PNG_TRANSPARENCY, _PNG_EXIF = 0x74524E53, 0x65584966


def probe(images: Images, apply_exif: bool) -> None:
    """Give each encoded row its channels and upright size, or fail it."""
    if not _any_file(images.rows):
        return
    frames, unsettled = np.empty(1, header.FRAME), np.empty(len(images.rows), np.int64)
    most = limits.PIXELS.value
    count = _probe_common(images.rows, apply_exif, most, frames, unsettled)
    for row in unsettled[:count].tolist():
        image, data = images.rows[row], images.file(row)
        try:
            if not image["height"]:
                if data[:2].tobytes() == b"\xff\xd8":
                    raise ValueError("truncated or damaged JPEG: its header is incomplete")
                channels, height, width, turn = other_formats.read_header(data, apply_exif)
                image["orientation"] = turn if turn in range(2, 9) else 0
                size = (width, height) if image["orientation"] >= 5 else (height, width)
                image["channels"], (image["height"], image["width"]) = channels, size
            if not 0 < int(image["height"]) * int(image["width"]) <= most:
                size = (image["height"], image["width"])
                raise ValueError(f"{size[0]}x{size[1]} is outside {limits.PIXELS}")
        except ValueError as error:
            images.fail(row, str(error))


@brief_kernel
def _any_file(images: Array) -> bool:
    found = False
    for image in images:
        found |= image.kind == Kind.ENCODED
    return found


@kernel
def _probe_common(
    images: Array, apply_exif: bool, most: int, frames: Array, unsettled: Array
) -> int:
    """Measure JPEGs and PNGs. List the rows that need a closer look, and return their number."""
    count, frame = 0, frames[0]
    for i in range(len(images)):
        image = images[i]
        if image.kind != Kind.ENCODED:
            continue
        data = view(image.address, image.size, np.uint8)
        image.height, image.width, image.order = 0, 0, Order.BGR.value
        if header.is_jpeg(data) and header.parse_header(data, frame):
            image.kind, image.channels = Kind.JPEG.value, 1 if frame.components == 1 else 3
            image.orientation = frame.orientation if apply_exif else 0
            image.height, image.width = frame.height, frame.width
            if swaps_sides(image.orientation):
                image.height, image.width = frame.width, frame.height
        else:
            _probe_png(data, apply_exif, image)
        if not 0 < signed(image.height) * image.width <= most:
            unsettled[count] = i
            count += 1
    return count


@helper
def _probe_png(data: Array, apply_exif: bool, image: Row) -> None:
    if not is_png(data):
        return
    has_colour, has_alpha, at = data[25] & 2 != 0, data[25] & 4 != 0, 8
    while at + 8 <= len(data) and big_endian32(data, at + 4) != PIXELS:
        chunk = big_endian32(data, at + 4)
        if chunk == _PNG_EXIF and apply_exif:
            return
        has_alpha |= has_colour and chunk == _PNG_TRANSPARENCY
        at += 12 + big_endian32(data, at)
    image.channels = 4 if has_alpha else 3 if has_colour else 1
    image.width = min(big_endian32(data, 16), 2**31 - 1)
    image.height = min(big_endian32(data, 20), 2**31 - 1)
