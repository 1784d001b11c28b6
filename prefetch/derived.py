"""The cache folder: files derived from datasets, which only ever save time."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from prefetch import limits
from prefetch.background import Result
from prefetch.locks import ProcessLock
from prefetch.native.jit import Array

log = logging.getLogger("prefetch")

KEEP_FREE = 1 << 30  # never take the last of a disk from checkpoints and logs
_SMALLEST_MAPPED = 4 << 20  # a map holds a descriptor, and a dataset may have a table per shard
_SHARE_OF_SLACK, _SLACK_SECONDS = 64, 1.0
_LOCK_SECONDS = 5.0


def folder() -> Path:
    """Return the folder that holds derived files. Its last part is their format's version."""
    root = os.environ.get("PREFETCH_CACHE_DIR") or platformdirs.user_cache_dir("prefetch")
    return Path(root).expanduser() / "derived-1"


def fingerprint(*facts: object) -> str:
    """Return a name that changes whenever one of the facts does."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def digest(array: Array) -> str:
    """Return what stands for an array in a fingerprint."""
    return hashlib.blake2b(np.ascontiguousarray(array).tobytes(), digest_size=16).hexdigest()


def file_identity(status: os.stat_result) -> tuple[int, ...]:
    """Return the facts that change when a file is replaced or rewritten."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Slack:
    """Room that was seen to be free just now, which spares listing a large folder for each file."""

    lock = ProcessLock()
    place: tuple[Path, int] | None = None
    size, until = 0, 0.0
    was_locked_out = False


def make_room(size: int, keep: Path, claim: Callable[[], object] = lambda: None) -> bool:
    """Unlink the least recently used files, and say if `size` more bytes then fit.

    Files that are locked stay, and so does `keep`. `claim` is called if they do fit, before any
    other thread or process can count on the same room.
    """
    keep.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    place = keep.parent, limits.CACHE_BYTES.value

    def attempt() -> bool:
        if _Slack.place != place or size > _Slack.size or time.monotonic() > _Slack.until:
            spare = _evict(size, keep)
            if spare < 0:
                return False
            _Slack.place, _Slack.size = place, size + spare // _SHARE_OF_SLACK
            _Slack.until = time.monotonic() + _SLACK_SECONDS
        _Slack.size -= size
        claim()
        return True

    return run_locked(keep.parent, attempt)


def run_locked(parent: Path, work: Callable[[], Result]) -> Result:
    """Do something while nobody else adds up a folder's files, or renames one."""

    def run() -> Result:
        guard = os.open(parent, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network disks cannot lock a folder
                seconds = 0 if _Slack.was_locked_out else _LOCK_SECONDS
                _Slack.was_locked_out = not _lock(guard, seconds)
            return work()
        finally:
            with contextlib.suppress(OSError):  # closing is not enough if a child has inherited it
                fcntl.flock(guard, fcntl.LOCK_UN)
            os.close(guard)

    return _Slack.lock.run(run)


def _lock(descriptor: int, seconds: float) -> bool:
    """Try for a while. The holder may be suspended, and passing the cap a little beats hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)


def _evict(size: int, keep: Path) -> int:
    """Try to free `size` bytes, and return how many more than that are free."""
    files = []
    for path in keep.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            files.append((status.st_mtime_ns, status.st_blocks * 512, path))
    spare = limits.CACHE_BYTES.value - sum(used for _, used, _ in files) - size
    spare = min(spare, shutil.disk_usage(keep.parent).free - KEEP_FREE - size)
    others = sorted(file for file in files if file[2] != keep)
    if spare + sum(used for _, used, _ in others) >= 0:
        for _, used, path in others:
            if spare >= 0:
                break
            with contextlib.suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                spare += used
    return spare


def recall(name: str) -> Array | None:
    """Return a flat int64 table from the folder, if it is there and whole."""
    path = folder() / f"{name}.table"
    with contextlib.suppress(OSError, ValueError, IndexError):
        if path.stat().st_size < _SMALLEST_MAPPED:
            stored = np.frombuffer(path.read_bytes(), np.int64)
        else:
            stored = np.memmap(path, np.int64, "r").view(np.ndarray)
        if stored[0] == _checksum(stored[1:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[1:]
    return None


def remember(name: str, table: Array) -> None:
    """Try to leave a flat int64 table in the folder."""
    path = folder() / f"{name}.table"

    def write() -> None:
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial") as partial:
            partial.write(np.int64(_checksum(table)).tobytes())
            partial.write(table.data)
            partial.flush()
            path.unlink(missing_ok=True)
            os.link(partial.name, path)

    try:
        make_room(table.nbytes + 4096, path, write)
    except OSError as error:
        log.info("could not keep an index in %s: %s", path.parent, error)


def remembered(name: str, build: Callable[[], Array]) -> Array:
    """Return a flat int64 table from the folder, or build it and try to leave it there."""
    table = recall(name)
    if table is None:
        table = build()
        table.flags.writeable = False  # as when it is recalled, so that kernels are compiled once
        remember(name, table)
    return table


def _checksum(table: Array) -> int:
    return zlib.crc32(table.data) | len(table) << 32
