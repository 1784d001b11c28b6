"""The layout of LevelDB's manifests, tables and logs."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from prefetch import limits
from prefetch.extras import require
from prefetch.native.crc32c import checksum_of
from prefetch.native.jit import Array
from prefetch.progress import progress_bar

_TABLE_MAGIC, _FOOTER, _TRAILER = struct.pack("<Q", 0xDB4775248B80FB57), 48, 5
_LOG_BLOCK, _FRAGMENT = 32768, struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)
_PLAIN, _SNAPPY = 0, 1
_DELETION = 0

_Entry = tuple[bytes, int, tuple[int, ...] | None]  # key, sequence number, and row unless deleted


def _varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            break
    return value, at


def sized(data: bytes | memoryview, at: int) -> tuple[bytes | memoryview, int]:
    """Return the bytes that follow their own length, and where they end."""
    size, at = _varint(data, at)
    if at + size > len(data):
        raise ValueError("an entry runs past its end")
    return data[at : at + size], at + size


def live_files(folder: Path) -> list[Path]:
    """Replay the manifest, and return the tables and then the logs that are in use."""
    manifest = folder / Path((folder / "CURRENT").read_text().strip() or "MANIFEST").name
    tables, numbers = set(), {2: 0, 9: -1}  # by tag: the log, and the one before it
    for edit, _ in _log_records(manifest):
        at = 0
        while at < len(edit):
            tag, at = _varint(edit, at)
            if tag not in (1, 2, 3, 4, 5, 6, 7, 9):
                raise ValueError(f"{manifest.name} has the unknown tag {tag}, as RocksDB's do")
            fields = []
            for is_number in {1: "0", 5: "10", 6: "11", 7: "11100"}.get(tag, "1"):
                field, at = _varint(edit, at) if is_number == "1" else sized(edit, at)
                fields.append(field)
            if tag == 7:
                tables.add((int(fields[0]), int(fields[1])))
            elif tag == 6:
                tables.discard((int(fields[0]), int(fields[1])))
            elif tag in numbers:
                numbers[tag] = int(fields[0])
    named = [folder / f"{number:06d}.ldb" for _, number in sorted(tables)]
    logs = [path for path in sorted(folder.glob("*.log")) if path.stem.isdecimal()]
    return [
        *(old if (old := path.with_suffix(".sst")).exists() else path for path in named),
        *(log for log in logs if int(log.stem) >= numbers[2] or int(log.stem) == numbers[9]),
    ]


def index(files: list[Path]) -> Array:
    """Return the row of the newest entry of each key, in key order, as one flat table."""
    newest: dict[bytes, _Entry] = {}
    with progress_bar(len(files), unit=" files", title="Indexing") as bar:
        for number, file in enumerate(files):
            for entry in (_log_entries if file.suffix == ".log" else _table_entries)(file, number):
                if entry[1] >= newest.get(entry[0], entry)[1]:
                    newest[entry[0]] = entry
            bar.update()
    return np.array([row for key in sorted(newest) if (row := newest[key][2])], np.int64).ravel()


def unpack_block(piece: Array) -> Array:
    """Verify a block that ends in its trailer, and unpack it."""
    if len(piece) < _TRAILER or checksum_of(piece[:-4]) != piece[-4:].view("<u4")[0]:
        raise ValueError("a block does not match its checksum")
    body, method = piece[:-_TRAILER], piece[-_TRAILER]
    if method == _PLAIN:
        return body
    cramjam = require("cramjam", "leveldb")
    try:
        if method != _SNAPPY:
            raise ValueError(f"compression method {method} is not supported, only Snappy")
        if cramjam.snappy.decompress_raw_len(body.data) > limits.RECORD_BYTES.value:
            raise ValueError(f"a block unpacks to more than {limits.RECORD_BYTES}")
        return np.frombuffer(cramjam.snappy.decompress_raw(body.data), np.uint8)
    except cramjam.DecompressionError as error:
        raise ValueError(f"a block is damaged: {error}") from None


def block_entries(block: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield each key, and the offset and size of its value."""
    end, at, key = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little"), 0, b""
    while at < end:
        shared, at = _varint(block, at)
        unshared, at = _varint(block, at)
        size, at = _varint(block, at)
        key, at = key[:shared] + bytes(block[at : at + unshared]), at + unshared
        if at + size > end:
            raise ValueError("an entry runs past its block")
        yield key, at, size
        at += size


