"""Images other than ordinary JPEGs: Pillow reads their headers, and OpenCV or Pillow their pixels.

Both are imported on first use, since raw and JPEG datasets need neither.
"""

from __future__ import annotations

import io

import numpy as np

from prefetch.forks import no_fork
from prefetch.native.jit import Array

_FORMATS = ("PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "JPEG2000")
_GREY_MODES = ("1", "L", "I", "F")
_ORIENTATION_TAG = 0x0112


def read_header(data: Array, apply_exif: bool) -> tuple[int, int, int, int]:
    """Return channels, height and width as stored, and the EXIF orientation if it is wanted."""
    with no_fork:
        from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data.data), formats=_FORMATS) as image:
            (width, height), mode = image.size, image.mode.partition(";")[0]
            channels = 1 if mode in _GREY_MODES else 4 if image.has_transparency_data else 3
            # The base class's method, as PNG's own decodes the whole picture to search its tail.
            # A TIFF's orientation is part of the format, and Pillow has applied it already.
            wanted = apply_exif and image.format != "TIFF"
            tags = Image.Image.getexif(image) if wanted else {}
            return channels, height, width, tags.get(_ORIENTATION_TAG, 0)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} (PIL.Image.MAX_IMAGE_PIXELS, and PREFETCH_MAX_PIXELS)") from None
    except UnidentifiedImageError:
        raise ValueError(
            f"not an image of a known format (it starts {data[:12].tobytes()!r})"
        ) from None
    except Exception as error:  # Pillow's plug-ins raise many types on damaged headers
        raise ValueError(f"unreadable image header: {error}") from error


def decode(data: Array, channels: int) -> Array:
    """Return uint8 pixels of shape (height, width, channels), in BGR(A) and as stored."""
    start = data[:4096].tobytes()
    # OpenCV gives Caffe's pixels, but garbles a damaged TIFF in silence and blends animations.
    if start.startswith((b"\x89PNG", b"RIFF", b"BM", b"P")) and b"acTL" not in start:
        return _with_opencv(data, channels)
    return decode_with_pillow(data, channels)


def _with_opencv(data: Array, channels: int) -> Array:
    with no_fork:
        import cv2

    flags = {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR, 4: cv2.IMREAD_UNCHANGED}[channels]
    try:
        pixels: Array | None = cv2.imdecode(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        raise ValueError(f"cannot decode the image: {error.err}") from error
    if pixels is None:
        raise ValueError("the image is truncated or damaged, or its pixel type is not supported")
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise ValueError(f"images of {pixels.dtype} are not supported")
    return np.atleast_3d(pixels)


def decode_with_pillow(data: Array, channels: int, shrink: int = 1) -> Array:
    """Decode as `decode` does. A JPEG's decoder may also shrink it."""
    with no_fork:
        from PIL import Image

    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    try:
        with Image.open(io.BytesIO(data.data), formats=(*_FORMATS, "JPEG")) as image:
            image.draft(mode, (image.width // shrink, image.height // shrink))
            if image.mode in ("I", "F"):
                raise ValueError("images of 32-bit numbers are not supported")
            narrow: Image.Image = image
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
                narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.asarray(narrow.convert(mode)))
    except Exception as error:
        raise ValueError(f"cannot decode the image: {error}") from error
    return pixels if channels == 1 else pixels.take([2, 1, 0, 3][:channels], axis=2)
