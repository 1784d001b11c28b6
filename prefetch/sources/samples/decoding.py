"""From a field's bytes to its value, by the suffix of its name."""

from __future__ import annotations

import functools
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from prefetch import limits
from prefetch.errors import ConfigError
from prefetch.extras import require
from prefetch.forks import no_fork
from prefetch.images.decode import Decoder
from prefetch.images.other_formats import decode_with_pillow
from prefetch.native.jit import Array
from prefetch.sources.samples.pickles import load_plain
from prefetch.sources.storage.unpack import unpack_whole

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
INTEGER_SUFFIXES = ("cls", "cls2", "index", "inx", "id")
NPY_MAGIC = b"\x93NUMPY"

_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}", re.S
)
_IMAGE_FORM = re.compile(r"(pil|torch)?(l|rgb|rgba)?(8)?")


def is_image_file(data: bytes) -> bool:
    """Say whether some bytes start as an image file does."""
    return bool(_IMAGE_START.match(data))


def read_npy(data: bytes | memoryview) -> Array:
    """Return a read-only view of the array in a `.npy` file."""
    start = 10 if data[6:7] == b"\x01" else 12
    start += int.from_bytes(data[8:start], "little")
    shape, is_fortran, dtype = _npy_header(bytes(data[: min(start, 1 << 16)]))
    if (
        any(type(side) is not int or side < 0 for side in shape)
        or math.prod(shape) * max(1, dtype.itemsize) > len(data) - start
    ):
        raise ValueError(f"its header claims the shape {shape}, which its bytes do not fill")
    values = np.frombuffer(data, dtype, math.prod(shape), start)
    return values.reshape(shape, order="F" if is_fortran else "C")


@functools.lru_cache(256)
def _npy_header(header: bytes) -> Any:
    stream, npy = io.BytesIO(header), np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    )
    try:
        return read(stream)
    except Exception as error:  # it is parsed as Python, and fails as that does
        raise ValueError(f"its header is damaged: {error}") from None


def _read_npz(data: bytes) -> dict[str, Array]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.RECORD_BYTES.value:
            raise ValueError(f"it unpacks to more than {limits.RECORD_BYTES}")
        return {
            name.removesuffix(".npy"): read_npy(archive.read(name)) for name in archive.namelist()
        }


_BY_SUFFIX: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(INTEGER_SUFFIXES, int),
    **dict.fromkeys(("txt", "text", "transcript"), lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("mp", "msg"), functools.partial(msgpack.unpackb, strict_map_key=False)),
    **dict.fromkeys(("pkl", "pickle", "pyd"), load_plain),
    "npy": lambda data: read_npy(data).copy(),
    "npz": _read_npz,
}


def decode_field(
    name: str, value: Any, decoders: Iterable[Callable[[str, bytes], Any]] = ()
) -> Any:
    """Return a field's value. Bytes that neither a decoder nor the suffix explains stay bytes."""
    if not isinstance(value, bytes) or name.startswith("__"):
        return value
    try:
        if name.endswith(".gz"):
            name, value = name.removesuffix(".gz"), unpack_whole(value)
        for decoder in decoders:
            if (result := decoder(name, value)) is not None:
                return result
        return _BY_SUFFIX.get(name.rpartition(".")[2], bytes)(value)
    except Exception as error:
        raise ValueError(f"cannot decode its field {name!r}: {error}") from error


class SampleDecoder:
    """Decodes each field of a dict by itself, so it can decode a part of one too."""

    def __init__(
        self,
        decoders: Sequence[str | Callable[[str, bytes], Any]],
        only: str | Iterable[str] | None,
    ) -> None:
        self._decoders = [
            _ImageDecoder(each) if isinstance(each, str) else each for each in decoders
        ]
        self._only = only if only is None else set(only.split() if isinstance(only, str) else only)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a sample with its fields decoded."""
        return {
            name: decode_field(name, value, self._decoders)
            if self._only is None or name in self._only
            else value
            for name, value in sample.items()
        }


class _ImageDecoder:
    def __init__(self, form: str) -> None:
        if not (form and (match := _IMAGE_FORM.fullmatch(form.lower()))):
            raise ConfigError(
                f"{form!r} is no form of image: use l, rgb or rgba, with 8 after it for bytes, "
                "and pil or torch before it for those types"
            )
        self._library, self._channels, self._bytes = match[1], len(match[2] or "rgb"), match[3]

    def __call__(self, name: str, data: bytes) -> Any:
        if not (f".{name}".endswith(IMAGE_SUFFIXES) or is_image_file(data)):
            return None
        if self._channels == 4:  # a layer never adds alpha to a JPEG, so Pillow does
            planes = decode_with_pillow(np.frombuffer(data, np.uint8), 4).transpose(2, 0, 1)
        else:
            planes = Decoder().decode_file(data, self._channels)
        pixels = (
            np.dstack([planes[c] for c in (2, 1, 0, 3)[: len(planes)]])
            if len(planes) > 1
            else planes[0].copy()
        )
        if self._library == "pil":
            with no_fork:
                from PIL import Image

            return Image.fromarray(pixels)
        values = pixels if self._bytes else pixels.astype(np.float32) / 255
        if self._library != "torch":
            return values
        planar = values if values.ndim == 2 else values.transpose(2, 0, 1).copy()
        return require("torch", "torch").from_numpy(planar)