def _table_entries(path: Path, file: int) -> Iterator[_Entry]:
    with path.open("rb", buffering=0) as stream:
        length = os.fstat(stream.fileno()).st_size

        def block_at(handle: bytes | memoryview, at: int) -> tuple[memoryview, int, int, bool]:
            offset, at = _varint(handle, at)
            size = _varint(handle, at)[0] + _TRAILER
            if offset + size > length:
                raise ValueError(f"{path.name} points past its end")
            piece = np.frombuffer(os.pread(stream.fileno(), size, offset), np.uint8)
            return unpack_block(piece).data, offset, size, piece[-_TRAILER] != _PLAIN

        footer = os.pread(stream.fileno(), _FOOTER, max(0, length - _FOOTER))
        if not footer.endswith(_TABLE_MAGIC):
            raise ValueError(f"{path.name} is cut short")
        handles = block_at(footer, _varint(footer, _varint(footer, 0)[1])[1])[0]
        for _, handle, _ in block_entries(handles):
            block, offset, size, is_packed = block_at(handles, handle)
            for key, at, value_size in block_entries(block):
                sequence, kind = divmod(int.from_bytes(key[-8:], "little"), 256)
                row = None if kind == _DELETION else (file, offset, size, at, value_size, is_packed)
                yield key[:-8], sequence, row


def _log_records(path: Path) -> Iterator[tuple[bytes, int]]:
    """Yield each record, and the offset of its first byte."""
    data, at, parts, start = np.frombuffer(path.read_bytes(), np.uint8), 0, list[Array](), 0
    while at < len(data):
        if (spare := -at % _LOG_BLOCK) and spare < _FRAGMENT.size:
            at += spare
            continue
        if not data[at:][: _FRAGMENT.size].any() and not data[at:].any():  # room that was set aside
            break
        checksum, size, kind = _FRAGMENT.unpack_from(data.data, at)
        end = at + _FRAGMENT.size + size
        if (
            end > len(data)
            or checksum_of(data[at + 6 : end]) != checksum
            or (kind > _FIRST) != bool(parts)
        ):
            raise ValueError(f"{path.name} is cut short or damaged at byte {at:,}")
        start = start if parts else at + _FRAGMENT.size
        parts.append(data[at + _FRAGMENT.size : end])
        if kind in (_WHOLE, _LAST):
            yield b"".join(part.data for part in parts), start
            parts = []
        at = end
    if parts:
        raise ValueError(f"{path.name} is cut short")


def _log_entries(path: Path, file: int) -> Iterator[_Entry]:
    for batch, start in _log_records(path):
        (sequence, count), at, view = struct.unpack_from("<QI", batch), 12, memoryview(batch)
        for number in range(count):
            kind, first = batch[at], at + 1
            key, at = sized(view, first)
            row = None
            if kind != _DELETION:
                value, at = sized(view, at)
                offset, last = _in_file(start, first), _in_file(start, at - 1)
                row = (file, offset, last + 1 - offset, at - len(value) - first, len(value), True)
            yield bytes(key), sequence + number, row


def _in_file(start: int, at: int) -> int:
    """Return the offset of a record's byte, counting the header that each further block has."""
    beyond = at - (-start % _LOG_BLOCK)
    return (
        start + at + _FRAGMENT.size * (beyond // (_LOG_BLOCK - _FRAGMENT.size) + 1) * (beyond >= 0)
    )


def without_headers(piece: Array, offset: int) -> Array:
    """Return a piece of a log, less the header at the start of each block."""
    headers = range(-offset % _LOG_BLOCK, len(piece), _LOG_BLOCK)
    starts = [0, *(header + _FRAGMENT.size for header in headers)]
    return np.concatenate([piece[a:b] for a, b in zip(starts, [*headers, None], strict=True)])
