"""Memory that a machine's ranks share, and that goes when the last of them does, even if killed."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import weakref
from pathlib import Path

from prefetch import derived

_CLOSE_ON_EXEC = 1


def private_memory(size: int) -> mmap.mmap:
    """Return zeroed memory whose pages are claimed only as they are touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _memfd(name: str) -> int:
    """Conda's builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def shared_memory(name: str, size: int) -> mmap.mmap:
    """Join the memory of this name, whatever its size, or create it; else raise OSError.

    It is a memfd, which unlike /dev/shm has no small limit in containers and cannot be left
    behind. Its creator publishes a link to its own descriptor in the cache folder.
    """
    link = derived.folder() / f"{derived.fingerprint(name, socket.gethostname())}.memory"
    link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    for _ in range(3):
        with contextlib.ExitStack() as cleanup:
            descriptor = _memfd(name)
            cleanup.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
                memory = mmap.mmap(descriptor, 0)
                weakref.finalize(memory, cleanup.pop_all().close)
                return memory
        # Process and descriptor numbers get reused, so pin what the link leads to, and look at it.
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, pinned := os.open(link, os.O_PATH))
            target = Path(f"/proc/self/fd/{pinned}")
            if str(target.readlink()) == f"/memfd:{name} (deleted)":
                with target.open("r+b") as file:
                    return mmap.mmap(file.fileno(), 0)
        link.unlink(missing_ok=True)
    raise OSError("the other ranks' memory cannot be reached")
