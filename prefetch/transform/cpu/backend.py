"""Carrying out plans on the CPU."""

from __future__ import annotations

from functools import partial

import numpy as np

from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, brief_kernel
from prefetch.native.scratch import Scratch
from prefetch.transform.backend import OutputFormat
from prefetch.transform.cpu.library_resize import resize_with_libraries
from prefetch.transform.cpu.pool import BlobPool
from prefetch.transform.cpu.resample import is_compiled, resample_images
from prefetch.transform.cpu.write import Constants, Output, write_samples
from prefetch.transform.filters import Filter
from prefetch.transform.mean import Normalisation

_ZEROS: tuple[Array, Array] = (np.zeros(1, np.uint8), np.zeros(1, np.float32))


class CpuBackend(BlobPool):
    """Blobs in host memory."""

    def __init__(self, output: OutputFormat, norm: Normalisation) -> None:
        super().__init__(output.numpy_dtype)
        self._output, self._norm = output, norm

    def executor(self) -> CpuExecutor:
        """Return an executor for one thread."""
        return CpuExecutor(self._output, self._norm)


class CpuExecutor:
    """One thread's kernels and their working memory."""

    def __init__(self, output: OutputFormat, norm: Normalisation) -> None:
        self._resized, self._tiles = Scratch(), Scratch()
        self._mean, fill = Images.blank(0), norm.means
        if norm.mean_image is not None:
            self._mean = Images.blank(1)
            self._mean.put_pixels(0, norm.mean_image)
            fill = norm.mean_image.mean((1, 2), np.float64).astype(np.float32)
        code, channels_last = Output[output.dtype.upper()].value, output.layout == "NHWC"
        self._constants = Constants(
            norm.means, norm.factors, self._mean.rows, fill, code, channels_last
        )

    def execute(self, images: Images, plans: Array) -> None:
        """Resize each image, and write it to its plan's target."""
        compiled, library, floats = _survey(images.rows, plans)
        if library:
            resize_with_libraries(images, plans)
        if compiled:
            images.owners.append(self._resized.run(partial(resample_images, images.rows, plans)))
        for like in _ZEROS[: 1 + floats]:
            self._tiles.run(partial(write_samples, images.rows, plans, self._constants, like))


@brief_kernel
def _survey(images: Array, plans: Array) -> tuple[bool, bool, bool]:
    """Say whether any image needs our resampler, a library's, or writing from floats."""
    compiled = library = floats = False
    for i in range(len(images)):
        ours = is_compiled(images[i], plans[i])
        theirs = plans[i].filter != Filter.NONE and not ours
        compiled, library = compiled or ours, library or theirs
        floats |= images[i].kind == Kind.FLOATS or (theirs and plans[i].in_floats != 0)
    return compiled, library, floats
