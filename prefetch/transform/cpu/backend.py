"""Carrying out plans on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from prefetch import machine
from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, address_of, brief_kernel, kernel
from prefetch.native.scratch import Scratch
from prefetch.transform.backend import Blob, OutputFormat, Shape
from prefetch.transform.cpu.finish import finish_blob
from prefetch.transform.cpu.library_resize import resize_with_libraries
from prefetch.transform.cpu.resample import is_compiled, resample
from prefetch.transform.cpu.write import Constants, Output, write_samples
from prefetch.transform.filters import Filter
from prefetch.transform.mean import Normalisation
from prefetch.transform.pool import Pool, Slot

_ALIGNMENT = 64  # a cache line, and what JAX needs to take a buffer without copying
_GROUP_BYTES = 1 << 19  # small images share the cost of starting to write
_ZEROS: tuple[Array, Array] = (np.zeros(1, np.uint8), np.zeros(1, np.float32))


class CpuBackend:
    """Blobs in host memory."""

    name, thread_bytes = "cpu", 0

    def __init__(self, output: OutputFormat, allocate: Callable[[int], Slot] | None) -> None:
        """Memory from `allocate` is never reused, as its own allocator knows when that is safe."""
        self._dtype = output.numpy_dtype
        self.pool = Pool(allocate or _host_slot, reuses=not allocate)

    def bind_thread(self) -> None:
        """Do nothing, as every thread can use the CPU."""

    def allocate(self, shape: tuple[int, ...], label_bytes: int) -> Blob:
        """Return an uninitialised blob. Its labels need no room in it."""
        sample_bytes = math.prod(shape[1:]) * self._dtype.itemsize
        return Blob(self.pool.lease(shape[0] * sample_bytes), shape, sample_bytes)

    def executor(self, output: OutputFormat, norm: Normalisation) -> CpuExecutor:
        """Return an executor for one thread."""
        return CpuExecutor(output, norm)

    def deliver(self, blob: Blob) -> tuple[Array, Array | None]:
        """Return a blob as NumPy arrays."""
        return _as_array(blob, blob.shape, self._dtype.itemsize).view(self._dtype), blob.labels

    def free_memory(self) -> int:
        """Return the host memory that is available."""
        return machine.available_memory()


def _host_slot(size: int) -> Slot:
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return Slot(buffer, -(-address_of(buffer) // _ALIGNMENT) * _ALIGNMENT, size)


def _as_array(blob: Blob, shape: tuple[int, ...], itemsize: int) -> Array:
    # Unsigned integers stand in for the element type, as bfloat16 has no type string.
    data, typestr = (blob.lease.slot.address, False), f"<u{itemsize}"
    blob.lease.__array_interface__ = {
        "data": data,
        "shape": shape,
        "typestr": typestr,
        "version": 3,
    }
    return np.asarray(blob.lease)


class CpuExecutor:
    """One thread's kernels and their working memory."""

    def __init__(self, output: OutputFormat, norm: Normalisation) -> None:
        self._scratch = Scratch()
        self._mean = Images.blank(0)
        if norm.mean_image is not None:
            self._mean = Images.blank(1)
            self._mean.put_pixels(0, norm.mean_image)
        code, channels_last = Output[output.dtype.upper()].value, output.layout == "NHWC"
        self._constants = Constants(
            norm.means, norm.factors, self._mean.rows, norm.mean_of_padding, code, channels_last
        )

    def execute(self, images: Images, plans: Array, blobs: Sequence[Blob] = ()) -> float:
        """Resize each image, and write it to its plan's target. Its row is then spent."""
        compiled, library, floats = survey(images.rows, plans)
        if library:
            resize_with_libraries(images, plans)
        for like in _ZEROS[: 1 + floats]:
            write = resample_and_write if compiled and like.dtype == np.uint8 else write_samples
            self._scratch.run(partial(write, images.rows, plans, self._constants, like))
        return 0.0

    def seal(
        self, blob: Blob, kept: Sequence[int] | None, finishes: Array | None, shape: Shape
    ) -> None:
        """Move the kept rows to the front, finish them, and blank the rest."""
        if kept is not None:
            rows = _as_array(blob, (blob.shape[0], blob.sample_bytes), 1)
            rows[: len(kept)] = rows[list(kept)]
            rows[len(kept) :] = 0
        if finishes is not None:
            form = self._constants.channels_last, self._constants.output
            finish_blob(finishes, blob.lease.slot.address, shape, *form)

    def finish(self) -> None:
        """Return at once, as nothing is ever queued."""


@kernel
def resample_and_write(
    images: Array, plans: Array, constants: Constants, like: Array, arena: Array
) -> int:
    """Do as `write_samples`, resizing a few images at a time, so that they stay in the cache."""
    for_writing, each = write_samples(images, plans, constants, like, arena[:0]), 1
    for i in range(len(images)):
        if is_compiled(images[i], plans[i]):
            each = max(each, resample(images[i], plans[i], arena[:0]))
    group = max(1, _GROUP_BYTES // each)
    if for_writing + group * each > len(arena):
        return for_writing + group * each
    for first in range(0, len(images), group):
        end = min(first + group, len(images))
        for i in range(first, end):
            if is_compiled(images[i], plans[i]):
                resample(images[i], plans[i], arena[for_writing + (i - first) * each :])
        write_samples(images[first:end], plans[first:end], constants, like, arena)
    return 0


@brief_kernel
def survey(images: Array, plans: Array) -> tuple[bool, bool, bool]:
    """Say whether any image needs our resampler, a library's, or writing from floats."""
    compiled = library = floats = False
    for i in range(len(images)):
        ours = is_compiled(images[i], plans[i])
        theirs = plans[i].filter != Filter.NONE and not ours
        compiled, library = compiled or ours, library or theirs
        floats |= images[i].kind == Kind.FLOATS or (theirs and plans[i].in_floats != 0)
    return compiled, library, floats
