"""One GPU: its memory, events and compiled kernels. CuPy is imported only when one is asked for."""

from __future__ import annotations

import importlib
import threading
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import DeviceError
from prefetch.native.jit import Array, address_of
from prefetch.transform.backend import OutputFormat
from prefetch.transform.cpu.write import Output
from prefetch.transform.pool import Slot

# No fused multiply-add, so that results are the CPU's to the bit.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            "a GPU needs CuPy: pip install '.[cuda12]' in a clone of prefetch, or [cuda13] if "
            f"nvidia-smi shows CUDA 13 ({error})"
        ) from error


def gpu_count() -> int:
    """Return how many GPUs this process sees, or say why it sees none."""
    cupy = _import_cupy()
    advice = "check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it"
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(
            f"CuPy finds no GPU ({error}): install NVIDIA's driver, {advice}"
        ) from error
    if not count:
        raise DeviceError(f"CuPy finds no GPU: {advice}")
    return count


def kernel_source(output: OutputFormat) -> str:
    """Return the CUDA source for one element type and layout."""
    defines = {"OUTPUT": Output[output.dtype.upper()], "CHANNELS_LAST": output.layout == "NHWC"}
    lines = "".join(f"#define {name} {int(value)}\n" for name, value in defines.items())
    return lines + Path(__file__).with_name("transform.cu").read_text()


class Gpu:
    """A device. Threads do not inherit a current device, so each call enters `current()` itself."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.cupy = _import_cupy()
        self.runtime = self.cupy.cuda.runtime
        self._kernels: dict[tuple[OutputFormat, str], Any] = {}
        self._staged = threading.local()
        self.thread_bytes = 0

    def current(self) -> Any:
        """Return a context in which this is the calling thread's device."""
        return self.cupy.cuda.Device(self.number)

    def free_memory(self) -> int:
        """Return the bytes that the driver has left."""
        with self.current():
            return int(self.runtime.memGetInfo()[0])

    def allocate(self, size: int, purpose: str) -> Slot:
        """Return memory straight from the driver.

        CuPy's pool would reuse a dropped block at once, whatever other streams still had queued on
        it. The driver waits for the device before it frees.
        """
        with self.current():
            try:
                memory = self.cupy.cuda.Memory(max(size, 1))
            except self.runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                free, total = self.runtime.memGetInfo()
                raise DeviceError(
                    f"cuda:{self.number} is out of memory: {purpose} needs {size:,} bytes, and "
                    f"{free:,} of {total:,} are free. Lower batch_size, prefetch or device_cache, "
                    "and let go of batches that are no longer needed"
                ) from error
        return Slot(memory, memory.ptr, size)

    def pin(self, size: int) -> Slot:
        """Return pinned host memory, without the rounding to a power of two of CuPy's pool."""
        try:
            memory = self.cupy.cuda.PinnedMemory(size)
        except self.runtime.CUDARuntimeError as error:
            raise DeviceError(f"cannot pin {size:,} bytes of host memory: {error}") from error
        return Slot(memory, memory.ptr, size)

    def count_staging(self, more_bytes: int) -> None:
        """Add to the device memory that the calling thread keeps."""
        self._staged.size = getattr(self._staged, "size", 0) + more_bytes
        self.thread_bytes = max(self.thread_bytes, self._staged.size)

    def fence(self, slot: Slot) -> None:
        """Mark, as a slot is released, the end of the work that each of its users has queued.

        They stay listed until the next hand-over, in case it is dropped again before that.
        """
        with self.current():
            slot.free_after = [self.mark(stream) for stream in slot.streams.values()]

    def upload(self, values: Array) -> Slot:
        """Return a finished copy of a small constant."""
        values = np.ascontiguousarray(values)
        slot = self.allocate(values.nbytes, "the mean")
        with self.current():
            stream, kind = self.cupy.cuda.Stream(non_blocking=True), self.runtime.memcpyHostToDevice
            self.runtime.memcpyAsync(
                slot.address, address_of(values), values.nbytes, kind, stream.ptr
            )
            self.mark(stream).synchronize()
        return slot

    def mark(self, stream: Any) -> Any:
        """Record an event whose `synchronize` sleeps rather than spins."""
        event = self.cupy.cuda.Event(block=True, disable_timing=True)
        event.record(stream)
        return event

    def kernel(self, output: OutputFormat, name: str) -> Any:
        """Return one of the kernels, compiled for an output format."""
        if (output, name) not in self._kernels:
            kernel = self.cupy.RawKernel(kernel_source(output), name, COMPILER_OPTIONS)
            with self.current():
                kernel.compile()
            self._kernels[output, name] = kernel
        return self._kernels[output, name]
