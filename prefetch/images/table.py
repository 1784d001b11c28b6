"""The table that carries images between stages: one row each, and no Python object per image."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from prefetch.native.jit import Array, Row, address_of, array_at, inlined


class Kind(IntEnum):
    """What lies at a row's address."""

    BROKEN = 0  # nothing: the row has failed, and later stages pass it over
    BYTES = 1  # uint8 pixels
    FLOATS = 2  # float32 pixels, not necessarily aligned
    ENCODED = 3  # an image file
    JPEG = 4  # an image file that probing found to be a JPEG


class Order(IntEnum):
    """The order of an image's colour channels."""

    UNKNOWN = 0
    BGR = 1
    RGB = 2


IMAGE = np.dtype(
    [
        ("address", "i8"),  # of the file, or of the first channel's top left pixel
        ("size", "i8"),  # of the file, in bytes
        ("channel_stride", "i8"),  # strides are in bytes, and may be negative
        ("row_stride", "i8"),
        ("pixel_stride", "i8"),
        ("kind", "i4"),
        ("channels", "i4"),
        ("height", "i4"),
        ("width", "i4"),
        ("top", "i4"),  # where these pixels lie in the picture, if only a part was decoded
        ("left", "i4"),
        ("order", "i4"),
        ("on_device", "i4"),  # whether the address is a GPU's
        ("orientation", "i4"),  # the EXIF orientation to apply when decoding; 0 is none
    ],
    align=True,
)

# What a transform needs of an image file. The rectangle is in the upright, shrunk picture.
WINDOW = np.dtype(
    [(name, "i4") for name in ("top", "left", "height", "width", "channels", "shrink")]
)

_KINDS: dict[object, Kind] = {np.dtype(np.uint8): Kind.BYTES, np.dtype(np.float32): Kind.FLOATS}


@dataclass
class Images:
    """A table of `IMAGE` rows, the objects that keep their memory alive, and why rows failed."""

    rows: Array
    owners: list[object] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    exceptions: dict[int, BaseException] = field(default_factory=dict)  # of a user's code, by row

    @classmethod
    def blank(cls, count: int, *owners: object) -> Images:
        """Return a table whose rows are all still to be filled."""
        return cls(np.zeros(count, IMAGE), list(owners))

    @classmethod
    def of_files(cls, data: Array, spans: Array) -> Images:
        """Return a table of the image files at each (start, end) of `data`."""
        images, (starts, ends) = cls.blank(len(spans), data), spans.T
        rows = images.rows
        rows["kind"], rows["address"], rows["size"] = (
            Kind.ENCODED,
            address_of(data) + starts,
            ends - starts,
        )
        return images

    def part(self, rows: slice) -> Images:
        """Return a view of some rows, for one thread to work on."""
        part = Images(self.rows[rows], [self.owners])
        for row, cause in self.failures.items():
            if rows.start <= row < rows.stop:
                part.fail(row - rows.start, cause, self.exceptions.get(row))
        return part

    def copy(self) -> Images:
        """Return a table of its own over the same images."""
        # NumPy copies a structured array field by field, and bytes all at once.
        return Images(self.rows.view(np.uint8).copy().view(IMAGE), [self.owners])

    def twin(self) -> Images:
        """Return a copy of the rows, whose failures count as this table's."""
        return Images(self.copy().rows, [self.owners], self.failures, self.exceptions)

    def fail(self, row: int, cause: str, exception: BaseException | None = None) -> None:
        """Take a row out of all further work."""
        self.rows["kind"][row] = Kind.BROKEN
        self.failures[row] = cause
        if exception:
            self.exceptions[row] = exception

    def put_file(self, row: int, contents: bytes | memoryview | Array) -> None:
        """Point a row at the contents of an image file, without copying them."""
        data = np.frombuffer(contents, np.uint8)
        self.owners.append(data)
        self.rows[row] = (address_of(data), data.size, 0, 0, 0, Kind.ENCODED, *[0] * 8)

    def put_pixels(
        self, row: int, planes: Array, order: Order = Order.UNKNOWN, top: int = 0, left: int = 0
    ) -> None:
        """Point a row at a uint8 or float32 array of shape (channels, height, width)."""
        if planes.dtype not in _KINDS or planes.ndim != 3 or not planes.size:
            raise ValueError(
                f"pixels must be uint8 or float32 planes, not {planes.dtype} {planes.shape}"
            )
        kind = _KINDS[planes.dtype]
        self.owners.append(planes)
        place = (address_of(planes), 0, *planes.strides)
        self.rows[row] = (*place, kind, *planes.shape, top, left, order, 0, 0)

    def file(self, row: int) -> Array:
        """Return the bytes of a row that holds an image file."""
        image = self.rows[row]
        return array_at(int(image["address"]), (int(image["size"]),), self.owners)

    def pixels(self, row: int) -> Array:
        """Return a row's pixels as a read-only array of shape (channels, height, width)."""
        address, _, *strides, kind, channels, height, width = self.rows[row].item()[:9]
        typestr = "<f4" if kind == Kind.FLOATS else "|u1"
        return array_at(address, (channels, height, width), self.owners, typestr, tuple(strides))


@inlined
def set_planes(image: Row, address: int, height: int, width: int, row_stride: int) -> None:
    """Point a row at uint8 planes that follow one another in memory."""
    image.kind, image.address = Kind.BYTES.value, address
    image.height, image.width = height, width
    image.channel_stride, image.row_stride, image.pixel_stride = height * row_stride, row_stride, 1
