import gc
import logging
import random
import time

import numpy as np
import pytest

from prefetch import DataLayer, Transform
from prefetch.engine import tuner
from prefetch.engine.sizing import Counts, Fixed, Load, Memory, decide
from tests.support import Memory as InMemory
from tests.support import engine_threads, eventually, stream

MB = 1 << 20
STARVED = Load(read=5, fill=1000, consume=1)


def gpu(free, job=147, thread=10):
    return [Memory("host", 64_000 * MB, 0, 8 * MB), Memory("GPU", free * MB, job * MB, thread * MB)]


@pytest.mark.parametrize(
    ("memories", "cores", "load", "fixed", "counts", "reason"),
    [
        (gpu(40_000), 16, STARVED, Fixed(), (1, 16, 4), "16 usable core"),
        (gpu(40_000), 1, STARVED, Fixed(), (1, 1, 4), "1 usable core"),
        (gpu(40_000), 16, Load(5, 1000, 400), Fixed(), (1, 4, 4), "consumer fed"),
        (gpu(40_000), 16, Load(5, 1000, 9000), Fixed(), (1, 1, 4), "consumer fed"),
        (gpu(40_000), 16, Load(2000, 1000, 500), Fixed(), (6, 3, 8), "consumer fed"),  # a slow disk
        (gpu(40_000), 4, Load(9000, 10, 1), Fixed(), (4, 4, 6), "4 usable core"),
        (gpu(40_000), 8, Load(0, 0, 0), Fixed(), (1, 1, 4), "consumer fed"),
        # Less and less memory. With room for three batches, NVCaffe picks its most threads.
        (gpu(2000), 16, STARVED, Fixed(), (1, 16, 3), "2,000 MB of free GPU memory"),
        (gpu(1300), 16, STARVED, Fixed(), (1, 6, 2), "GPU memory"),
        (gpu(3 * 147), 16, STARVED, Fixed(), (1, 1, 1), "GPU memory"),
        (gpu(0), 16, Load(9000, 1000, 1), Fixed(), (1, 1, 1), "GPU memory"),
        (
            gpu(2600, job=2 * 147, thread=20),
            16,
            STARVED,
            Fixed(),
            (1, 6, 2),
            "GPU memory",
        ),  # 2 layers
        (
            [Memory("host", 1300 * MB, 147 * MB, 10 * MB)],
            16,
            STARVED,
            Fixed(),
            (1, 6, 2),
            "host memory",
        ),
        # What the user fixed stays, and the rest fits around it.
        (gpu(0), 2, STARVED, Fixed(threads=9), (1, 9, 1), "GPU memory"),
        (
            gpu(40_000),
            16,
            STARVED,
            Fixed(parser_threads=3, prefetch=2),
            (3, 16, 2),
            "16 usable core",
        ),
    ],
)
def test_the_decision(memories, cores, load, fixed, counts, reason):
    decided, why = decide(memories, cores, load, fixed)
    assert decided == counts
    assert reason in why


def test_less_memory_never_gives_more_threads_or_uses_more_than_half():
    last = Counts(99, 99, 99)
    for free in range(4000, -1, -7):
        counts, _ = decide(gpu(free), 16, STARVED, Fixed())
        assert 1 <= counts.threads <= last.threads
        assert counts == (1, 1, 1) or (counts.prefetch + 2) * 147 + counts.threads * 10 <= free / 2
        last = counts


@pytest.fixture
def quick_tuning(monkeypatch):
    monkeypatch.setattr(tuner, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr("prefetch.engine.assembly._MOST_STEPS_PER_JOB", 1)
    monkeypatch.setattr("prefetch.machine.usable_cores", lambda ranks=1: 8)


def test_no_batch_is_lost_repeated_or_changed_by_resizing(database, quick_tuning, monkeypatch):
    transform, draw = Transform(crop_size=9, mirror=True), random.Random(0).randint
    expected = stream(database, 7, transform, 600, threads=1, parser_threads=1, prefetch=1)[0]
    monkeypatch.setattr("prefetch.engine.assembly._LONGEST_SLICE", 2e-5)
    monkeypatch.setattr(tuner, "_WINDOWS_REMEMBERED", 1)
    monkeypatch.setattr(
        tuner, "decide", lambda *_: (Counts(draw(1, 4), draw(1, 12), draw(1, 6)), "by lot")
    )
    seen, found = set(), []
    with DataLayer(database, 7, transform) as layer:
        for _ in range(600):
            found.append(layer.forward().data)
            seen.add((stats := layer.stats())["threads"])
        assert eventually(
            lambda: len(engine_threads()) == stats["threads"] + stats["parser_threads"]
        )
    assert len(seen) == 12
    assert np.array_equal(np.concatenate(found), expected)


def test_it_starts_small_grows_for_a_starved_consumer_and_shrinks_for_a_slow_one(
    pixels, quick_tuning, caplog
):
    caplog.set_level(logging.INFO, "prefetch")

    def parsers_after(layer, pause, wanted):
        for _ in range(200):
            layer.forward()
            time.sleep(pause)
            if wanted(count := layer.stats()["parser_threads"]):
                break
        return count

    with DataLayer(InMemory(pixels, before_read=lambda _: time.sleep(0.01)), 4) as layer:
        layer.forward()
        assert [layer.stats()[key] for key in ("parser_threads", "threads", "tuning")] == [
            1,
            1,
            "starting small",
        ]
        assert parsers_after(layer, 0, lambda count: count == 8) == 8
        assert parsers_after(layer, 0.05, lambda count: count == 1) == 1
        assert "consumer fed" in layer.stats()["tuning"]
    assert "memory: 8 parser(s)" in caplog.text


def test_live_layers_share_the_memory(quick_tuning, monkeypatch):
    gc.collect()  # earlier tests' layers
    source = InMemory([np.zeros((1, 512, 512), np.uint8)] * 4)  # 1 MB as floats
    seen = []
    monkeypatch.setattr(tuner, "_MEMORY_SECONDS", 0)
    monkeypatch.setattr(
        tuner, "decide", lambda memories, *_: seen.append(memories[0]) or (Counts(1, 1, 2), "")
    )

    def job_bytes(layer):
        for _ in range(9):
            layer.forward()
        return seen[-1].job_bytes

    with DataLayer(source, 1) as first:
        alone = job_bytes(first)
        with DataLayer(source, 3):
            assert job_bytes(first) - alone == 3 * (MB + 8)
        assert job_bytes(first) == alone
