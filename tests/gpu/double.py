"""A stand-in for CuPy whose streams do their work as late, and as out of order, as CUDA allows.

Nothing queued runs until the host waits for it, and then only what that wait depends on. So a
missing wait reads memory too early, or overwrites it too soon, every time. Kernels are the real
source, compiled for the host.
"""

import ctypes
import functools
import itertools
import math
import subprocess
import tempfile
import threading
import weakref
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from prefetch.transform.backend import FINISH
from prefetch.transform.cuda.pack import SAMPLE

SHIM = Path(__file__).with_name("shim")


@functools.cache
def compile_for_host(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        flags = ["-O2", "-shared", "-fPIC", "-ffp-contract=off", "-Wall", "-Werror", f"-I{SHIM}"]
        files = [
            f'-DKERNEL="{folder}/kernel.cu"',
            SHIM / "on_host.cpp",
            "-o",
            f"{folder}/kernel.so",
        ]
        subprocess.run(["g++", *flags, *files], check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    for launch in (library.launch_transform, library.launch_finish):
        launch.argtypes = [ctypes.c_uint] * 3 + [ctypes.c_void_p] * 2 + [ctypes.c_int] * 4
    assert (library.sample_size(), library.finish_size()) == (SAMPLE.itemsize, FINISH.itemsize)
    return library


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


def make_cupy(devices=2, memory=1 << 30):
    """Return a fresh module. Its `world` has what tests need to observe and to steer."""
    lock, local, numbers = threading.RLock(), threading.local(), itertools.count(16)
    streams, allocations, graveyard = {}, weakref.WeakSet(), []
    world = SimpleNamespace(
        calls=Counter(), contexts=set(), memory=memory, ignore=lambda what, stream: False
    )

    def device():
        return getattr(local, "devices", [0])[-1]

    class Device:
        def __init__(self, number):
            self.number = number

        def __enter__(self):
            local.devices = [*getattr(local, "devices", [0]), self.number]

        def __exit__(self, *_):
            local.devices.pop()
            world.contexts.add(device())  # as selecting a device creates its context

    class Stream:
        def __init__(self, non_blocking=False, ptr=None):
            assert non_blocking or ptr is not None, "a blocking stream would stall the trainer"
            self.ptr, self.device = (next(numbers), device()) if ptr is None else (ptr, None)
            self.work, self.queued, self.finished = deque(), 0, 0
            self.of_worker = ptr is None and not getattr(local, "as_consumer", False)
            streams[self.ptr] = self

        @staticmethod
        def from_external(foreign):
            return streams[foreign.__cuda_stream__()[1]]

        def __enter__(self):
            assert self.device in (None, device())
            local.streams = [*getattr(local, "streams", []), self]

        def __exit__(self, *_):
            local.streams.pop()

        def enqueue(self, work):
            assert self.device in (None, device()), "this thread has another device current"
            with lock:
                self.work.append(work)
                self.queued += 1

        def run_until(self, count):
            with lock:
                while self.finished < count:
                    self.work.popleft()()
                    self.finished += 1

        def wait_event(self, event):
            if not world.ignore("wait", (self, event.stream)):
                self.enqueue(functools.partial(event.stream.run_until, event.count))

        def synchronize(self):
            self.run_until(self.queued)

    Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)

    def current_stream():
        return (getattr(local, "streams", None) or [Stream.null])[-1]

    class Event:
        def __init__(self, block, disable_timing):
            assert block, "a spinning wait would waste a core"

        def record(self, stream):
            assert stream.device in (None, device())
            self.stream, self.count = stream, stream.queued

        @property
        def done(self):
            return self.stream.finished >= self.count or world.ignore("poll", self.stream)

        def synchronize(self):
            world.calls[
                "host waits in " + threading.current_thread().name.rstrip("-0123456789")
            ] += 1
            self.stream.run_until(self.count)

    class PinnedMemory:
        def __init__(self, size):
            self.size, buffer = size, np.full(size, 0xAB, np.uint8)
            self.ptr = buffer.ctypes.data
            graveyard.append(
                buffer
            )  # freeing waits for the device, so queued work may still use it

    def free():
        with lock:
            return world.memory - sum(each.size for each in allocations)

    class Memory(PinnedMemory):
        def __init__(self, size):
            with lock:
                if size > free():
                    raise CUDARuntimeError(2)
                super().__init__(size)
                allocations.add(self)

    def copy_async(target, source, size, kind, stream):
        world.calls["copies"] += 1
        world.calls["bytes up"] += size * (kind == "up")
        streams[stream].enqueue(lambda: ctypes.memmove(target, source, size))

    class RawKernel:
        def __init__(self, source, name, options):
            self.source, self.name = source, name

        def compile(self):
            self.launch = getattr(compile_for_host(self.source), f"launch_{self.name}")

        def __call__(self, grid, block, arguments):
            assert [type(each) for each in arguments] == [np.uint64] * 2 + [np.int32] * 4
            assert current_stream().of_worker
            assert min(grid) > 0
            world.calls["launches"] += 1
            current_stream().enqueue(lambda: self.launch(*grid, *block, *map(int, arguments)))

    class ndarray:  # noqa: N801
        def __init__(self, shape, dtype, memptr):
            self.shape, self.dtype, self.data = shape, np.dtype(dtype), memptr
            self.nbytes = math.prod(shape) * self.dtype.itemsize
            assert not self.nbytes or memptr.ptr + self.nbytes <= memptr.mem.ptr + memptr.mem.size

        def __len__(self):
            return self.shape[0]

        def read_later(self, stream):
            """Queue a read, as a trainer's kernel would, that does not keep this array alive."""
            result, start, size = np.zeros(self.shape, self.dtype), self.data.ptr, self.nbytes
            stream.enqueue(lambda: ctypes.memmove(result.ctypes.data, start, size))
            return result

        def get(self):
            result = self.read_later(current_stream())
            current_stream().synchronize()
            return result

        def __setitem__(self, everything, other):
            copy_async(self.data.ptr, other.data.ptr, self.nbytes, "within", current_stream().ptr)

        __cuda_array_interface__ = property(lambda self: self)

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            return self  # and no ordering, which is all that CuPy gives another stream's writes

    def pointer(memory, offset):
        return SimpleNamespace(mem=memory, ptr=memory.ptr + offset)

    def consumer_stream():
        local.as_consumer = True
        stream, local.as_consumer = Stream(non_blocking=True), False
        return stream

    def run_workers_ahead():
        for stream in list(streams.values()):
            if stream.of_worker:
                stream.synchronize()

    world.consumer_stream, world.run_workers_ahead, world.free = (
        consumer_stream,
        run_workers_ahead,
        free,
    )
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        setDevice=lambda number: setattr(local, "devices", [number]),
        getDeviceCount=lambda: devices,
        memGetInfo=lambda: (free(), world.memory),
        memcpyAsync=copy_async,
        memsetAsync=lambda at, value, size, s: streams[s].enqueue(
            lambda: ctypes.memset(at, value, size)
        ),
        memcpyHostToDevice="up",
        memcpyDeviceToDevice="within",
    )
    cuda = SimpleNamespace(
        **{each.__name__: each for each in (Device, Stream, Event, Memory, PinnedMemory)},
        runtime=runtime,
        get_current_stream=current_stream,
        MemoryPointer=pointer,
        UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(
            ptr=ptr, size=size, owner=owner
        ),
    )
    return SimpleNamespace(cuda=cuda, ndarray=ndarray, RawKernel=RawKernel, world=world)
