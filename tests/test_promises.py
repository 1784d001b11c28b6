"""The five promises of docs/architecture.md. The fourth is also in sources/test_lmdb.py."""

import gc
import os
import pickle
import random
import threading
import time
import tracemalloc

import numpy as np
import pytest

from prefetch import DataLayer, PrefetchError, RecordError, SourceError, Transform, recipes
from tests.support import (
    Memory,
    encoded_datum,
    engine_threads,
    eventually,
    run_python,
    stream,
    write_lmdb,
)

AUGMENT = Transform(pad=2, crop_size=16, mirror=True, mean_value=100, scale=0.3)


@pytest.mark.parametrize(("threads", "parsers"), [(2, 1), (3, 4), (16, 2)])
def test_threads_and_timing_never_change_a_byte(pixels, jpegs, threads, parsers):
    delays = random.Random(threads)
    for items, transform in ((pixels, AUGMENT), (jpegs, recipes.imagenet_train(48))):
        expected = stream(Memory(items), 7, transform, 30, threads=1, parser_threads=1, prefetch=1)
        jittery = Memory(items, before_read=lambda _: time.sleep(delays.random() / 200))
        found = stream(jittery, 7, transform, 30, threads=threads, parser_threads=parsers)
        assert found[0].tobytes() == expected[0].tobytes()


def test_the_seed_changes_order_and_crops(database):
    for settings in ({}, {"shuffle": False}):
        first, second = (
            stream(database, 20, AUGMENT, seed=seed, **settings)[0] for seed in (0, 2**64 - 1)
        )
        assert not np.array_equal(first, second)


def test_one_operation_does_not_disturb_anothers_draws(database):
    plain = stream(database, 53, Transform(crop_size=16))[0]
    mirrored = stream(database, 53, Transform(crop_size=16, mirror=True))[0]
    flipped = (mirrored != plain).any((1, 2, 3))
    assert 10 < flipped.sum() < 43
    assert np.array_equal(mirrored[flipped], plain[flipped][..., ::-1])


@pytest.mark.parametrize(
    "hold", [lambda data: data, lambda data: data[1:].T, np.from_dlpack, memoryview]
)
def test_whatever_is_held_is_never_overwritten(database, hold):
    with DataLayer(database, 53, AUGMENT) as layer:
        held = [hold(layer.forward().data) for _ in range(3)]
        copies = [np.array(each) for each in held]
        for _ in range(1000):
            layer.forward()
    del layer
    gc.collect()
    assert all(np.array_equal(each, copy) for each, copy in zip(held, copies, strict=True))


def test_blobs_are_recycled_once_dropped():
    with DataLayer(Memory([np.zeros((3, 600, 600), np.uint8)] * 4), 4) as layer:
        addresses = {layer.forward().data.ctypes.data for _ in range(50)}
    assert len(addresses) <= 7


def test_a_failure_is_raised_at_its_own_batch_and_the_layer_goes_on(pixels):
    def break_on_23(indices):
        if 23 in indices:
            raise OSError("the disk hiccuped")

    with DataLayer(Memory(pixels, before_read=break_on_23), 10, phase="TEST") as layer:
        epoch = iter(layer)
        assert [next(epoch).index[0] for _ in range(2)] == [0, 10]
        with pytest.raises(
            RecordError, match=r"memory: record 23 \(key '23'\).*hiccuped"
        ) as caught:
            next(epoch)
        assert [batch.index[0] for batch in epoch] == [30, 40, 50]
        assert layer.forward().index[0] == 0
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_failure_of_the_whole_source_can_be_retried(pixels):
    unplugged = threading.Event()

    def check(indices):
        if unplugged.is_set() and len(indices) > 1:
            raise SourceError("unplugged")

    unplugged.set()
    with DataLayer(Memory(pixels, before_read=check), 10, phase="TEST") as layer:
        with pytest.raises(SourceError, match="unplugged"):
            layer.forward()
        unplugged.clear()
        assert layer.forward().index[0] == 0


def test_a_failure_of_the_source_is_raised_at_its_own_batch(pixels):
    def check(indices):
        if 41 in indices:
            raise SourceError("unplugged")

    delivered = []
    with (
        DataLayer(Memory(pixels, before_read=check), 2, phase="TEST") as layer,
        pytest.raises(SourceError, match="unplugged"),
    ):
        delivered.extend(batch.index[0] for batch in layer)
    assert delivered == list(range(0, 40, 2))


def test_close_and_garbage_collection_stop_the_threads(database):
    stream(database, 4, steps=3)  # `close` does not wait for a kernel to be compiled
    gc.collect()
    assert eventually(lambda: not engine_threads())
    with DataLayer(database, 4, threads=3, parser_threads=2) as layer:
        assert len(engine_threads()) == 5
    assert not engine_threads()
    with pytest.raises(PrefetchError, match="closed"):
        layer.forward()
    batch = next(iter(DataLayer(database, 4)))
    assert eventually(lambda: not engine_threads())
    assert len(batch.keys) == 4


def test_closing_from_another_thread_wakes_the_consumer(pixels):
    gate = threading.Event()
    layer = DataLayer(
        Memory(pixels, before_read=lambda indices: len(indices) == 1 or gate.wait()), 4
    )
    closer = threading.Timer(0.1, layer.close)
    closer.start()
    with pytest.raises(PrefetchError, match="closed"):
        layer.forward()
    gate.set()
    closer.join()


def test_the_interpreter_exits_with_a_layer_at_work(jpeg_database):
    code = """if True:
        import sys, prefetch
        layer = prefetch.DataLayer(sys.argv[1], 24, prefetch.recipes.imagenet_train())
        layer.forward()
    """
    result = run_python(code, jpeg_database)
    assert (result.returncode, result.stderr) == (0, "")


def test_nothing_appears_beside_an_indexed_and_cached_dataset(tmp_path, jpegs):
    path = write_lmdb(tmp_path / "db", map(encoded_datum, jpegs))
    before = (path / "data.mdb").read_bytes()
    stream(path, 8, recipes.imagenet_train(32), steps=9, cache=True)
    assert sorted(tmp_path.rglob("*")) == [path, path / "data.mdb"]
    assert (path / "data.mdb").read_bytes() == before
    assert any(os.scandir(os.environ["PREFETCH_CACHE_DIR"]))


@pytest.mark.parametrize("threads", [1, 16])
def test_memory_is_bounded_by_the_prefetch_depth_whatever_the_threads(threads):
    reads = []
    source = Memory([np.zeros((3, 300, 300), np.uint8)] * 10_000, before_read=reads.append)
    stream(source, 1)  # so that loading kernels is not counted
    batch_bytes = 32 * 3 * 300 * 300 * 4
    tracemalloc.start()
    try:
        with DataLayer(source, 32, threads=threads, parser_threads=threads, prefetch=3) as layer:
            reads.clear()
            for _ in range(20):
                layer.forward()
            time.sleep(0.2)
            peak = tracemalloc.get_traced_memory()[1]
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert sum(map(len, reads)) <= 32 * (20 + 3)
    assert 3 * batch_bytes < peak < 6 * batch_bytes
    assert left < batch_bytes


def test_a_tiny_first_record_does_not_let_large_ones_pile_up():
    items = [np.zeros((1, 2, 2), np.uint8), *[np.zeros((3, 1000, 1000), np.uint8)] * 200]
    stream(Memory(items), 1)
    tracemalloc.start()
    try:
        with DataLayer(Memory(items), 1, shuffle=False, prefetch=2) as layer:
            assert [layer.forward().index[0] for _ in range(20)] == list(range(20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 12e6
