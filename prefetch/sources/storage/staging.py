"""Plain local copies of remote and compressed shards, in the cache folder.

A copy is written under an exclusive lock, so the ranks of a machine fetch it once, and read under a
shared one, so that no rank evicts it meanwhile.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from prefetch import background, derived

log = logging.getLogger("prefetch")

_BLOCK = 4096


class Copy:
    """An open file. `path` leads to it for as long as this lives, even if it has no name."""

    def __init__(self, descriptor: int, place: Path | None, is_new: bool) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor, self.place, self.is_new = descriptor, place, is_new
        self.path = f"/proc/self/fd/{descriptor}"

    @classmethod
    def unnamed(cls) -> Copy:
        """Return an empty file that vanishes with this object."""
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()), None, is_new=True)

    @property
    def size(self) -> int:
        """The number of bytes in it."""
        return os.fstat(self.descriptor).st_size

    def write(self, chunk: bytes) -> None:
        """Append to it."""
        left = memoryview(chunk)
        while left:
            left = left[os.write(self.descriptor, left) :]

    def discard(self) -> None:
        """Take it out of the cache folder."""
        place, self.place = self.place, None
        if place:
            with contextlib.suppress(OSError):
                place.unlink()


def staged(name: str, contents: Callable[[], Iterable[bytes]], size: int | None) -> Copy:
    """Return the copy that has this name, first writing `contents()` to it if there is none."""
    final = derived.folder() / f"{name}.shard"
    while not (copy := existing(name)):
        try:
            copy = _claimed(final.with_suffix(".partial"))
        except OSError as error:
            log.info("cannot keep shards in %s: %s", final.parent, error)
            copy = Copy.unnamed()
        if copy is None:  # another rank is fetching it
            background.pause(0.1)
        elif copy.place and existing(name):  # another rank has just finished
            copy.discard()
        else:
            return _filled(copy, final, contents(), size)
    return copy


def existing(name: str) -> Copy | None:
    """Return the copy that has this name, if there is one."""
    final = derived.folder() / f"{name}.shard"
    try:
        copy = Copy(os.open(final, os.O_RDONLY), final, is_new=False)
        fcntl.flock(copy.descriptor, fcntl.LOCK_SH)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(copy.descriptor)  # eviction goes by last use
    return copy


def _claimed(partial: Path) -> Copy | None:
    partial.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    copy = Copy(os.open(partial, os.O_RDWR | os.O_CREAT, 0o644), partial, is_new=True)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(copy.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(copy.descriptor), partial.stat()):  # not renamed meanwhile
            os.ftruncate(copy.descriptor, 0)  # a killed process may have left some
            return copy
    return None


def _filled(copy: Copy, final: Path, contents: Iterable[bytes], size: int | None) -> Copy:
    written = reserved = 0
    try:
        for chunk in contents:
            background.check_stop()
            if written + len(chunk) > reserved:
                wanted = max(size or 0, written + len(chunk) + written // 4)
                reserved = _reserve(copy, reserved, wanted)
            copy.write(chunk)
            written += len(chunk)
        os.ftruncate(copy.descriptor, written)
        if copy.place:
            os.fdatasync(copy.descriptor)  # or a power cut could leave zeros under the final name
            with contextlib.suppress(FileNotFoundError):  # the folder is safe to delete
                copy.place = copy.place.replace(final)
            fcntl.flock(copy.descriptor, fcntl.LOCK_SH)
    except BaseException:
        copy.discard()
        raise
    return copy


def _reserve(copy: Copy, reserved: int, wanted: int) -> int:
    more = wanted - reserved

    def claim() -> None:
        os.posix_fallocate(copy.descriptor, reserved, more)

    has_room = False
    with contextlib.suppress(OSError):
        has_room = bool(copy.place and derived.make_room(more + _BLOCK, copy.place, claim))
    if not has_room:
        copy.discard()  # it is needed all the same, but only while it is in use
        if shutil.disk_usage(copy.path).free - more < derived.KEEP_FREE:
            raise OSError(errno.ENOSPC, "the disk of the cache folder (PREFETCH_CACHE_DIR) is full")
    return wanted
