"""Giving a blob to the consumer, so that no stream reads it too early or sees it refilled."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from prefetch.transform.backend import Blob
from prefetch.transform.cuda.device import Gpu
from prefetch.transform.pool import Lease

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # as CUDA and DLPack number the default streams


class _Loan:
    """A delivered blob. Every CuPy array over it keeps this, and so the lease, alive."""

    def __init__(self, gpu: Gpu, lease: Lease, ready: Any) -> None:
        self.gpu, self._lease, self.ready = gpu, lease, ready

    def admit(self, stream: Any) -> None:
        """Make a stream wait for the data, and the next refill wait for that stream."""
        stream.wait_event(self.ready)
        # Another thread cannot name this one's default stream, but the legacy one waits for it.
        known_as = self.gpu.cupy.cuda.Stream.null if stream.ptr == _PER_THREAD_STREAM else stream
        self._lease.slot.streams[known_as.ptr] = known_as

    def stream_for(self, pointer: int | None) -> Any:
        """Return the stream behind DLPack's number, if it is where its consumer does its work."""
        cuda = self.gpu.cupy.cuda
        if pointer in (None, 0, _LEGACY_STREAM):
            return cuda.Stream.null
        if pointer == _PER_THREAD_STREAM:
            return cuda.Stream.ptds
        if pointer == cuda.get_current_stream().ptr:
            return cuda.get_current_stream()
        theirs = self.pytorchs_stream()
        return theirs if theirs is not None and theirs.ptr == pointer else None

    def pytorchs_stream(self) -> Any:
        """Return PyTorch's current stream on this GPU, if the program uses PyTorch there."""
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()):
            return None
        theirs, stream = torch.cuda.current_stream(self.gpu.number), self.gpu.cupy.cuda.Stream
        return stream.from_external(_ForeignStream(theirs)) if theirs.cuda_stream else stream.null


class _ForeignStream:
    """A PyTorch stream under the CUDA stream protocol, which older releases lack."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream.cuda_stream


_loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()


@functools.cache
def _array_type(ndarray: Any) -> Any:
    class BatchArray(ndarray):  # type: ignore[misc]
        """A CuPy array whose exports order the consumer's stream.

        CuPy's own export knows only the calling thread's stream, not the one that wrote the array.
        """

        @property
        def __cuda_array_interface__(self) -> Any:
            # This protocol does not name the consumer's stream, so admit the likely ones.
            if loan := _loans.get(self.data.mem.ptr):
                with loan.gpu.current():
                    loan.admit(loan.gpu.cupy.cuda.get_current_stream())
                    if (theirs := loan.pytorchs_stream()) is not None:
                        loan.admit(theirs)
            return super().__cuda_array_interface__

        def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
            loan = _loans.get(self.data.mem.ptr)
            if loan is None:  # the result of some computation, which inherited our type
                return super().__dlpack__(stream=stream, **options)
            with loan.gpu.current():
                current = loan.gpu.cupy.cuda.get_current_stream()
                loan.admit(current)
                if (theirs := loan.stream_for(stream)) is not None:
                    loan.admit(theirs)
                    return super().__dlpack__(stream=stream, **options)
                # JAX names a stream that only waits, and computes on others that we cannot see.
                if options.get("copy") is False:
                    raise BufferError("this consumer's streams are unknown, so it must take a copy")
                # Not from CuPy's pool, which would reuse it while those streams may be reading.
                memory = loan.gpu.allocate(self.nbytes, "a copy for the consumer").owner
                copy = ndarray(self.shape, self.dtype, loan.gpu.cupy.cuda.MemoryPointer(memory, 0))
                copy[...] = self
                loan.gpu.mark(current).synchronize()
                return ndarray.__dlpack__(copy, stream=stream, **{**options, "copy": None})

    return BatchArray


def hand_over(gpu: Gpu, blob: Blob, dtype: Any) -> tuple[Any, Any]:
    """Return a sealed blob's data and labels as CuPy arrays, ordered on the current stream."""
    cuda, slot, labels = gpu.cupy.cuda, blob.lease.slot, blob.labels
    loan = _loans[slot.address] = _Loan(gpu, blob.lease, blob.ready_after[0])
    with gpu.current():
        slot.streams = {}  # the writers are all behind the ready event
        loan.admit(cuda.get_current_stream())
        memory = cuda.UnownedMemory(slot.address, slot.size, loan, gpu.number)
        array = _array_type(gpu.cupy.ndarray)
        data = array(blob.shape, dtype, cuda.MemoryPointer(memory, 0))
        if labels is None:
            return data, None
        return data, array(labels.shape, labels.dtype, cuda.MemoryPointer(memory, blob.labels_at))
