"""What several tools need."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefetch import checks, machine

PathLike = str | os.PathLike[str]

_MARK = "prefetch-is-writing"


def thread_count(threads: Any) -> int:
    """Return the number of threads that was asked for, by default one for each usable core."""
    if threads is None:
        return machine.usable_cores()
    return checks.whole_number("threads", threads, 1, 1024)


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[str]:
    """Lend a hidden folder in which to finish `target`, and remove any that a killed run left."""
    prefix = f".{target.name}."
    for mark in target.parent.glob(f"{glob.escape(prefix)}*.partial/{_MARK}"):
        with contextlib.suppress(OSError), mark.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.read() == socket.gethostname():  # a lock may not reach other machines
                shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(".partial", prefix, target.parent) as scratch,
        Path(scratch, _MARK).open("w") as file,
    ):
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            print(socket.gethostname(), end="", file=file, flush=True)
        yield scratch
