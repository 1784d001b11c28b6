"""Streams, events and slots, against a double on which any missing wait gives wrong data."""

import gc
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, DeviceError, Transform
from prefetch.transform.cuda.executor import CudaExecutor
from tests.gpu.double import make_cupy
from tests.support import Memory, eventually, stream

CROP = Transform(crop_size=16, mirror=True)


@pytest.fixture(autouse=True)
def _one_batch_per_job_in_several_slices(monkeypatch):
    monkeypatch.setattr("prefetch.engine.assembly._MOST_STEPS_PER_JOB", 1)
    monkeypatch.setattr("prefetch.engine.assembly._LONGEST_SLICE", 5e-4)
    execute = CudaExecutor.execute  # slow enough that other threads take a share
    monkeypatch.setattr(CudaExecutor, "execute", lambda *a: time.sleep(5e-4) or execute(*a))


@pytest.fixture
def torch_stream(double, monkeypatch):
    """A stream that an imitation of PyTorch reports as its current one."""
    side = double.world.consumer_stream()
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda _: SimpleNamespace(cuda_stream=side.ptr)
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return side


def trains_correctly(double, database, consumer, through_dlpack, lagging):
    """Queue a read of each batch and drop it at once, like a trainer ahead of its GPU."""
    reads = []
    with DataLayer(
        database, 8, CROP, device="cuda", threads=3, parser_threads=2, prefetch=2
    ) as layer:
        for _ in range(40):
            arrays = [
                each.__dlpack__(stream=consumer.ptr or 1) if through_dlpack else each
                for each in layer.forward()
            ]
            reads.append([each.read_later(consumer) for each in arrays])
            del arrays
            double.world.run_workers_ahead() if lagging else consumer.synchronize()
    consumer.synchronize()
    data, labels = (np.concatenate(each) for each in zip(*reads, strict=True))
    expected = stream(database, 8, CROP, steps=40)
    return np.array_equal(data, expected[0]) and np.array_equal(labels, expected[1])


@pytest.mark.parametrize("lagging", [False, True], ids=["eager trainer", "lagging trainer"])
def test_no_stream_reads_too_early_or_is_overwritten(double, database, torch_stream, lagging):
    null, own = double.cuda.Stream.null, double.world.consumer_stream()
    assert trains_correctly(double, database, null, False, lagging)
    assert trains_correctly(double, database, null, True, lagging)
    assert trains_correctly(double, database, torch_stream, True, lagging)
    with own:
        assert trains_correctly(double, database, own, False, lagging)


@pytest.mark.parametrize(
    ("lagging", "ignore"),
    [
        (False, lambda what, s: what == "wait" and not s[0].of_worker),
        (True, lambda what, s: what == "wait" and not s[1].of_worker),
        (False, lambda what, s: what == "wait" and s[0].of_worker and s[1].of_worker),
    ],
    ids=["ready fence", "release fence", "between slices"],
)
def test_the_double_notices_each_missing_wait(double, database, torch_stream, lagging, ignore):
    double.world.ignore = ignore
    # One thread may happen to take every slice of a run, and then has nothing to wait for.
    runs = (trains_correctly(double, database, torch_stream, True, lagging) for _ in range(30))
    assert not all(runs)


def test_the_double_notices_a_pinned_slot_that_is_refilled_too_soon(double, pixels):
    def first_batches():
        with DataLayer(
            Memory(pixels), 1, phase="TEST", device="cuda", threads=1, prefetch=8
        ) as layer:
            held = [layer.forward() for _ in range(8)]
            return np.concatenate([batch.data.get() for batch in held])

    assert np.array_equal(first_batches(), pixels[:8])
    double.world.ignore = lambda what, _: what == "poll"
    assert not np.array_equal(first_batches(), pixels[:8])


def test_abandoned_prefetches_cannot_overwrite_later_batches(double, database):
    expected = stream(database, 8, CROP)[0]
    with DataLayer(database, 8, CROP, device="cuda", threads=4, prefetch=4) as layer:
        for epoch in range(1, 30):
            layer.set_epoch(epoch)
            layer.forward()
            layer.set_epoch(0)
            data, _ = layer.forward()
            data.get()
            double.world.run_workers_ahead()
            assert np.array_equal(data.get(), expected)


def test_the_array_interface_orders_pytorchs_stream_too(double, database, torch_stream):
    with DataLayer(database, 8, CROP, device="cuda") as layer:
        result = layer.forward().data.__cuda_array_interface__.read_later(torch_stream)
        torch_stream.synchronize()
    assert np.array_equal(result, stream(database, 8, CROP)[0])


def test_an_unknown_consumer_gets_a_finished_copy_and_pytorch_none(double, database, torch_stream):
    jax = double.world.consumer_stream()
    with DataLayer(database, 8, CROP, device="cuda") as layer:
        data, _ = layer.forward()
        assert data.__dlpack__(stream=torch_stream.ptr).data.ptr == data.data.ptr
        with pytest.raises(BufferError):
            data.__dlpack__(stream=jax.ptr, copy=False)
        copy = data.__dlpack__(stream=jax.ptr)
        del data
        for _ in range(20):
            layer.forward().data.get()
    result = copy.read_later(jax)
    jax.synchronize()
    assert np.array_equal(result, stream(database, 8, CROP)[0])


