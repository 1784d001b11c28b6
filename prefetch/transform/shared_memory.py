"""Memory that a machine's ranks share, and that goes when the last of them does, even if killed."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import weakref

from prefetch import derived


def private_memory(size: int) -> mmap.mmap:
    """Return zeroed memory whose pages are claimed only as they are touched."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def shared_memory(name: str, size: int) -> mmap.mmap:
    """Join the memory of this name, whatever its size, or create it; else raise OSError.

    It is a memfd, which unlike /dev/shm has no small limit in containers and cannot be left
    behind. Its creator publishes a link to its own descriptor in the cache folder.
    """
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no memfd")
    link = derived.folder() / f"{derived.fingerprint(name, socket.gethostname())}.memory"
    link.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    for _ in range(3):
        with contextlib.ExitStack() as cleanup:
            descriptor = os.memfd_create(name)
            cleanup.callback(os.close, descriptor)
            os.ftruncate(descriptor, size)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
                memory = mmap.mmap(descriptor, 0)
                weakref.finalize(memory, cleanup.pop_all().close)
                return memory
        # Process and descriptor numbers get reused, so look at what the link leads to.
        with contextlib.suppress(OSError):
            if str(link.readlink().readlink()) == f"/memfd:{name} (deleted)":
                with link.open("r+b") as file:
                    return mmap.mmap(file.fileno(), 0)
        link.unlink(missing_ok=True)
    raise OSError("the other ranks' memory cannot be reached")
