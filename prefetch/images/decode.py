"""Turning a slice's image files into pixels."""

from __future__ import annotations

import numpy as np

from prefetch.images import other_formats
from prefetch.images.jpeg.decode import JpegDecoder
from prefetch.images.jpeg.index import SeekIndex
from prefetch.images.orientation import turn_upright
from prefetch.images.png import PngDecoder
from prefetch.images.probe import probe
from prefetch.images.table import WINDOW, Images, Kind, Order
from prefetch.native.jit import Array, brief_kernel


class Decoder:
    """One thread's decoder. The pixels of one call last until the next."""

    def __init__(self, index: SeekIndex | None = None) -> None:
        self._jpeg, self._png = JpegDecoder(index), PngDecoder()

    def decode(self, images: Images, windows: Array, records: Array) -> None:
        """Replace each probed file by upright pixels that cover its window, or fail it."""
        jpegs, others, turned = _survey(images.rows)
        probed = images.copy().rows if turned else None
        if jpegs:
            self._jpeg.decode(images, windows, records)
        if others:
            self._png.decode(images, windows)
            for row in np.flatnonzero(images.rows["kind"] == Kind.ENCODED).tolist():
                _decode_whole(images, row, int(windows["channels"][row]))
        if probed is not None:
            turn_upright(images.rows, probed, windows)

    def decode_file(self, contents: bytes, channels: int, apply_exif: bool = False) -> Array:
        """Return a whole image as (channels, height, width), or raise ValueError with the cause."""
        return self._decode_alone(contents, channels, apply_exif, whole=True).pixels(0)

    def check_file(self, contents: bytes) -> None:
        """Raise as `decode_file` would. Damage shows whatever the window, so one pixel will do."""
        self._decode_alone(contents, 3, apply_exif=False, whole=False)

    def _decode_alone(self, data: bytes, channels: int, apply_exif: bool, whole: bool) -> Images:
        images = Images.blank(1)
        images.put_file(0, data)
        probe(images, apply_exif)
        windows = whole_windows(images, channels)
        if not whole:
            windows["height"] = windows["width"] = 1
        self.decode(images, windows, np.zeros(1, np.int64))
        if images.failures:
            raise ValueError(images.failures[0])
        return images


@brief_kernel
def _survey(images: Array) -> tuple[bool, bool, bool]:
    """Say whether there are JPEGs, other files, and files to turn upright."""
    jpegs = others = turned = False
    for image in images:
        jpegs |= image.kind == Kind.JPEG
        others |= image.kind == Kind.ENCODED
        turned |= image.orientation > 1
    return jpegs, others, turned


def whole_windows(images: Images, channels: int) -> Array:
    """Return the windows that ask for all of each probed image."""
    windows = np.zeros(len(images.rows), WINDOW)
    windows["height"], windows["width"] = images.rows["height"], images.rows["width"]
    windows["channels"], windows["shrink"] = channels, 1
    return windows


def _decode_whole(images: Images, row: int, channels: int) -> None:
    image = images.rows[row]
    size = int(image["height"]), int(image["width"])
    expected = (*(size[::-1] if image["orientation"] >= 5 else size), channels)
    try:
        pixels = other_formats.decode(images.file(row), channels)
        if pixels.shape != expected:
            raise ValueError(f"it decodes to {pixels.shape} where its header promised {expected}")
        images.put_pixels(row, pixels.transpose(2, 0, 1), Order.BGR)
    except ValueError as error:
        images.fail(row, str(error))
