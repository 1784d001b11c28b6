"""The cache folder: files derived from datasets, which only ever save time."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs

from prefetch.errors import ConfigError
from prefetch.native.jit import Array

log = logging.getLogger("prefetch")

_DEFAULT_CAP = 16 << 30
_KEEP_FREE = 1 << 30  # never take the last of a disk from checkpoints and logs


def folder() -> Path:
    """Return the folder that holds derived files. Its last part is their format's version."""
    root = os.environ.get("PREFETCH_CACHE_DIR") or platformdirs.user_cache_dir("prefetch")
    return Path(root).expanduser() / "derived-1"


def capacity() -> int:
    """Return how many bytes the folder may hold."""
    setting = os.environ.get("PREFETCH_CACHE_BYTES") or str(_DEFAULT_CAP)
    if not setting.isdecimal():
        raise ConfigError(f"PREFETCH_CACHE_BYTES must be a number of bytes, not {setting!r}")
    return int(setting)


def fingerprint(*facts: object) -> str:
    """Return a name that changes whenever one of the facts does."""
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def file_identity(status: os.stat_result) -> tuple[int, ...]:
    """Return the facts that change when a file is replaced or rewritten."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def make_room(size: int, keep: Path) -> bool:
    """Unlink the least recently used files, but not `keep`. Say if `size` more bytes then fit."""
    keep.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    files = []
    for path in keep.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process is evicting too
            status = path.lstat()
            files.append((status.st_mtime_ns, status.st_blocks * 512, path))
    excess = sum(used for _, used, _ in files) + size - capacity()
    others = sorted(file for file in files if file[2] != keep)
    if excess > sum(used for _, used, _ in others):
        return False
    for _, used, path in others:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= used
    return shutil.disk_usage(keep.parent).free - size > _KEEP_FREE


def remembered(name: str, build: Callable[[], Array]) -> Array:
    """Return a flat int64 table from the folder, or build it and try to leave it there."""
    path = folder() / f"{name}.table"
    with contextlib.suppress(OSError, ValueError):
        stored = np.memmap(path, np.int64, "r").view(np.ndarray)
        if stored[0] == _checksum(stored[1:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[1:]
    table = build()
    table.flags.writeable = False  # as when it is mapped, so that kernels are compiled once
    try:
        if make_room(table.nbytes, path):
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial") as partial:
                partial.write(np.int64(_checksum(table)).tobytes())
                partial.write(table.data)
                partial.flush()
                path.unlink(missing_ok=True)
                os.link(partial.name, path)
    except OSError as error:
        log.info("could not keep an index in %s: %s", path.parent, error)
    return table


def _checksum(table: Array) -> int:
    return zlib.crc32(table.data) | len(table) << 32
