"""What the engine asks of a back end, and the form of its output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.transform.mean import Normalisation
from prefetch.transform.pool import Lease, Pool

DTYPES = ("float32", "float16", "bfloat16", "uint8")
LAYOUTS = ("NCHW", "NHWC")

Shape = tuple[int, int, int]  # channels, height, width

# What is done to a sample once its whole batch is written. transform.cu must agree.
FINISH = np.dtype(
    [
        ("noise", "i8"),  # the key of the noise that erases it; 0 to use `values`
        ("erased", "i4", 4),  # top, left, bottom and right
        ("values", "f4", 4),  # by channel; the last serves all further ones
        ("swapped", "i4", 4),  # the box that it trades with its partner
        ("weight", "f4"),  # its own share in a blend with its partner
    ],
    align=True,
)


@dataclass(frozen=True)
class OutputFormat:
    """The element type and the order of axes of a batch."""

    dtype: str
    layout: str
    sample_shape: tuple[int, ...] | None = None  # of records that are not images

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
        if self.sample_shape is not None and math.prod(self.sample_shape) == math.prod(sample):
            return count, *self.sample_shape
        return (count, *sample) if self.layout == "NCHW" else (count, *sample[1:], sample[0])


@dataclass(eq=False)
class Blob:
    """The memory of one batch, from its allocation until its delivery."""

    lease: Lease
    shape: tuple[int, ...]
    sample_bytes: int
    labels: Array | None = None  # on the host; set by `seal`, which may also shorten the shape
    labels_at: int = 0  # their offset in the slot, on a device
    ready_after: list[Any] = field(default_factory=list)  # the ready fence: CUDA events


class Executor(Protocol):
    """One thread's means of carrying out plans."""

    def execute(self, images: Images, plans: Array, blobs: Sequence[Blob]) -> float:
        """Write each sample to its plan's target, which is in one of the blobs or in a cache.

        Returns the seconds spent waiting for the device, which more threads would not save.
        """

    def seal(
        self, blob: Blob, kept: Sequence[int] | None, finishes: Array | None, shape: Shape
    ) -> None:
        """Move a written blob's `kept` rows to its front, finish them, and blank the rest."""

    def finish(self) -> None:
        """Wait until all that was asked for has been done."""


class Backend(Protocol):
    """A device's memory, and its executors."""

    name: str
    pool: Pool

    @property
    def thread_bytes(self) -> int:
        """How much of the device's memory each transformer keeps."""

    def bind_thread(self) -> None:
        """Prepare a thread of the engine's own for work on this device."""

    def allocate(self, shape: tuple[int, ...], label_bytes: int) -> Blob:
        """Return an uninitialised blob."""

    def executor(self, output: OutputFormat, norm: Normalisation) -> Executor:
        """Return an executor for one thread."""

    def deliver(self, blob: Blob) -> tuple[Any, Any]:
        """Return a sealed blob's data and labels, ready for the calling thread to use."""

    def free_memory(self) -> int:
        """Return how many more bytes the device has."""
