"""Compressed streams, recognised by content and read within the limit on expansion."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from prefetch import limits

CHUNK = 1 << 20
_ALWAYS_ALLOWED = 64 << 20


def is_packed(start: bytes) -> bool:
    """Say whether the first bytes of a file are those of a compressed stream."""
    return _unpacker(start) is not None


def unpacked(stream: IO[bytes], start: bytes) -> Iterator[bytes]:
    """Unpack a stream whose `start` has been read. Raise ValueError if it is damaged or a bomb."""
    counted = _Counted(stream, start)
    packed = io.BufferedReader(counted, CHUNK)
    unpacker, size, ratio = _unpacker(start), 0, limits.EXPANSION.value
    if unpacker is None:
        raise ValueError("it is not compressed by gzip, zlib, bzip2 or xz")
    try:
        for chunk in unpacker(packed):
            size += len(chunk)
            if size > _ALWAYS_ALLOWED + ratio * counted.size:
                raise ValueError(f"it unpacks to more than {limits.EXPANSION}")
            yield chunk
    except EOFError:
        raise ValueError("it is cut short: the compressed stream has no end") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"the compressed stream is damaged: {error}") from None


def unpack_whole(data: bytes) -> bytes:
    """Return the contents of one compressed record."""
    return joined(unpacked(io.BytesIO(data[16:]), data[:16]))


def joined(chunks: Iterable[bytes]) -> bytes:
    """Return some chunks as one, if that is within the limit on a record."""
    whole, most = bytearray(), limits.RECORD_BYTES.value
    for chunk in chunks:
        whole += chunk
        if len(whole) > most:
            raise ValueError(f"it comes to more than {limits.RECORD_BYTES}")
    return bytes(whole)


def chunks_of(stream: Any) -> Iterator[bytes]:
    """Yield what is left of a stream."""
    while chunk := stream.read(CHUNK):
        yield chunk


def _unpacker(start: bytes) -> Callable[[IO[bytes]], Iterator[bytes]] | None:
    for magic, module in ((b"\x1f\x8b\x08", gzip), (b"BZh", bz2), (b"\xfd7zXZ\0", lzma)):
        if start.startswith(magic):
            return lambda packed, module=module: chunks_of(module.open(packed))  # type: ignore[misc]
    is_zlib = start[:1] == b"x" and int.from_bytes(start[:2], "big") % 31 == 0
    return _inflated if is_zlib else None


def _inflated(packed: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while pending := inflater.unconsumed_tail or inflater.unused_data or packed.read(CHUNK):
        if inflater.eof:  # streams end to end, as gzip has them
            inflater = zlib.decompressobj()
        yield inflater.decompress(pending, CHUNK)
    yield inflater.flush()
    if not inflater.eof:
        raise EOFError


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], start: bytes) -> None:
        self._stream, self._start, self.size = stream, start, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._start[self.size :][: len(buffer)] or self._stream.read(
            min(len(buffer), 1 << 16)
        )
        buffer[: len(chunk)] = chunk
        self.size += len(chunk)
        return len(chunk)