def test_held_batches_survive_and_dropped_ones_are_recycled_and_freed(double, database):
    with DataLayer(database, 8, CROP, device="cuda", threads=2, prefetch=2) as layer:
        held = [layer.forward().data for _ in range(10)]
        assert len({layer.forward().data.data.ptr for _ in range(60)}) <= 6
    assert np.array_equal(
        np.concatenate([each.get() for each in held]), stream(database, 8, CROP, steps=10)[0]
    )
    del held, layer
    assert eventually(lambda: gc.collect() >= 0 and double.world.free() == double.world.memory)


def test_a_slice_costs_one_copy_and_one_launch_and_the_consumer_never_waits(
    double, database, monkeypatch
):
    monkeypatch.setattr("prefetch.engine.assembly._LONGEST_SLICE", 1e3)
    with DataLayer(
        database, 50, CROP, device="cuda", threads=1, parser_threads=1, prefetch=2
    ) as layer:
        double.world.calls.clear()
        for _ in range(30):
            layer.forward()
    calls = double.world.calls
    assert 28 <= calls["launches"] <= 32
    assert calls["copies"] <= 2 * 32  # pixels, and labels
    assert calls["bytes up"] < 32 * 50 * (3 * 16 * 16 + 200)  # only the windows
    assert not calls["host waits in MainThread"]


def test_with_a_device_cache_an_epoch_sends_only_plans(double, database):
    with DataLayer(
        database, 50, CROP, device="cuda", device_cache=10**6, precache=True, prefetch=2
    ) as layer:
        assert layer.stats()["cached_records"] == 53
        double.world.calls.clear()
        data = np.concatenate([layer.forward().data.get() for _ in range(10)])
    assert double.world.calls["bytes up"] < 12 * 50 * 200
    assert np.array_equal(data, stream(database, 50, CROP, steps=10)[0])


def test_a_bare_cuda_is_the_local_ranks_gpu(double, database, monkeypatch):
    for name, value in {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    double.cuda.runtime.setDevice(1)
    with DataLayer(
        database, 4, Transform(use_gpu_transform=True), device_cache=9999, precache=True
    ) as layer:
        assert layer.forward().data.get().shape == (4, 3, 20, 23)
        assert layer.stats()["device"] == "cuda:1"
    assert double.world.contexts == {1}
    with pytest.raises(DeviceError, match="no cuda:2: this process sees 2"):
        DataLayer(database, 4, device="cuda:2")


def test_running_out_of_memory_gives_the_sizes_and_can_be_recovered_from(double, database, pixels):
    double.world.memory = 1_000_000
    with pytest.raises(DeviceError, match=r"device_cache needs 2,000,000 bytes, and 1,000,000 of"):
        DataLayer(database, 4, device="cuda", device_cache=2_000_000)
    with DataLayer(database, 20, phase="TEST", device="cuda", threads=1, prefetch=1) as layer:
        held = []
        with pytest.raises(DeviceError, match=r"cuda:0 is out of memory: a batch needs 110,"):
            held.extend(layer.forward() for _ in range(50))
        count = len(held)
        held.clear()
        assert np.array_equal(layer.forward().data.get()[0], pixels[20 * count % 53])


def test_scarce_gpu_memory_holds_the_counts_down(double, database, monkeypatch):
    monkeypatch.setattr("prefetch.machine.usable_cores", lambda ranks=1: 16)
    double.world.memory = 2_000_000
    with DataLayer(database, 53, device="cuda") as layer:
        for _ in range(30):
            layer.forward().data.get()
        stats = layer.stats()
    assert (stats["parser_threads"], stats["threads"], stats["prefetch"]) == (1, 1, 1)
    assert "GPU memory" in stats["tuning"]


def test_what_cannot_use_a_device_cache_is_refused(double, database):
    with pytest.raises(ConfigError, match="needs device"):
        DataLayer(database, 4, device_cache=1000)
    with pytest.raises(ConfigError, match="runs on the CPU"):
        DataLayer(
            database,
            4,
            Transform(random_resized_crop=8, antialias=False),
            device="cuda",
            device_cache=1000,
        )


@pytest.mark.parametrize(
    ("module", "advice"),
    [(None, r"\[cuda12\]"), (make_cupy(devices=0), "nvidia-smi")],
)
def test_without_a_gpu_cuda_is_an_error_and_use_gpu_transform_a_log_line(
    database, monkeypatch, caplog, module, advice
):
    monkeypatch.setitem(sys.modules, "cupy", module)
    with pytest.raises(DeviceError, match=advice):
        DataLayer(database, 4, device="cuda")
    assert isinstance(stream(database, 4, Transform(use_gpu_transform=True))[0], np.ndarray)
    assert "will run on the CPU" in caplog.text
