"""Trying again, and streams that carry on after a failure."""

from __future__ import annotations

import contextlib
import errno
import io
import logging
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from prefetch import background
from prefetch.errors import PrefetchError, SourceError
from prefetch.sources.storage.locations import shown, shown_url
from prefetch.sources.storage.unpack import CHUNK

log = logging.getLogger("prefetch")

Result = TypeVar("Result")

RETRY_PAUSES = (0.0, 0.2, 1.0, 3.0, 10.0)  # before each further try that follows no progress


def retried(location: str, attempt: Callable[[], Result]) -> Result:
    """Return what an attempt gives, or raise SourceError once trying again is of no use."""
    for pause in (*RETRY_PAUSES, None):
        try:
            return attempt()
        except PrefetchError:
            raise
        except Exception as error:  # each client library has exceptions of its own
            cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
            message = shown_url(f"cannot fetch {shown(location)}: {type(cause).__name__}: {cause}")
            if pause is None or _is_final(error):
                raise SourceError(message) from None
            log.info("%s; trying again", message)
        background.pause(pause)
    raise AssertionError


def _is_final(error: Exception) -> bool:
    status = getattr(error.__cause__ or error, "status", None)
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    # fsspec reports a refused connection as a missing file, with the real error as its cause.
    hidden = isinstance(error.__cause__, OSError) or "aiohttp" in str(type(error.__cause__))
    refused = isinstance(error, FileNotFoundError | PermissionError | TypeError)
    return (refused and not hidden) or "Credential" in type(error).__name__


class Resuming(io.RawIOBase):
    """A stream that reconnects, and passes over what it has already given if it must."""

    def __init__(
        self, location: str, size: int | None, connect: Callable[[int | None], tuple[Any, int]]
    ) -> None:
        self._location, self._size, self._connect = location, size, connect
        self._stream: Any = None
        self._given = self._checksum = 0
        self._has_tried = False

    def readable(self) -> bool:
        """Say that it is."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Read what has arrived, reconnecting if need be."""
        background.check_stop()
        chunk = retried(self._location, lambda: self._read(len(buffer)))
        buffer[: len(chunk)] = chunk
        self._given, self._checksum = self._given + len(chunk), zlib.crc32(chunk, self._checksum)
        return len(chunk)

    def close(self) -> None:
        """Hang up."""
        self._disconnect()
        super().close()

    def _read(self, count: int) -> bytes:
        try:
            if self._stream is None:
                resume_at, self._has_tried = self._given if self._has_tried else None, True
                self._stream, at = self._connect(resume_at)
                if at < self._given:
                    self._catch_up()
            chunk: bytes = self._stream.read(count)
            if not chunk and self._size not in (None, self._given):
                raise OSError(errno.EIO, f"{self._given:,} of {self._size:,} bytes arrived")
        except BaseException:
            self._disconnect()
            raise
        return chunk

    def _catch_up(self) -> None:
        left, checksum = self._given, 0
        while left:
            background.check_stop()
            if not (chunk := self._stream.read(min(left, CHUNK))):
                raise OSError(errno.EIO, "it ended sooner than before")
            left, checksum = left - len(chunk), zlib.crc32(chunk, checksum)
        if checksum != self._checksum:
            raise SourceError(f"{shown(self._location)} changed while it was being fetched")

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with contextlib.suppress(Exception):
                stream.close()
