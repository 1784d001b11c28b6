"""A file that is read through a map, and watched for changes."""

from __future__ import annotations

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from prefetch import derived
from prefetch.errors import SourceError
from prefetch.native.jit import Array
from prefetch.sources.storage.files import WORTH_ADVISING, read_ahead, stamp_now, stamp_of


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

    def expect(self, spans: Array) -> None:
        """Start reading some (start, end). Page faults would wait for each, and read around it."""
        if len(spans) and spans[0, 1] - spans[0, 0] >= WORTH_ADVISING // 4:  # spare small records
            read_ahead(self._descriptor, spans)

    def check(self) -> None:
        """Raise if it has been written to. Touching a page that it lost would raise SIGBUS."""
        if stamp_now(self._descriptor) != self._stamp:
            size = self.map.size()
            change = f"been truncated to {size:,} bytes" if size < len(self.data) else "changed"
            raise SourceError(f"{self._name}: it has {change} since it was opened")
