"""Blobs in a GPU's memory."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from prefetch.transform.backend import Blob, OutputFormat
from prefetch.transform.cuda.device import Gpu
from prefetch.transform.cuda.executor import CudaExecutor, label_offset
from prefetch.transform.cuda.handoff import hand_over
from prefetch.transform.mean import Normalisation
from prefetch.transform.pool import Pool


class CudaBackend:
    """The slots of one layer on one GPU."""

    def __init__(self, output: OutputFormat, number: int) -> None:
        self.name = f"cuda:{number}"
        self.gpu, self._dtype = Gpu(number), output.numpy_dtype
        self.pool = Pool(partial(self.gpu.allocate, purpose="a batch"), self.gpu.fence)

    @property
    def thread_bytes(self) -> int:
        """The most device memory that one thread's staging slots take."""
        return self.gpu.thread_bytes

    def bind_thread(self) -> None:
        """Make this GPU the thread's own.

        Leaving a `Device` block selects the device from before, which in a new thread is GPU 0.
        That would cost every rank a context there, of half a gigabyte.
        """
        self.gpu.runtime.setDevice(self.gpu.number)

    def allocate(self, shape: tuple[int, ...], label_bytes: int) -> Blob:
        """Return a blob. Whoever writes to it must first wait for its slot's release fence."""
        sample_bytes = math.prod(shape[1:]) * self._dtype.itemsize
        lease = self.pool.lease(label_offset(shape[0] * sample_bytes) + label_bytes)
        return Blob(lease, shape, sample_bytes)

    def executor(self, output: OutputFormat, norm: Normalisation) -> CudaExecutor:
        """Return an executor with a stream of its own."""
        return CudaExecutor(self.gpu, output, norm)

    def deliver(self, blob: Blob) -> tuple[Any, Any]:
        """Return a blob as CuPy arrays, without waiting for it on the host."""
        return hand_over(self.gpu, blob, self._dtype)

    def free_memory(self) -> int:
        """Return the bytes that the driver has left."""
        return self.gpu.free_memory()
