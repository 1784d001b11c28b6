"""Writers and readers of one cache folder, stopped at the moments that matter."""

import contextlib
import fcntl
import gzip
import os
import random
import shutil
import socket
import threading
import time
from concurrent import futures
from pathlib import Path

import h5py
import numpy as np
import pytest

from prefetch import background, derived
from prefetch.sources.storage import staging
from tests.sources import writers
from tests.support import stream, switching_anywhere

HALF = b"x" * 5000
WHOLE = 2 * HALF


@pytest.fixture(autouse=True)
def _not_locked_out(monkeypatch):
    monkeypatch.setattr(derived._Slack, "was_locked_out", False)


def stage(contents=lambda: [HALF, HALF]):
    return staging.staged("name", contents, len(WHOLE), lambda _copy: None)


def read(copy):
    return Path(copy.path).read_bytes()


def half_written():
    """Return a function that lets a writer, which has stopped half way, finish."""
    reached, go_on = threading.Event(), threading.Event()

    def contents():
        yield HALF
        reached.set()
        go_on.wait(60)
        yield HALF

    future = background.start(lambda: stage(contents))
    assert reached.wait(20)
    return lambda: go_on.set() or future.result(20)


@contextlib.contextmanager
def locked(path):
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        os.close(descriptor)


def test_a_writer_whose_folder_was_deleted_does_not_publish_its_successors_file():
    finish_first = half_written()
    shutil.rmtree(derived.folder())
    finish_second = half_written()
    assert read(finish_first()) == WHOLE
    assert all(path.read_bytes() == WHOLE for path in derived.folder().glob("*.shard"))
    assert read(finish_second()) == WHOLE


def test_a_writer_that_has_stopped_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(staging, "_SILENT_WRITER_SECONDS", 0.2)
    finish = half_written()
    assert read(background.start(stage).result(20)) == WHOLE
    assert read(finish()) == read(staging.existing("name")) == WHOLE


def test_a_writer_that_is_getting_on_is_waited_for():
    finish, waiter = half_written(), background.start(stage)
    with pytest.raises(futures.TimeoutError):
        waiter.result(0.3)
    assert (finish().is_new, waiter.result(20).is_new) == (True, False)


def test_machines_that_cannot_see_each_others_locks_write_apart(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    finish_first = half_written()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    finish_second = half_written()
    assert len(list(derived.folder().glob("*.partial"))) == 2
    assert read(finish_first()) == read(finish_second()) == WHOLE


def test_no_file_is_renamed_while_the_folder_is_being_added_up(monkeypatch):
    monkeypatch.setattr(derived, "_LOCK_SECONDS", 60)
    finish = half_written()
    with locked(derived.folder()):
        names, writer = sorted(derived.folder().iterdir()), background.start(finish)
        time.sleep(0.3)
        assert sorted(derived.folder().iterdir()) == names
    assert writer.result(20).place.suffix == ".shard"


def test_locks_that_are_never_let_go_cost_only_time(monkeypatch):
    monkeypatch.setattr(derived, "_LOCK_SECONDS", 0.1)
    final = stage().place
    with locked(final), locked(final.parent):
        assert read(background.start(stage).result(20)) == WHOLE


@pytest.mark.parametrize("kind", ["tar", "hdf5"])
def test_a_damaged_copy_that_cannot_be_removed_is_passed_over(tmp_path, pixels, monkeypatch, kind):
    path = tmp_path / "data"
    if kind == "tar":
        path.write_bytes(gzip.compress(writers.shard(map(writers.npy, pixels), [0] * 53, 0, "npy")))
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("data", data=pixels, compression="gzip")
            file["label"] = np.arange(53)
    expected = stream(path, 53)[0]
    (copy,) = derived.folder().glob("*.shard")
    os.truncate(copy, 700)

    def refuse(*_, **__):
        raise PermissionError

    for change in ("unlink", "replace"):  # root is not held to a folder's mode
        monkeypatch.setattr(Path, change, refuse)
    assert np.array_equal(background.start(lambda: stream(path, 53)[0]).result(100), expected)


def test_every_copy_is_whole_while_the_folder_is_deleted_again_and_again():
    chance = random.Random(0)

    def slowly():
        for _ in range(2):
            time.sleep(chance.random() * 0.005)
            yield HALF

    def work():
        for _ in range(40):
            if chance.random() < 0.5:
                shutil.rmtree(derived.folder(), ignore_errors=True)
            assert read(stage(slowly)) == WHOLE
            with contextlib.suppress(FileNotFoundError):
                assert (derived.folder() / "name.shard").read_bytes() == WHOLE

    with switching_anywhere(staging.__file__, 0.02, 0):
        for future in [background.start(work) for _ in range(4)]:
            future.result(100)
