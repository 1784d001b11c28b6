"""Streams from local files, URLs and `pipe:` commands, which carry on after a failure."""

from __future__ import annotations

import contextlib
import errno
import io
import logging
import os
import re
import select
import signal
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, cast

from prefetch import background, derived
from prefetch.errors import ConfigError, PrefetchError, SourceError
from prefetch.extras import require
from prefetch.sources.storage.unpack import CHUNK, is_packed, joined, unpacked

log = logging.getLogger("prefetch")

Result = TypeVar("Result")

RETRY_PAUSES = (0.0, 0.2, 1.0, 3.0, 10.0)  # before each further try that follows no progress
START = 4096  # bytes, which are enough to tell a format
_SILENT_SECONDS = 60
_BLOCK = 8 << 20
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "mtime")


def is_remote(location: str) -> bool:
    """Say whether a location is a URL or a command."""
    return bool(re.match(r"pipe:|[a-z][a-z0-9+]+://", location))


def shown(location: str) -> str:
    """Return a location without the passwords, signatures and tokens that it may hold."""
    if location.startswith("pipe:"):
        program, *words = location.split()
        files = [word for word in words if re.search(r"[/.]\w", word) and word[0] not in "-'\""]
        return shown_url(" ".join([program, *files[-1:]]))
    return shown_url(location) if is_remote(location) else location


def file_name(location: str) -> str:
    """Return the last part of a path, of a URL, or of a command's last word."""
    last = shown(location).split()[-1] if is_remote(location) else location
    return last.rpartition("/")[2]


def shown_url(text: str) -> str:
    """Drop the user and query parts of each URL in some text."""
    return re.sub(r"(://)(?:[^/@\s]*@)?([^?\s'\"]*)(?:\?[^\s'\"]*)?", r"\1\2", text)


class Version(NamedTuple):
    """What a location holds at present."""

    size: int | None
    identity: str | None  # None if a change could not be noticed


