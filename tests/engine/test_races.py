"""Threads change over between any two instructions here, so that rare races become common."""

import inspect
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import prefetch
from prefetch import DataLayer, PrefetchError, Transform, background
from prefetch.engine import pipeline, tuner, workers
from prefetch.engine.job import Job
from prefetch.engine.sizing import Counts
from tests.support import (
    Memory,
    engine_threads,
    eventually,
    photo,
    save_image,
    stream,
    switching_anywhere,
)


class Tally:
    """Stands in for a transformer, and notes the rows that it is given."""

    def __call__(self, job, rows):
        job.steps.append(rows.start)

    def finish(self):
        pass


def submit(team):
    team.submit(job := Job(None, 1, None, endless=True, pad=False, urgent=False))
    return job


def test_each_slice_is_filled_once_while_threads_come_and_go():
    draw, slices = random.Random(0).randint, [slice(row, row + 1) for row in range(12)]
    with switching_anywhere(workers.__file__, 0.05, 0):
        team = workers.Workers("rows", lambda job: slices, Tally, lambda: None)
        team.resize(1, 1)
        for _ in range(40):
            jobs = [submit(team) for _ in range(3)]
            team.resize(draw(1, 3), 1)
            team.resize(draw(1, 3), draw(2, 8))
            for job in jobs:
                assert job.signal.acquire(timeout=20), job.error
                assert (job.error, sorted(job.steps)) == (None, list(range(12)))
        team.join()
    assert eventually(lambda: not engine_threads())


@pytest.mark.parametrize("step", ["read_clock", "report_work"])
def test_a_fault_in_the_engine_itself_reaches_the_consumer(pixels, monkeypatch, step):
    def fail(*_):
        raise MemoryError(step)

    with DataLayer(Memory(pixels), 4) as layer:
        layer.forward()
        with monkeypatch.context() as patch:
            patch.setattr(workers.gil, step, fail)
            layer.set_epoch(5)
            with pytest.raises(MemoryError, match=step):
                layer.forward()
        assert len(layer.forward().data) == 4


@pytest.mark.parametrize(("seed", "cache"), [(0, False), (1, True), (2, 300_000)])
def test_a_whole_layer_gives_the_same_batches(seed, cache):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    files = [b"bad" if n % 13 == 5 else save_image(photo(rng, 160, 200)) for n in range(30)]
    transform, settings = Transform(random_resized_crop=24, mirror=True), {"on_error": "skip"}
    expected = stream(Memory(files), 7, transform, 30, threads=1, **settings)[0]
    source, found = Memory(files, fingerprint=f"races {seed}"), []
    with (
        switching_anywhere(prefetch.__path__[0], 0.003, seed),
        DataLayer(source, 7, transform, cache=cache, threads=2, **settings) as layer,
    ):
        layer._pipeline._assembler._batch_bytes = 1 << 24  # many short jobs
        for _ in range(30):
            layer._pipeline._tuner.counts = Counts(*(chance.randint(1, n) for n in (4, 8, 4)))
            found.append(layer.forward().data.copy())
    assert np.array_equal(np.concatenate(found), expected)


def test_layers_on_different_threads_do_not_trip_each_other(pixels, monkeypatch):
    monkeypatch.setattr(tuner, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(tuner, "_MEMORY_SECONDS", 0)  # each review looks at all live layers
    monkeypatch.setattr("prefetch.engine.assembly._MOST_STEPS_PER_JOB", 1)
    expected = stream(Memory(pixels), 4, steps=8)[0]
    paths = tuner.__file__, background.__file__, inspect.getfile(weakref.WeakSet)
    with switching_anywhere(paths, 0.03, 0), ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(stream, Memory(pixels), 4, steps=8, cache=True) for _ in range(40)]
        assert all(np.array_equal(run.result()[0], expected) for run in runs)


def test_closing_under_a_busy_consumer_gives_the_named_error(pixels, monkeypatch):
    monkeypatch.setattr("prefetch.engine.assembly._MOST_STEPS_PER_JOB", 1)
    chance = random.Random(0)
    with switching_anywhere(pipeline.__file__, 0.05, 0):
        for _ in range(40):
            layer = DataLayer(Memory(pixels), 4, dtype="uint8")
            closing = background.start(
                lambda x=layer: time.sleep(chance.random() / 50) or x.close()
            )
            batches = iter(layer.forward, None)
            with pytest.raises(PrefetchError, match="closed"):
                assert all(np.array_equal(each.data, pixels[each.index]) for each in batches)
            closing.result(60)
