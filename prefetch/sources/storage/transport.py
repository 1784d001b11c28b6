"""The contents of local files, URLs and `pipe:` commands."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from prefetch import derived
from prefetch.errors import ConfigError, SourceError
from prefetch.extras import require
from prefetch.sources.storage.locations import is_remote, shown
from prefetch.sources.storage.pipe import Command
from prefetch.sources.storage.resuming import Resuming, retried
from prefetch.sources.storage.unpack import CHUNK, is_packed, joined, unpacked

START = 4096  # bytes, which are enough to tell a format
SILENT_SECONDS = 60  # after which a connection or a command counts as dead
_BLOCK = 8 << 20
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "LastModified", "generation", "mtime")

# fsspec drops its clients in a forked child, where closing their sockets would stall the parent.
_clients: set[Any] = set()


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
        found = retried(pattern, lambda: system.glob(path, detail=True))
        files = sorted(name for name, info in found.items() if info["type"] == "file")
        return [system.unstrip_protocol(name) for name in files]

    def version(self, location: str) -> Version:
        """Ask a location for its size, and for what changes with its contents."""
        if location.startswith("pipe:"):
            return Version(None, None)
        if not is_remote(location):
            status = Path(location).stat()
            return Version(status.st_size, derived.fingerprint(derived.file_identity(status)))
        return retried(location, lambda: self._version_now(location))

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
        stream = Resuming(location, version.size, lambda at: self._connect(location, version, at))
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
            return Command(location.removeprefix("pipe:"), SILENT_SECONDS), 0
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
            silence = {"sock_connect": SILENT_SECONDS, "sock_read": SILENT_SECONDS}
            timeout = require("aiohttp", extra).ClientTimeout(**silence)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        elif scheme in _EXTRAS:
            require(f"{extra}fs", extra)
        try:
            system = fsspec.filesystem(scheme, **options)
        except (ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"cannot reach {shown(url)}: {error}") from error
        _clients.add(system)
        return system, url if extra == "http" else system._strip_protocol(url)
