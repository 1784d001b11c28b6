"""The seek index: for each JPEG, that its scan is sound and where a walk of it passed.

The file starts with a slot for each record (offset * 2**24 + size; 0 if empty), and entries are
appended to it by any number of processes, with no lock. Nothing in it is trusted: an entry counts
only if its own checksum and the JPEG's both match. It is read with `pread` rather than mapped, so
an entry cannot change after its check, and a file that shrinks cannot raise SIGBUS.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from pathlib import Path

import numpy as np

from prefetch import derived, limits
from prefetch.native import libc
from prefetch.native.checksum import checksum
from prefetch.native.jit import Array, Row, helper, inlined, kernel, start_of, view

log = logging.getLogger("prefetch")

# An entry is int64s: these fields, then the checkpoints.
CHECKSUM, JPEG_CHECKSUM, VERDICT, SCAN_END, FIELDS = range(5)
SMALLEST_JPEG = 4096  # a smaller one is walked as quickly as it is looked up
_JPEG_BYTES_PER_CHECKPOINT = 200  # so that checkpoints take 4% of its size
_SIZE_BITS = 24
_ROOM_STEP = 16 << 20

# For each image of a slice: what its slot held, and the entry to add, if any.
ADDITION = np.dtype([(name, "i8") for name in ("record", "slot", "address", "size")])


class SeekIndex:
    """The index file of one dataset. If it cannot be read or grown, JPEGs are walked again."""

    def __init__(self, fingerprint: str, records: int) -> None:
        self.path: Path = derived.folder() / f"{fingerprint}.seek"
        self._slot_bytes = 8 * records
        self._lock = threading.Lock()
        self._room = 0
        self._appender = -1
        self.writable = True
        self.descriptor = -1
        if os.access(self.path, os.R_OK):
            self._use_existing()

    def add(self, additions: Array, size: int) -> None:
        """Store new entries, of `size` bytes in all, unless another thread or process just has."""
        with self._lock:
            if not self.writable:
                return
            try:
                if size > self._room:
                    self._make_room(size)
                self._room -= size
                if not _append_entries(
                    self.descriptor, self._appender, additions, np.zeros(1, np.int64)
                ):
                    raise OSError("a write failed")
            except OSError as error:
                self.writable = False
                log.warning("JPEG decoding will be slower: cannot extend %s: %s", self.path, error)

    def _use_existing(self) -> None:
        try:
            self.descriptor = self._open(os.O_RDONLY)
            os.utime(self.path)  # eviction goes by last use
        except OSError as error:
            log.debug("%s: %s", self.path, error)

    def _make_room(self, size: int) -> None:
        room = max(size, min(_ROOM_STEP, limits.CACHE_BYTES.value // 64))
        slots = 0 if self.path.exists() else self._slot_bytes
        if not derived.make_room(room + slots, self.path):
            raise OSError("the disk or the cache folder (PREFETCH_CACHE_BYTES) is full")
        if self._appender < 0:
            self.descriptor = self._open(os.O_RDWR | os.O_CREAT)
            self._appender = self._open(os.O_WRONLY | os.O_APPEND)
            os.pwrite(self.descriptor, b"\0", self._slot_bytes)  # entries go after this byte
        self._room = room

    def _open(self, flags: int) -> int:
        descriptor = os.open(self.path, flags, 0o644)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor


@inlined
def spacing_of(frame: Row, jpeg_size: int) -> int:
    """Return the number of MCUs between checkpoints."""
    affordable = max(1, jpeg_size // _JPEG_BYTES_PER_CHECKPOINT) if frame.cuttable else 1
    return int(-(-frame.mcus_down * frame.mcus_across // affordable))


@inlined
def entry_room(jpeg_size: int) -> int:
    """Return the most bytes that a JPEG's entry can take."""
    return 8 * (FIELDS + 1 + jpeg_size // _JPEG_BYTES_PER_CHECKPOINT)


@inlined
def entry_checksum(entry: Array) -> int:
    """Return what an entry's first field should be."""
    return checksum(view(start_of(entry) + 8, 8 * len(entry) - 8, np.uint8))


@helper
def look_up(descriptor: int, addition: Row, jpeg_checksum: int, entry: Array) -> bool:
    """Read a record's entry, which has a known length. Return whether it is there and valid."""
    addition.slot = 0
    if descriptor < 0 or libc.pread(descriptor, start_of(entry), 8, 8 * addition.record) != 8:
        return False
    addition.slot, size = entry[0], 8 * len(entry)
    if addition.slot & (1 << _SIZE_BITS) - 1 != size:
        return False
    if libc.pread(descriptor, start_of(entry), size, addition.slot >> _SIZE_BITS) != size:
        return False
    return bool(entry[JPEG_CHECKSUM] == jpeg_checksum and entry[CHECKSUM] == entry_checksum(entry))


@kernel
def _append_entries(descriptor: int, appender: int, additions: Array, slot: Array) -> bool:
    for addition in additions:
        if addition.size == 0:
            continue
        if (
            libc.pread(descriptor, start_of(slot), 8, 8 * addition.record) == 8
            and slot[0] != addition.slot
        ):
            continue
        if libc.write(appender, addition.address, addition.size) != addition.size:
            return False
        slot[0] = (
            libc.lseek(appender, 0, os.SEEK_CUR) - addition.size
        ) << _SIZE_BITS | addition.size
        if libc.pwrite(descriptor, start_of(slot), 8, 8 * addition.record) != 8:
            return False
    return True
