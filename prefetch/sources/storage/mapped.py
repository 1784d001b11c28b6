"""A file that is read through a map, and watched for changes."""

from __future__ import annotations

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from prefetch import derived
from prefetch.errors import SourceError
from prefetch.sources.storage.files import stamp_now, stamp_of


class MappedFile:
    """The bytes of a file. They stay valid if it is removed, or replaced under its name."""

    def __init__(self, path: Path, name: str) -> None:
        self._name, self._descriptor = name, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not status.st_size:
            raise SourceError(f"{name}: the file is empty")
        self._stamp, self.identity = stamp_of(status), derived.file_identity(status)
        self.map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self.data = np.frombuffer(self.map, np.uint8)

    def check(self) -> None:
        """Raise if it has been written to. Touching a page that it lost would raise SIGBUS."""
        if stamp_now(self._descriptor) != self._stamp:
            size = self.map.size()
            change = f"been truncated to {size:,} bytes" if size < len(self.data) else "changed"
            raise SourceError(f"{self._name}: it has {change} since it was opened")
