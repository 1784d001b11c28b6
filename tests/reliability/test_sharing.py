"""What layers, threads and processes have in common without meaning to."""

import gc
import pickle
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from prefetch import DataLayer, background, open_source
from prefetch.transform.shared_memory import shared_memory
from tests.support import Memory, run_python, stream


class Seeking:
    """Like a dataset with one open file."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.at = index
        time.sleep(0.0002)
        return np.full((4, 4), self.at, np.uint8), index


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x),
        lambda x: (Wrapper(x), Wrapper(Wrapper(x))),
        lambda x: pickle.loads(pickle.dumps((x, open_source(x)))),
    ],
    ids=["itself", "wrapped", "pickled"],
)
def test_layers_over_one_object_take_turns(pair):
    first, second = pair(Seeking())
    with DataLayer(first, 8) as train, DataLayer(second, 8, phase="TEST") as test:
        for layer in (train, test) * 10:
            data, labels = layer.forward()
            assert np.array_equal(data[:, 0, 0, 0], labels)


def test_ctrl_c_never_leaves_an_object_locked():
    gc.collect()  # so that no interrupt lands in the finaliser of an earlier layer
    source = open_source([(np.zeros((4, 4), np.uint8), 0)] * 100)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for seconds in np.linspace(0.001, 0.002, 100):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                for _ in range(10_000):
                    source.read_sample(0)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                assert background.start(lambda: source.read_sample(0)).result(20)["label"] == 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_slow_view_does_not_hold_up_an_unrelated_one(pixels):
    entered, release = threading.Event(), threading.Event()
    source = open_source((pixels, np.arange(53)))
    slow = background.start(lambda: len(source.select(lambda _: entered.set() or release.wait())))
    assert entered.wait(60)
    try:
        assert background.start(lambda: len(source.select(lambda _: True))).result(20) == 53
    finally:
        release.set()
    assert slow.result(20) == 53


def test_parsers_stay_clear_of_the_progress_bars_lock(pixels, monkeypatch):
    monkeypatch.delattr("prefetch.progress._Bar")
    assert len(stream(Memory(pixels), 4, label=lambda sample: sample["label"] + 1)[0]) == 4


def test_a_reused_descriptor_is_not_taken_for_shared_memory(tmp_path, monkeypatch):
    (dataset := tmp_path / "dataset").write_bytes(b"data" * 1024)
    owner, files, really_open = [shared_memory("name", 4096)], [], Path.open

    def open_late(path, *arguments):
        owner.clear()
        files.extend(really_open(dataset, "rb") for _ in range(3))
        return really_open(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_late)
        shared_memory("name", 4096)[:4] = b"oops"
    for file in files:
        file.close()
    assert files
    assert dataset.read_bytes() == b"data" * 1024


FORK_IN_IMPORT = """
import faulthandler, io, os, sys, threading, time, PIL.Image, prefetch
prefetch.forks._PATIENT_SECONDS = 100
importing = threading.Event()
class Slow:
    def find_spec(self, name, *_):
        if name == "cv2.version" and not importing.is_set():
            importing.set()
            time.sleep(0.5)
sys.meta_path.insert(0, Slow())
PIL.Image.new("RGB", (9, 9)).save(file := io.BytesIO(), "BMP")
layer = prefetch.DataLayer([(file.getvalue(), 0)] * 8, 4)
assert importing.wait(100)
if not os.fork():
    faulthandler.dump_traceback_later(100, exit=True)
    os._exit(len(layer.forward().data))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_waits_for_a_workers_import():
    result = run_python(FORK_IN_IMPORT)
    assert result.stdout == "4\n", result.stderr


FORK_IN_LOCK = """
import faulthandler, os, sys, threading, time, numpy, prefetch
prefetch.forks._PATIENT_SECONDS = float(sys.argv[1])
lock, inside, parent = threading.Lock(), threading.Event(), os.getpid()
def function(image, _):
    with lock:
        if os.getpid() == parent and "prefetch" in threading.current_thread().name:
            inside.set()
            time.sleep(float(sys.argv[2]))
    return image
transform = prefetch.Transform(function=function)
layer = prefetch.DataLayer(numpy.zeros((8, 3, 999, 999), "u1"), 1, transform, threads=1)
assert inside.wait(100)
if not os.fork():
    faulthandler.dump_traceback_later(60, exit=True)
    os._exit(4 if lock.locked() else 2 + len(layer.forward().data))
print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(("patience", "work", "status"), [(100, 0.3, 3), (0.1, 999, 4)])
def test_a_fork_waits_for_a_workers_slice_unless_it_is_stuck(patience, work, status):
    result = run_python(FORK_IN_LOCK, patience, work)
    assert result.stdout == f"{status}\n", result.stderr


KERNEL = """
import sys, numpy
from prefetch.tools.mean import _add_rows
for dtype in sys.argv[1:]:
    _add_rows(numpy.full((2, 4), 3, dtype), total := numpy.zeros(4))
    assert total.tolist() == [6] * 4
print(len(_add_rows.stats.cache_hits))
"""


def test_kernels_on_disk_are_reused_only_if_they_are_the_right_ones_and_whole(tmp_path):
    def reused(*dtypes, code=KERNEL):
        result = run_python(code, *dtypes, NUMBA_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert (reused("uint8", "float32"), reused("float32", "uint8")) == (0, 2)
    first, second = tmp_path.rglob("*.nbc")
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-100])
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    assert reused("uint8", "float32", code=full_disk + KERNEL) == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted([first, second])
