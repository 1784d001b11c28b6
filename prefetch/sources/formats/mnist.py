"""The idx files of MNIST and its relatives."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from prefetch.errors import SourceError
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.arrays import ArraySource
from prefetch.sources.options import Options
from prefetch.sources.storage.transport import Transport

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_idx(start: bytes) -> bool:
    """Say whether a file starts with idx's magic number."""
    return len(start) >= 8 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4


def open_mnist(file: Path, name: str, options: Options) -> Source:
    """Load a file of images, and the file of labels that is named like it."""
    columns = {"image": _array(file)}
    if columns["image"].ndim == 1:
        raise SourceError(f"{file}: these are labels: give the file of images, or the folder")
    stem = re.sub(r"idx\d", "idx*", file.name.removesuffix(".gz").replace("images", "labels"))
    labels = sorted(file.parent.glob(f"{stem}*")) if "images" in file.name else []
    if options.label is None and not labels:
        raise SourceError(f"{file}: there is no {stem} beside it: pass label=False to do without")
    if labels and options.label is not False:
        columns["label"] = _array(labels[0])
    source = ArraySource(name, columns, options)
    source.format = "MNIST"
    return source


def _array(file: Path) -> Array:
    try:
        data = Transport(None, allow_pipe=False).read_whole(str(file))
    except ValueError as error:
        raise SourceError(f"{file}: {error}") from None
    if not is_idx(data) or len(data) < (start := 4 + 4 * data[3]):
        raise SourceError(f"{file}: not an idx file")
    shape, dtype = np.frombuffer(data, ">u4", data[3], 4).tolist(), np.dtype(_TYPES[data[2]])
    if (size := math.prod(shape) * dtype.itemsize) != len(data) - start:
        raise SourceError(
            f"{file}: its header says {shape}, which is {size:,} bytes, "
            f"and {len(data) - start:,} follow"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape)