class Transport:
    """The means of reaching one source's locations."""

    def __init__(self, storage_options: Mapping[str, Any] | None, allow_pipe: bool) -> None:
        self._options, self._allow_pipe = dict(storage_options or {}), allow_pipe

    def glob(self, pattern: str) -> list[str]:
        """Return the URLs that match a pattern."""
        system, path = self._system(pattern)
        found = _retried(pattern, lambda: system.glob(path, detail=True))
        files = sorted(name for name, info in found.items() if info["type"] == "file")
        return [system.unstrip_protocol(name) for name in files]

    def version(self, location: str) -> Version:
        """Ask a location for its size, and for what changes with its contents."""
        if location.startswith("pipe:"):
            return Version(None, None)
        if not is_remote(location):
            status = Path(location).stat()
            return Version(status.st_size, derived.fingerprint(derived.file_identity(status)))
        return _retried(location, lambda: self._version_now(location))

    def contents(
        self, location: str, version: Version, is_plain: Callable[[bytes], bool]
    ) -> Generator[bytes, None, None]:
        """Yield a location's bytes, unpacked if they are compressed."""
        with self._open(location, version) as stream:
            start = stream.read(START)
            if is_plain(start) or not is_packed(start):
                yield start
                while chunk := stream.read1(CHUNK):
                    yield chunk
            else:
                yield from unpacked(stream, start)

    def start_of(self, location: str, is_plain: Callable[[bytes], bool]) -> bytes:
        """Return the first bytes of a location, unpacked."""
        start = b""
        with contextlib.closing(
            self.contents(location, self.version(location), is_plain)
        ) as chunks:
            while len(start) < START and (chunk := next(chunks, None)) is not None:
                start += chunk
        return start[:START]

    def is_packed(self, file: str, is_plain: Callable[[bytes], bool]) -> bool:
        """Say whether a local file is compressed."""
        with Path(file).open("rb") as stream:
            start = stream.read(START)
        return is_packed(start) and not is_plain(start)

    def read_whole(self, location: str) -> bytes:
        """Return all of a small file, unpacked."""
        return joined(self.contents(location, self.version(location), lambda _: False))

    def _open(self, location: str, version: Version) -> io.BufferedReader:
        if not is_remote(location):
            return Path(location).open("rb")
        if location.startswith("pipe:") and not self._allow_pipe:
            raise ConfigError(f"{shown(location)} would run a shell command: pass allow_pipe=True")
        stream = _Resuming(location, version.size, lambda at: self._connect(location, version, at))
        return io.BufferedReader(stream)

    def _version_now(self, location: str) -> Version:
        system, path = self._system(location)
        system.invalidate_cache(path)
        info = system.info(path)
        if info.get("type") == "directory":
            raise SourceError(f"{shown(location)} is a folder: name its shards, as in /*.tar")
        marks = [str(info[field]) for field in _VERSION_FIELDS if info.get(field)]
        # A signature in the query changes from run to run, while the object does not.
        place = re.sub(r"\?.*(?i:signature|sig)=.*", "", location)
        endpoint = self._options.get("endpoint_url")
        identity = derived.fingerprint(place, endpoint, info["size"], marks) if marks else None
        return Version(info["size"], identity)

    def _connect(self, location: str, version: Version, at: int | None) -> tuple[Any, int]:
        """Return a stream, and where it starts: at `at` if it can. None is for the first try."""
        if location.startswith("pipe:"):
            return _Command(location.removeprefix("pipe:")), 0
        system, path = self._system(location)
        if at is not None and self._version_now(location) != version:
            raise SourceError(f"{shown(location)} changed while it was being fetched")
        if not location.startswith("http"):
            stream = system.open(path, block_size=_BLOCK)
            return stream, stream.seek(at or 0)
        at = at if at and version.identity else 0
        headers = {**self._options.get("headers", {}), "Accept-Encoding": "identity"}
        if at:
            headers["Range"] = f"bytes={at}-"
        stream = system.open(path, block_size=0, size=version.size, headers=headers)
        return stream, at if stream.r.status == 206 else 0

    def _system(self, url: str) -> tuple[Any, str]:
        scheme, options = url.partition("://")[0], dict(self._options)
        extra = _EXTRAS.get(scheme, "all")
        fsspec = require("fsspec", extra)
        if extra == "http":  # aiohttp's own limit is five minutes for a whole download
            silence = {"sock_connect": _SILENT_SECONDS, "sock_read": _SILENT_SECONDS}
            timeout = require("aiohttp", extra).ClientTimeout(**silence)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        elif scheme in _EXTRAS:
            require(f"{extra}fs", extra)
        try:
            system = fsspec.filesystem(scheme, **options)
        except (ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"cannot reach {shown(url)}: {error}") from error
        return system, url if extra == "http" else system._strip_protocol(url)


def _retried(location: str, attempt: Callable[[], Result]) -> Result:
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


class _Resuming(io.RawIOBase):
    """A stream that reconnects, and passes over what it has already given if it must."""

    def __init__(
        self, location: str, size: int | None, connect: Callable[[int | None], tuple[Any, int]]
    ) -> None:
        self._location, self._size, self._connect = location, size, connect
        self._stream: Any = None
        self._given = self._checksum = 0
        self._has_tried = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        background.check_stop()
        chunk = _retried(self._location, lambda: self._read(len(buffer)))
        buffer[: len(chunk)] = chunk
        self._given, self._checksum = self._given + len(chunk), zlib.crc32(chunk, self._checksum)
        return len(chunk)

    def close(self) -> None:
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


class _Command:
    """The output of a shell command, whose end is an error unless the command succeeded."""

    def __init__(self, command: str) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=self._errors, start_new_session=True,
        )  # fmt: skip
        self._output = cast("IO[bytes]", self._process.stdout)

    def read(self, count: int) -> bytes:
        while not select.select([self._output], [], [], 0.1)[0]:
            background.check_stop()
        chunk = os.read(self._output.fileno(), count)
        if not chunk and (status := self._process.wait()):
            self._errors.seek(0)
            said = self._errors.read()[-300:].decode(errors="replace").strip()
            kind = FileNotFoundError if status in (126, 127) else OSError  # no such program
            raise kind(f"the command ended with status {status}: {said}")
        return chunk

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        self._errors.close()
