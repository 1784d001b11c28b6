"""Images other than ordinary JPEGs: Pillow reads their headers, and OpenCV gives Caffe's pixels.

Both are imported on first use, since raw and JPEG datasets need neither.
"""

from __future__ import annotations

import io

import numpy as np

from prefetch.native.jit import Array

_FORMATS = ("PNG", "WEBP", "BMP", "TIFF", "PPM", "GIF", "JPEG2000")
_GREY_MODES = ("1", "L", "I", "F")
_ORIENTATION_TAG = 0x0112


def read_header(data: Array, apply_exif: bool) -> tuple[int, int, int, int]:
    """Return channels, height and width as stored, and the EXIF orientation if it is wanted."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data.data), formats=_FORMATS) as image:
            (width, height), mode = image.size, image.mode.partition(";")[0]
            channels = 1 if mode in _GREY_MODES else 4 if image.has_transparency_data else 3
            # The base class's method, as PNG's own decodes the whole picture to search its tail.
            tags = Image.Image.getexif(image) if apply_exif else {}
            return channels, height, width, tags.get(_ORIENTATION_TAG, 0)
    except UnidentifiedImageError:
        raise ValueError(
            f"not an image of a known format (it starts {data[:12].tobytes()!r})"
        ) from None
    except Exception as error:  # Pillow's plug-ins raise many types on damaged headers
        raise ValueError(f"unreadable image header: {error}") from error


def decode(data: Array, channels: int) -> Array:
    """Return uint8 pixels of shape (height, width, channels), in BGR(A) and as stored."""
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


def decode_unusual_jpeg(data: Array, shape: tuple[int, int, int]) -> Array:
    """Decode a JPEG with rare sampling factors, shrunk to `shape` by the decoder."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data.data), formats=["JPEG"]) as image:
            mode, shrink = "L" if shape[2] == 1 else "RGB", round(image.width / shape[1])
            image.draft(mode, (image.width // shrink, image.height // shrink))
            return np.atleast_3d(np.asarray(image.convert(mode)))[..., ::-1]
    except OSError as error:
        raise ValueError(str(error)) from error
