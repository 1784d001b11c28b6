"""EXIF orientations. Turning an image upright changes its strides, and moves no pixel."""

from __future__ import annotations

from prefetch.images.table import Kind
from prefetch.native.jit import Array, Row, brief_kernel, inlined, signed


@inlined
def swaps_sides(orientation: int) -> bool:
    """Say whether stored rows become upright columns."""
    return orientation >= 5


@inlined
def flips(orientation: int) -> tuple[bool, bool]:
    """Say whether the picture, once its sides are swapped, is upside down and whether mirrored."""
    return bool(0b110011000 >> orientation & 1), bool(0b011001100 >> orientation & 1)


@inlined
def stored_window(image: Row, window: Row) -> tuple[int, int, int, int]:
    """Return the top, left, height and width of a window in the file's own, shrunk picture."""
    upside_down, mirrored = flips(image.orientation)
    top, left = signed(window.top), signed(window.left)
    height, width = signed(window.height), signed(window.width)
    if upside_down:
        top = -(-image.height // window.shrink) - top - height
    if mirrored:
        left = -(-image.width // window.shrink) - left - width
    if swaps_sides(image.orientation):
        return left, top, width, height
    return top, left, height, width


@brief_kernel
def turn_upright(decoded: Array, probed: Array, windows: Array) -> None:
    """Apply the orientation of each probed file to the pixels that were decoded from it."""
    for i in range(len(decoded)):
        image, file, shrink = decoded[i], probed[i], windows[i].shrink
        if image.kind != Kind.BYTES or file.kind < Kind.ENCODED:
            continue
        if swaps_sides(file.orientation):
            image.height, image.width = image.width, image.height
            image.top, image.left = image.left, image.top
            image.row_stride, image.pixel_stride = image.pixel_stride, image.row_stride
        upside_down, mirrored = flips(file.orientation)
        if upside_down:
            image.address += (image.height - 1) * image.row_stride
            image.row_stride = -image.row_stride
            image.top = -(-file.height // shrink) - image.top - image.height
        if mirrored:
            image.address += (image.width - 1) * image.pixel_stride
            image.pixel_stride = -image.pixel_stride
            image.left = -(-file.width // shrink) - image.left - image.width
