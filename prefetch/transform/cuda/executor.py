"""One transformer's stream: pack a slice, copy it up in one piece, and launch one kernel."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch.images.table import Images, Kind
from prefetch.native.jit import Array, array_at
from prefetch.native.scratch import Scratch, kept_by_this_thread
from prefetch.transform.backend import Blob, OutputFormat, Shape
from prefetch.transform.cpu.backend import survey
from prefetch.transform.cpu.library_resize import resize_with_libraries
from prefetch.transform.cpu.write import Constants, Output, write_samples
from prefetch.transform.cuda.device import Gpu
from prefetch.transform.cuda.pack import SAMPLE, measure_upload, pack_tables
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import PLAN

_BLOCK, _PIXELS_PER_THREAD, _MOST_BLOCKS = 256, 4, 65535
_LABEL_ALIGNMENT = 256


def label_offset(data_bytes: int) -> int:
    """Return where in a blob's slot its labels start."""
    return -(-data_bytes // _LABEL_ALIGNMENT) * _LABEL_ALIGNMENT


def _blocks_for(pixels: int) -> int:
    return min(_MOST_BLOCKS, max(1, math.ceil(pixels / (_BLOCK * _PIXELS_PER_THREAD))))


def _plain_copy(element: type, output: Output) -> tuple[Constants, Array]:
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    constants = Constants(zero, one, Images.blank(0).rows, zero, output.value, False)
    return constants, np.zeros(1, element)


_COPIES = {
    Kind.BYTES: _plain_copy(np.uint8, Output.UINT8),
    Kind.FLOATS: _plain_copy(np.float32, Output.FLOAT32),
}


class _Staging:
    """Pinned memory, its twin on the device if needed, and the event that frees both."""

    def __init__(self, gpu: Gpu, twinned: bool) -> None:
        self._gpu, self._twinned = gpu, twinned
        self.size = self.host = self.device = 0
        self._owners: tuple[object, ...] = ()
        self.busy_until: Any = None

    def is_busy(self) -> bool:
        return self.busy_until is not None and not self.busy_until.done

    def wait(self) -> float:
        started = time.perf_counter()
        if self.is_busy():
            self.busy_until.synchronize()
        return time.perf_counter() - started

    def grow(self, size: int) -> None:
        if size <= self.size:
            return
        size += size // 4
        twin = self._gpu.allocate(size, "a slice's pixels") if self._twinned else None
        pinned = self._gpu.pin(size)
        kept_by_this_thread.size += size - self.size
        self._gpu.count_staging((size - self.size) * self._twinned)
        self.size, self.host, self.device = size, pinned.address, twin.address if twin else 0
        self._owners = pinned, twin

    def array(self, count: int, dtype: np.dtype[Any]) -> Array:
        return array_at(self.host, (count * dtype.itemsize,), self, writable=True).view(dtype)


class CudaExecutor:
    """The host waits only to reuse a staging slot, whose copy has as a rule long finished."""

    def __init__(self, gpu: Gpu, output: OutputFormat, norm: Normalisation) -> None:
        self._gpu = gpu
        self._kernel, self._finish_kernel = (gpu.kernel(output, n) for n in ("transform", "finish"))
        self._tiles = Scratch()
        # Two, so that one is being filled while the other is being copied.
        self._pixels = deque(_Staging(gpu, twinned=True) for _ in range(2))
        self._labels: deque[_Staging] = deque()
        self._finishes: deque[_Staging] = deque()
        lanes = max(1, norm.channels)
        vectors = [
            np.broadcast_to(v, lanes) for v in (norm.means, norm.factors, norm.mean_of_padding)
        ]
        image = np.zeros((0, 0, 0), np.float32) if norm.mean_image is None else norm.mean_image
        self._constants = gpu.upload(np.concatenate([*vectors, image.ravel()]))
        self._sizes = tuple(np.int32(size) for size in (lanes, *image.shape[1:]))
        with gpu.current():
            self._stream = gpu.cupy.cuda.Stream(non_blocking=True)

    def execute(self, images: Images, plans: Array, blobs: Sequence[Blob]) -> float:
        """Queue the writing of each sample. Return the seconds spent waiting for the device."""
        if survey(images.rows, plans)[1]:
            resize_with_libraries(images, plans)
        size, pixels = measure_upload(images.rows, plans)
        gpu, stream, count = self._gpu, self._stream, len(plans)
        with gpu.current(), stream:
            self._pixels.rotate()
            staging = self._pixels[0]
            blocked = staging.wait()
            staging.grow(size)
            sources, copies = images.copy(), np.zeros(count, PLAN)
            samples = staging.array(count, SAMPLE)
            kinds = pack_tables(sources.rows, plans, staging.host, staging.device, samples, copies)
            for kind, settings in _COPIES.items():
                if kinds >> kind & 1:
                    self._tiles.run(partial(write_samples, sources.rows, copies, *settings))
            self._upload(staging.device, staging.host, size)
            self._take_over(blobs)  # after the copy, which need not wait for the consumer
            addresses = np.uint64(staging.device), np.uint64(self._constants.address)
            self._kernel(
                (count, _blocks_for(pixels)), (_BLOCK,), (*addresses, np.int32(count), *self._sizes)
            )
            done = staging.busy_until = gpu.mark(stream)
        for blob in blobs:
            blob.ready_after.append(done)
        return blocked

    def seal(
        self, blob: Blob, kept: Sequence[int] | None, finishes: Array | None, shape: Shape
    ) -> None:
        """Join the streams that wrote a blob, close its gaps, finish it, and send its labels."""
        gpu, stream, runtime = self._gpu, self._stream, self._gpu.runtime
        address, each = blob.lease.slot.address, blob.sample_bytes
        with gpu.current():
            self._take_over([blob])
            for event in blob.ready_after:
                stream.wait_event(event)
            if kept is not None:
                for to, row in enumerate(kept):
                    if to != row:
                        kind = runtime.memcpyDeviceToDevice
                        runtime.memcpyAsync(
                            address + to * each, address + row * each, each, kind, stream.ptr
                        )
                blank = (blob.shape[0] - len(kept)) * each
                runtime.memsetAsync(address + len(kept) * each, 0, blank, stream.ptr)
            used = []
            if finishes is not None:
                used.append(self._staged(self._finishes, finishes, twinned=True))
                self._upload(used[-1].device, used[-1].host, finishes.nbytes)
                addresses = np.uint64(used[-1].device), np.uint64(address)
                grid = ((len(finishes) + 1) // 2, _blocks_for(shape[1] * shape[2]))
                with stream:
                    self._finish_kernel(
                        grid, (_BLOCK,), (*addresses, *map(np.int32, (len(finishes), *shape)))
                    )
            if blob.labels is not None and blob.labels.size:
                used.append(self._staged(self._labels, blob.labels, twinned=False))
                blob.labels_at = label_offset(blob.shape[0] * each)
                self._upload(address + blob.labels_at, used[-1].host, blob.labels.nbytes)
            blob.ready_after = [gpu.mark(stream)]
            for staging in used:
                staging.busy_until = blob.ready_after[0]

    def _staged(self, ring: deque[_Staging], values: Array, twinned: bool) -> _Staging:
        # A job may seal many small batches in a row, and none should wait for another.
        if not ring or ring[-1].is_busy():
            ring.append(_Staging(self._gpu, twinned))
        ring.rotate()
        ring[0].grow(values.nbytes)
        ring[0].array(values.size, values.dtype)[:] = values.ravel()
        return ring[0]

    def finish(self) -> None:
        """Wait for everything on this stream."""
        with self._gpu.current():
            self._gpu.mark(self._stream).synchronize()

    def _upload(self, device: int, host: int, size: int) -> None:
        runtime = self._gpu.runtime
        runtime.memcpyAsync(device, host, size, runtime.memcpyHostToDevice, self._stream.ptr)

    def _take_over(self, blobs: Sequence[Blob]) -> None:
        """Wait for the blobs' earlier users, and become one that their next must wait for."""
        for blob in blobs:
            blob.lease.slot.streams[self._stream.ptr] = self._stream
            for event in blob.lease.slot.free_after:
                self._stream.wait_event(event)
