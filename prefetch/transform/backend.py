"""What the engine asks of a back end, and the form of its output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from prefetch.images.table import Images
from prefetch.native.jit import Array

DTYPES = ("float32", "float16", "bfloat16", "uint8")
LAYOUTS = ("NCHW", "NHWC")

Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class OutputFormat:
    """The element type and the order of axes of a batch."""

    dtype: str
    layout: str

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The element type, as NumPy knows it."""
        if self.dtype == "bfloat16":
            import ml_dtypes

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return dtype
        return np.dtype(self.dtype)

    def batch_shape(self, count: int, sample: Shape) -> tuple[int, ...]:
        """Return the shape of `count` samples."""
        return (count, *sample) if self.layout == "NCHW" else (count, *sample[1:], sample[0])


class Executor(Protocol):
    """One thread's means of carrying out plans."""

    def execute(self, images: Images, plans: Array) -> None:
        """Write each sample to its plan's target."""


class Backend(Protocol):
    """A device's memory, and its executors."""

    def allocate(self, shape: tuple[int, ...]) -> tuple[Any, int]:
        """Return a blob and its address. Its memory is reused once nothing refers to it."""

    def keep_idle(self, blobs: int) -> None:
        """Set how many unused blobs may be kept for reuse."""

    def executor(self) -> Executor:
        """Return an executor for the calling thread."""
