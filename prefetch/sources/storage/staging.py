"""Plain local copies of remote and compressed shards, in the cache folder.

A copy is written under an exclusive lock, so the ranks of a machine fetch it once, and read under a
shared one, so that no rank evicts it meanwhile. The locks only save time: the folder may be deleted
at any moment, and whoever holds one may be suspended, so nobody blocks on them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
import secrets
import shutil
import socket
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from prefetch import background, derived
from prefetch.errors import SourceError

log = logging.getLogger("prefetch")

_BLOCK = 4096
_SILENT_WRITER_SECONDS = 30.0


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

    def is_in_place(self) -> bool:
        """Say whether its name in the cache folder still leads to it."""
        return bool(self.place and os.path.samestat(os.fstat(self.descriptor), self.place.stat()))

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


def staged(
    name: str, contents: Callable[[], Iterable[bytes]], size: int | None,
    check: Callable[[Copy], None], *, reuse: bool = True,
) -> Copy:  # fmt: skip
    """Return the copy that has this name, first writing `contents()` to it if there is none.

    `check` raises SourceError for an unsound copy. If that is an old one, it is written again.
    """
    final = derived.folder() / f"{name}.shard"
    # On a network disk, a lock may not reach other machines.
    partial = final.with_suffix(f".{derived.fingerprint(socket.gethostname())}.partial")
    copy = _found_or_claimed(partial, lambda: existing(name) if reuse else None)
    if copy.is_new:
        _fill(copy, final, contents, size)
    try:
        check(copy)
    except SourceError:
        copy.discard()
        if copy.is_new:
            raise
        return staged(name, contents, size, check, reuse=False)
    return copy


def existing(name: str) -> Copy | None:
    """Return the copy that has this name, if there is one and it is not being evicted."""
    final = derived.folder() / f"{name}.shard"
    try:
        copy = Copy(os.open(final, os.O_RDONLY), final, is_new=False)
        fcntl.flock(copy.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(copy.descriptor)  # eviction goes by last use
    return copy


def _found_or_claimed(partial: Path, find: Callable[[], Copy | None]) -> Copy:
    """Return a finished copy, or an empty one to fill. Wait while another rank is writing it."""
    last_write, noticed = None, 0.0
    while not (found := find()):
        try:
            if claimed := _claimed(partial):
                if found := find():  # another rank has just finished
                    claimed.discard()
                return found or claimed
            with contextlib.suppress(FileNotFoundError):
                if (written := partial.stat().st_mtime_ns) != last_write:
                    last_write, noticed = written, time.monotonic()
                elif time.monotonic() - noticed > _SILENT_WRITER_SECONDS:
                    partial.unlink()
        except OSError as error:
            log.info("cannot keep shards in %s: %s", partial.parent, error)
            return Copy.unnamed()
        background.pause(0.1)
    return found


def _claimed(partial: Path) -> Copy | None:
    partial.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    copy = Copy(os.open(partial, os.O_RDWR | os.O_CREAT, 0o644), partial, is_new=True)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(copy.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if copy.is_in_place():  # not renamed meanwhile
            os.ftruncate(copy.descriptor, 0)  # a killed process may have left some
            return copy
    return None


def _fill(
    copy: Copy, final: Path, contents: Callable[[], Iterable[bytes]], size: int | None
) -> None:
    written = reserved = 0
    try:
        for chunk in contents():
            background.check_stop()
            if written + len(chunk) > reserved:
                wanted = max(size or 0, written + len(chunk) + written // 4)
                reserved = _reserve(copy, reserved, wanted)
            copy.write(chunk)
            written += len(chunk)
        os.ftruncate(copy.descriptor, written)
        _publish(copy, final)
    except BaseException:
        copy.discard()
        raise


def _publish(copy: Copy, final: Path) -> None:
    if not (claimed := copy.place):
        return

    def rename() -> None:
        # The claimed name may by now be another writer's unfinished file. Only under a name that
        # nobody else uses can it be told for sure.
        copy.place = claimed.replace(final.with_name(f"{secrets.token_hex(16)}.partial"))
        if copy.is_in_place():
            fcntl.flock(copy.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            copy.place = copy.place.replace(final)

    os.fdatasync(copy.descriptor)  # or a power cut could leave zeros under the final name
    with contextlib.suppress(OSError):
        derived.run_locked(final.parent, rename)  # or eviction could miss it, and pass the cap
    if copy.place != final:
        copy.discard()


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
