"""Caffe's mean files, and the constants of normalisation."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from prefetch import proto
from prefetch.errors import ConfigError
from prefetch.native.jit import Array
from prefetch.transform.spec import Transform

_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


class Normalisation(NamedTuple):
    """Output is `(pixel - mean) * factor`, in float32. Vectors hold one value, or one a channel."""

    means: Array  # in output order
    factors: Array
    mean_image: Array | None  # (channels, height, width), in stored order; replaces `means`

    @classmethod
    def of(cls, transform: Transform) -> Normalisation:
        """Work out a transform's constants, reading its mean file."""
        means = np.array(transform.mean_value or [0], np.float32)
        factors = np.float32(transform.scale) / np.array(transform.std_value or [1], np.float32)
        image = read_mean(transform.mean_file) if transform.mean_file else None
        if image is not None and len(factors) not in (1, len(image)):
            raise ConfigError("mean_file and std_value are for different numbers of channels")
        return cls(means, factors, image)

    @property
    def mean_of_padding(self) -> Array:
        """What stands in for the mean image beyond its edges: each channel's average."""
        if self.mean_image is None:
            return self.means
        return np.asarray(self.mean_image.mean((1, 2), np.float64), np.float32)

    @property
    def channels(self) -> int:
        """The number of channels that these constants demand; 0 if any will do."""
        if self.mean_image is not None:
            return len(self.mean_image)
        most = max(len(self.means), len(self.factors))
        return most if most > 1 else 0


def read_mean(path: str | os.PathLike[str]) -> Array:
    """Return the mean image in a `.binaryproto` file, as float32 (channels, height, width)."""
    try:
        blob = proto.BlobProto.FromString(Path(path).expanduser().read_bytes())
        if blob.HasField("raw_data_type") and not (blob.double_data or blob.data):
            values = np.frombuffer(blob.raw_data, _RAW_TYPES[blob.raw_data_type])
        else:
            values = np.array(blob.double_data or blob.data)
    except OSError as error:
        raise ConfigError(f"mean_file {path}: {error.strerror}") from error
    except (DecodeError, KeyError, ValueError) as error:
        raise ConfigError(f"mean_file {path}: not a Caffe BlobProto of floats") from error
    shape = list(blob.shape.dim)
    if any(blob.HasField(name) for name in ("num", "channels", "height", "width")):
        shape = [blob.num or 1, blob.channels, blob.height, blob.width]
    if (
        len(shape) < 2
        or min(shape) < 1
        or not math.prod(shape[-3:]) == math.prod(shape) == values.size
    ):
        raise ConfigError(
            f"mean_file {path}: not one image: its shape is {shape} and it has {values.size} values"
        )
    return values.astype(np.float32).reshape(-1, *shape[-2:])


def serialise_mean(mean: Array) -> bytes:
    """Return a (channels, height, width) mean in the form that `compute_image_mean` writes."""
    channels, height, width = mean.shape
    blob = proto.BlobProto(num=1, channels=channels, height=height, width=width)
    blob.data.extend(mean.ravel().tolist())
    return bytes(blob.SerializeToString())
