import gc
import gzip
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from prefetch import (
    DataLayer,
    PrefetchError,
    SourceError,
    Transform,
    derived,
    mix,
    open_source,
    recipes,
    tools,
)
from tests.sources import writers
from tests.sources.writers import write
from tests.support import (
    ROOT,
    Memory,
    engine_threads,
    eventually,
    raw_datum,
    run_python,
    stream,
    write_lmdb,
)

KINDS = {
    "lmdb": lambda path, x: (write_lmdb(path, (raw_datum(each) for each in x), subdir=False)),
    "npy": lambda path, x: write(path, writers.npy(x)),
    "tar": lambda path, x: write(path, writers.shard(map(writers.npy, x), [0] * 53, 0, "npy")),
    "tfrecord": lambda path, x: write(
        path, writers.tfrecord(writers.example({"image": writers.npy(each)}) for each in x)
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", ["replaced", "overwritten", "shortened", "removed"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_that_changes_gives_its_old_records_or_an_error(tmp_path, pixels, kind, fault):
    path, other = KINDS[kind](tmp_path / "a", pixels), KINDS[kind](tmp_path / "b", ~pixels)
    os.utime(path, (1, 1))
    with DataLayer(path, 5, on_error="skip", prefetch=1) as layer:
        layer.forward()
        layer._pipeline.wait_for(5, endless=True)  # a map that shrinks under a read is fatal
        {
            "replaced": lambda: other.replace(path),
            "overwritten": lambda: shutil.copyfile(other, path),
            "shortened": lambda: os.truncate(path, 9000),
            "removed": path.unlink,
        }[fault]()
        is_kept = kind in ("lmdb", "npy") and fault in ("replaced", "removed")
        layer.set_epoch(5)
        if is_kept:
            batch = layer.forward()
            assert np.array_equal(batch.data, pixels[batch.index])
        else:
            with pytest.raises(SourceError, match=r"since it was opened|No such file"):
                layer.forward()
    if fault in ("replaced", "overwritten"):
        assert np.array_equal(stream(path, 53, shuffle=False)[0], ~pixels)


@pytest.mark.parametrize("fault", ["full", "unwritable", "vanishing"])
def test_a_troubled_cache_folder_changes_nothing(tmp_path, jpegs, monkeypatch, fault):

    for n in range(4):
        write(tmp_path / f"{n}.tgz", gzip.compress(writers.shard(jpegs[n::4], [n] * 6, 6 * n)))
    run = (f"{tmp_path}/*.tgz", 8, recipes.imagenet_train(16), 12)
    expected, done = stream(*run)[0], threading.Event()
    shutil.rmtree(derived.folder())
    if fault == "full":
        monkeypatch.setenv("PREFETCH_CACHE_BYTES", "0")
    elif fault == "unwritable":
        monkeypatch.setenv("PREFETCH_CACHE_DIR", "/proc/none")

    def sweep():
        while fault == "vanishing" and not done.wait(0.001):
            shutil.rmtree(derived.folder(), ignore_errors=True)

    with ThreadPoolExecutor(4) as pool:  # several layers write to it at once
        sweeper = pool.submit(sweep)
        try:
            assert all(
                np.array_equal(data, expected)
                for data, _ in pool.map(lambda _: stream(*run), range(6))
            )
        finally:
            done.set()
        sweeper.result()


def command(*words):
    arguments = [sys.executable, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGINT, and its children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(arguments, env={**os.environ, "PYTHONPATH": str(ROOT)}, **pipes)
    signal.signal(signal.SIGINT, before)
    return process


@pytest.fixture
def long_list(tmp_path, jpegs):
    for number, data in enumerate(jpegs):
        write(tmp_path / f"in/{number}.jpg", data)
    return write(
        tmp_path / "in/list.txt", b"".join(b"%d.jpg 1\n" % (n % 24) for n in range(200_000))
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_convert_that_is_killed_leaves_no_database(tmp_path, long_list, number):
    process = command("-m", "prefetch", "convert", long_list, tmp_path / "db")
    assert eventually(lambda: any(tmp_path.glob(".db.*/database/data.mdb")), 100)
    process.send_signal(number)
    process.communicate(timeout=20)
    assert not (tmp_path / "db").exists()
    assert number == signal.SIGKILL or [path.name for path in tmp_path.iterdir()] == ["in"]
    assert tools.convert(open_source(long_list)[:5], tmp_path / "db").written == 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["db", "in"]


def test_an_index_whose_builder_was_killed_changes_no_pixel(long_list):
    process = command("-m", "prefetch", "index", long_list)
    assert eventually(
        lambda: any(p.stat().st_size > 1_700_000 for p in derived.folder().glob("*.seek")), 100
    )
    process.kill()
    process.communicate()
    runs = [
        stream(long_list, 64, recipes.imagenet_train(16), 9, shuffle=False, seek_index=x)[0]
        for x in (True, False)
    ]
    assert np.array_equal(*runs)


STALLED = """
import sys, time, numpy, prefetch
prefetch.background._PATIENT_SECONDS = 999
class Stuck:
    __len__ = lambda self: 999
    def __getitem__(self, index):
        if index == 500:
            print("stuck", flush=True)
            time.sleep(999)
        return numpy.zeros((4, 4))
if sys.argv[1] == "check":
    import prefetch.tools
    prefetch.tools.check(Stuck())
with prefetch.DataLayer(Stuck(), 8, phase="TEST") as layer:
    list(layer)
"""


@pytest.mark.parametrize("what", ["layer", "check"])
def test_ctrl_c_does_not_wait_for_a_stuck_read(what):
    process = command("-c", STALLED, what)
    assert process.stdout.readline() == "stuck\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def test_an_interrupt_at_any_moment_leaves_the_layer_usable(database, pixels):
    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    armed, count, rng = [], 0, np.random.default_rng(0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    expected = stream(database, 53, steps=40)[1]
    try:
        for _ in range(60):
            with DataLayer(database, 2) as layer:
                try:
                    armed.append(True)
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.004))
                    for _ in range(1000):
                        layer.forward()
                    armed.clear()
                except KeyboardInterrupt:
                    count += 1
                signal.setitimer(signal.ITIMER_REAL, 0)
                state, batch = layer.state_dict(), layer.forward()
                assert np.array_equal(
                    batch.index, expected[53 * state["epoch"] + state["position"] :][:2]
                )
                assert np.array_equal(batch.data, pixels[batch.index])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert count > 10
    assert eventually(lambda: gc.collect() is None or not engine_threads())


def test_a_stall_is_reported_with_its_stage_and_record(pixels, monkeypatch, caplog):
    monkeypatch.setenv("PREFETCH_STALL_SECONDS", "1")

    def until_reported(words):
        eventually(lambda: words in caplog.text)

    def function(image, _):
        if np.array_equal(image[..., 0], pixels[7, 0]):
            until_reported("transforming record 7 (key '7')")
        return image

    class Slow(list):
        def __getitem__(self, index):
            if index == 0:
                until_reported("reading record 0 (key '0')")
            return pixels[index]

    slow = Memory(
        pixels, before_read=lambda indices: 9 in indices and until_reported("record 8 (key '8'), 9")
    )
    stream(slow, 4, Transform(function=function), 3, phase="TEST", prefetch=1)
    stream(Slow(pixels), 4, phase="TEST", label=False)
    for words in (
        "transforming record 7 (key '7')",
        "reading record 8 (key '8'), 9",
        "reading record 0 (key '0')",
    ):
        assert words in caplog.text


def test_closing_from_another_thread_ends_the_consumers_wait(pixels):
    release = threading.Event()
    layer = DataLayer(
        Memory(pixels, before_read=lambda indices: 9 in indices and release.wait(20)),
        4,
        phase="TEST",
    )
    closer = threading.Timer(0.2, layer.close)
    closer.start()
    with pytest.raises(PrefetchError, match="closed"):
        list(layer)
    release.set()
    closer.join()


ELSEWHERE = """
import multiprocessing, sys, numpy, prefetch
def report(layer, out):
    out.put([layer.forward().data for _ in range(40)])
    layer.close()
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        for source in (sys.argv[1], list(prefetch.open_source(sys.argv[1]))):
            layer = prefetch.DataLayer(source, 4, prefetch.recipes.imagenet_train(16), cache=True)
            layer.forward()
            context = multiprocessing.get_context(method)
            out = context.Queue()
            child = context.Process(target=report, args=(layer, out))
            child.start()
            assert numpy.array_equal([layer.forward().data for _ in range(40)], out.get())
            child.join()
            assert child.exitcode == 0
"""


def test_a_layer_goes_on_in_a_forked_or_spawned_process(jpeg_database, tmp_path):
    process = command(write(tmp_path / "main.py", ELSEWHERE.encode()), jpeg_database)
    assert (process.communicate(timeout=200)[1], process.returncode) == ("", 0)


def test_views_and_arrays_can_be_pickled_and_a_changed_file_is_noticed(tmp_path, database, pixels):
    source = mix(
        [open_source(database).select(labels=range(9)).rename(img="image"), (pixels, np.arange(53))]
    ).shuffle()
    data, state = stream(source, 30)[0], pickle.dumps(source)
    code = "import pickle, sys, zlib; from tests.support import stream\n"
    code += "print(zlib.crc32(stream(pickle.load(open(sys.argv[1], 'rb')), 30)[0]))"
    assert run_python(code, write(tmp_path / "state", state)).stdout == f"{zlib.crc32(data)}\n"
    state = pickle.dumps(open_source(write(tmp_path / "a.npy", writers.npy(pixels))))
    write(tmp_path / "a.npy", writers.npy(~pixels))
    with pytest.raises(SourceError, match="changed since it was pickled"):
        pickle.loads(state)
