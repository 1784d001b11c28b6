"""Reading pieces of many files in one call, without the GIL and without keeping a file open.

Unlike a map, `pread` cannot raise SIGBUS, has no limit on the number of files, and makes the parser
wait for the disk rather than a transformer.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from prefetch import activity
from prefetch.native import libc
from prefetch.native.jit import (
    Array,
    Row,
    brief_kernel,
    helper,
    inlined,
    kernel,
    signed,
    start_of,
)
from prefetch.native.simd import read

# `size` is -1 for a whole file. `stamp` is the file's as it must still be, or 0 for any.
PIECE = np.dtype([(name, "i8") for name in ("path", "offset", "size", "stamp", "at", "fault")])
CHANGED, TOO_LARGE = -1, -2  # faults; the others are errno's

# `struct statx`, unlike `struct stat`, is laid out alike on every processor.
_AT_FDCWD, _AT_EMPTY_PATH, _BASIC_STATS = -100, 0x1000, 0x7FF
_AT_STATX_DONT_SYNC = 0x4000  # take what is cached, rather than ask a server
_STATX_BYTES, _SIZE_AT, _MTIME_AT = 256, 40, 112
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK  # a named pipe must not hang us
_LONGEST_PATH = 4096
_AT_ONCE = 16  # reads that the disk is told of before the first is waited for
WORTH_ADVISING = 16384  # bytes


class Paths:
    """Many paths in two arrays, as the C strings that kernels take."""

    def __init__(self, paths: Iterable[str], prefix: str = "") -> None:
        self._prefix = np.frombuffer(os.fsencode(prefix), np.uint8)
        self._text = np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)
        self._starts = np.concatenate([[0], np.flatnonzero(self._text == 0) + 1])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(
            self._text[self._starts[number] : self._starts[number + 1] - 1].tobytes()
        )

    @property
    def text(self) -> Array:
        """All of them, each followed by a zero byte."""
        return self._text

    def read(self, pieces: Array, most_bytes: int, spare: int = 0) -> Fetched:
        """Read each `PIECE` of at most `most_bytes`. One that cannot be read gets a `fault`.

        The result ends in `spare` bytes for the caller's use.
        """
        work = np.zeros(_STATX_BYTES + 8 + len(self._prefix) + _LONGEST_PATH, np.uint8)
        work[_STATX_BYTES + 8 :][: len(self._prefix)] = self._prefix
        names = _Names(self._text, self._starts, work, len(self._prefix))
        activity.narrow(lambda: os.fsdecode(work[_STATX_BYTES + 8 :].tobytes().partition(b"\0")[0]))
        data = np.empty(_lay_out(names, pieces, most_bytes) + spare, np.uint8)
        spans = np.empty((len(pieces), 2), np.int64)
        faults = _read_pieces(names, pieces, data, spans, np.empty(_AT_ONCE, np.int32))
        activity.narrow(None)
        shown = data.view()
        shown.flags.writeable = False  # as a map is, so that kernels are compiled once
        return Fetched(shown, spans, faults)


class Fetched(NamedTuple):
    """Pieces of files, side by side in memory."""

    data: Array
    spans: Array  # where each starts and ends in it
    faults: int = 0

    def piece(self, row: int) -> Array:
        """Return one piece."""
        start, end = self.spans[row].tolist()
        return self.data[start:end]


class _Names(NamedTuple):
    text: Array
    starts: Array
    work: Array  # a `struct statx`, an empty string, and the path that is being put together
    prefix_size: int


def stamp_of(status: os.stat_result) -> int:
    """Return the number by which a read notices that a file is not the one that was indexed."""
    return (status.st_mtime_ns + (status.st_size << 8)) & 2**62 - 1 | 1 << 62


@inlined
def _stamp(status: Array) -> int:
    seconds, nanos = read(status, _MTIME_AT, np.int64), read(status, _MTIME_AT + 8, np.uint32)
    size = read(status, _SIZE_AT, np.int64)
    return int((seconds * 10**9 + signed(nanos) + (size << 8)) & (1 << 62) - 1 | 1 << 62)


def stamp_now(descriptor: int) -> int:
    """Return the stamp of an open file, without giving up the GIL as `os.fstat` does."""
    return _stamp_of_open_file(descriptor, np.zeros(_STATX_BYTES + 8, np.uint8))


@brief_kernel
def _stamp_of_open_file(descriptor: int, work: Array) -> int:
    status, flags = start_of(work), _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
    return (
        0
        if libc.statx(descriptor, status + _STATX_BYTES, flags, _BASIC_STATS, status)
        else _stamp(work)
    )


@kernel
def read_ahead(descriptor: int, spans: Array) -> None:
    """Have the disk start on some (start, end) of a file, all at once."""
    for i in range(len(spans)):
        start, end = spans[i, 0], spans[i, 1]
        if end - start >= WORTH_ADVISING:
            libc.fadvise(descriptor, start, end - start, os.POSIX_FADV_WILLNEED)


@helper
def _full_path(names: _Names, number: int) -> int:
    start, at = names.starts[number], _STATX_BYTES + 8 + names.prefix_size
    for i in range(min(names.starts[number + 1] - start, _LONGEST_PATH - 1)):
        names.work[at + i] = names.text[start + i]
    return int(start_of(names.work) + _STATX_BYTES + 8)


@kernel
def _lay_out(names: _Names, pieces: Array, most_bytes: int) -> int:
    at = 0
    for piece in pieces:
        if piece.size < 0:
            path = _full_path(names, piece.path)
            piece.size = 0
            if libc.statx(_AT_FDCWD, path, 0, _BASIC_STATS, start_of(names.work)):
                piece.fault = libc.errno()
            else:
                piece.size, piece.stamp = read(names.work, _SIZE_AT, np.int64), _stamp(names.work)
        if piece.size > most_bytes:
            piece.size, piece.fault = 0, TOO_LARGE
        piece.at, at = at, at + (piece.size + 7 & -8)
    return at


@helper
def _open_checked(names: _Names, piece: Row) -> int:
    descriptor = libc.open_file(_full_path(names, piece.path), _OPEN_FLAGS)
    status = start_of(names.work)
    if descriptor < 0 or libc.statx(
        descriptor, status + _STATX_BYTES, _AT_EMPTY_PATH, _BASIC_STATS, status
    ):
        piece.fault = libc.errno()
    elif piece.stamp and piece.stamp != _stamp(names.work):
        piece.fault = CHANGED
    return signed(descriptor)


@helper
def _read_fully(descriptor: int, piece: Row, target: int) -> int:
    done = 0
    while done < piece.size:
        count = libc.pread(descriptor, target + done, piece.size - done, piece.offset + done)
        if count == 0 or (count < 0 and libc.errno() != errno.EINTR):
            return libc.errno() if count else CHANGED
        done += max(0, count)
    return 0


@kernel
def _read_pieces(names: _Names, pieces: Array, data: Array, spans: Array, opened: Array) -> int:
    faults = 0
    for first in range(0, len(pieces), len(opened)):
        count = min(len(opened), len(pieces) - first)
        for i in range(count):
            piece, opened[i] = pieces[first + i], -1
            if piece.fault or not piece.size:
                continue
            for j in range(i):
                other = pieces[first + j]
                if other.path == piece.path and opened[j] >= 0 and not other.fault:
                    opened[i] = opened[j]
            if opened[i] < 0:
                opened[i] = _open_checked(names, piece)
            if piece.size >= WORTH_ADVISING and not piece.fault:
                libc.fadvise(opened[i], piece.offset, piece.size, os.POSIX_FADV_WILLNEED)
        for i in range(count):
            piece = pieces[first + i]
            if not piece.fault:
                _full_path(names, piece.path)  # to show where a stall is
                piece.fault = _read_fully(opened[i], piece, start_of(data) + piece.at)
            spans[first + i, 0] = piece.at
            spans[first + i, 1] = piece.at + (0 if piece.fault else piece.size)
            faults += piece.fault != 0
        for i in range(count):
            unique = opened[i] >= 0
            for j in range(i):
                unique &= opened[j] != opened[i]
            if unique:
                libc.close(opened[i])
    return faults
