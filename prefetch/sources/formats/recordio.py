"""MXNet's RecordIO: framed records, each an `IRHeader`, any further labels, and an image file."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.images.table import Kind
from prefetch.native.jit import Array, inlined, kernel, signed, start_of
from prefetch.native.simd import copy_bytes, read, store
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.records import NO_LABEL, Records
from prefetch.sources.storage.shards import SCANNED_AT_ONCE, Gap, Layout, Rows

_MAGIC = 0xCED7230A
_MAGIC_BYTES = struct.pack("<I", _MAGIC)
_WHOLE, _FIRST_PART, _MIDDLE_PART, _LAST_PART = range(4)
_LENGTH_MASK = (1 << 29) - 1
_HEADER = struct.Struct("<IfQQ")
_HEADER_SIZE = _HEADER.size
_OFFSET, _SIZE, _LABEL_COUNT, _LABEL_BITS, _ID = range(5)
_NO_IMAGE, _NOT_AN_IMAGE_RECORD = -1, -2  # in place of a count of labels
_CUT_SHORT, _DAMAGED = 1, 2
_PADDING = -1  # after a short vector of labels, as in MXNet's detection reader


class RecordIoSource(ShardedSource):
    """Records in the order of the file. A `.idx` is only used to notice a missing end."""

    format = "RecordIO"

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for the magic number."""
        return start.startswith(_MAGIC_BYTES)

    def layout(self) -> Layout:
        """A row is a record's offset and size, its number of labels, its first label and its id."""
        return Layout(5, self.recognises, _scan, "RecordIO 1")

    def settle(self) -> None:
        """Labels are integers if each record has one whole number, and else float vectors."""
        table = self.shards.known_table()
        self._width = max(1, int(table[:, _LABEL_COUNT].max(initial=0)))
        self._is_whole = self._width == 1 and not np.any(_first_labels(table) % 1)

    def blank_labels(self) -> Array:
        """Return no labels, in their form."""
        shape = (0,) if self._width == 1 else (0, self._width)
        return np.empty(shape, np.int64 if self._is_whole else np.float32)

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Take single labels from the table."""
        if self._width > 1 or self.shards.most_per_read:
            return super().read_labels(indices)
        table = self.shards.known_rows.table
        table = table if indices is None else table[indices]
        return np.where(
            (table[:, 0] < 0) | (table[:, _LABEL_COUNT] < 0), NO_LABEL, _first_labels(table)
        ).astype(self.blank_labels().dtype)

    def records(self, rows: Rows) -> Records:
        """Join each record's parts, and point at its image."""
        fetched, images = self.fetch(rows, rows.table[:, _OFFSET], rows.table[:, _SIZE])
        labels = np.full((len(rows.table), self._width), _PADDING, np.float32)
        _parse_records(
            fetched.data, fetched.spans, rows.table[:, _LABEL_COUNT].copy(), images.rows, labels
        )
        for row in np.flatnonzero(images.rows["kind"] == Kind.BROKEN).tolist():
            count = int(rows.table[row, _LABEL_COUNT])
            many = f"it has {count} labels, and the first records at most {self._width}"
            images.failures.setdefault(row, many if count > self._width else "it holds no image")
        if self._is_whole:
            for row in np.flatnonzero(labels % 1 != 0).tolist():
                images.fail(
                    row, f"its label is {labels[row, 0]}, where the first are whole numbers"
                )
                labels[row] = 0
        blank = self.blank_labels()
        return Records(images, labels.astype(blank.dtype).reshape(-1, *blank.shape[1:]))

    def sample(self, row: Rows) -> dict[str, Any]:
        """Return the image, label and id; or the bytes, of a record that has no `IRHeader`."""
        data, parts = self.piece(row, *row.table[0, :2]).tobytes(), []
        while data:
            size = int.from_bytes(data[4:8], "little") & _LENGTH_MASK
            parts.append(data[8 : 8 + size])
            data = data[8 + (size + 3 & -4) :]
        payload, count = _MAGIC_BYTES.join(parts), row.table[0, _LABEL_COUNT]
        if count == _NOT_AN_IMAGE_RECORD:
            return {"value": payload}
        flag, label, number, _ = _HEADER.unpack_from(payload)
        labels: Any = np.frombuffer(payload, "<f4", flag, _HEADER_SIZE).copy() if flag else [label]
        if count <= 1:
            labels = int(labels[0]) if labels[0] % 1 == 0 else float(labels[0])
        return {"image": payload[_HEADER_SIZE + 4 * flag :], "label": labels, "id": number}


def _first_labels(table: Array) -> Array:
    return table[:, _LABEL_BITS].astype(np.uint32).view(np.float32)


def _scan(data: Array, path: Path | None) -> Iterator[Array | Gap]:
    found: list[Array | Gap] = []
    at = 0
    while at < len(data):
        rows = np.empty((min(SCANNED_AT_ONCE, len(data) // 8 + 1), 5), np.int64)
        count, at, fault = _find_records(data, at, rows, np.zeros(32, np.uint8))
        found.append(rows[:count].copy())
        if fault:
            after = _next_start(data, at + 4)
            cause = (
                "it is cut short"
                if fault == _CUT_SHORT and after == len(data)
                else "not a RecordIO file, or damaged"
            )
            found.append(Gap(at, f"{cause}: there is no whole record at byte {at:,}"))
            at = after
    tables = [run for run in found if not isinstance(run, Gap)]
    # InsightFace's files have a header record, and one for each person.
    has_people = any(
        np.any((run[:, _LABEL_COUNT] == _NO_IMAGE) & (run[:, _ID] == 0)) for run in tables
    )
    for run in found:
        if has_people and not isinstance(run, Gap):
            run = run[run[:, _LABEL_COUNT] != _NO_IMAGE]
            run[:, _LABEL_COUNT] = run[:, _LABEL_COUNT].clip(max=1)
        yield run
    if path and len(found) == len(tables) and _last_listed_offset(path) >= len(data):
        yield Gap(at, "it is cut short: its .idx lists more records")


@kernel
def _next_start(data: Array, at: int) -> int:
    """Find the next record. No payload holds the magic number at a multiple of four bytes."""
    while at + 8 <= len(data):
        if read(data, at, np.uint32) == _MAGIC and _chunk(data, at)[0] <= _FIRST_PART:
            return at
        at += 4
    return len(data)


def _last_listed_offset(path: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        return max(map(int, path.with_suffix(".idx").read_text("utf-8-sig").split()[1::2]))
    return -1


@inlined
def _chunk(data: Array, at: int) -> tuple[int, int, int]:
    """Return a chunk's kind, its length, and where the next one starts."""
    word = signed(read(data, at + 4, np.uint32))
    return word >> 29, word & _LENGTH_MASK, at + 8 + ((word & _LENGTH_MASK) + 3 & -4)


@kernel
def _find_records(data: Array, at: int, rows: Array, head: Array) -> tuple[int, int, int]:
    count = 0
    while at < len(data) and count < len(rows):
        end, size, kind = at, 0, _FIRST_PART
        while kind in (_FIRST_PART, _MIDDLE_PART):
            if end + 8 > len(data):
                return count, at, _CUT_SHORT
            kind, length, after = _chunk(data, end)
            if (
                read(data, end, np.uint32) != _MAGIC
                or kind > _LAST_PART
                or (kind >= _MIDDLE_PART) != (end > at)
            ):
                return count, at, _DAMAGED
            if after > len(data):
                return count, at, _CUT_SHORT
            rejoined = 4 if end > at else 0  # the magic number, where the writer cut
            for i in range(min(rejoined + length, len(head) - size)):
                head[size + i] = data[end + i] if i < rejoined else data[end + 8 + i - rejoined]
            size, end = size + rejoined + length, after
        flag = signed(read(head, 0, np.uint32))
        spare = size - _HEADER_SIZE - 4 * flag
        rows[count, _OFFSET], rows[count, _SIZE] = at, end - at
        rows[count, _LABEL_COUNT] = (
            flag if spare > 0 else _NO_IMAGE if spare == 0 else _NOT_AN_IMAGE_RECORD
        )
        rows[count, _LABEL_BITS] = (
            read(head, _HEADER_SIZE if flag else 4, np.uint32) if spare >= 0 else 0
        )
        rows[count, _ID] = read(head, 8, np.int64)
        count, at = count + 1, end
    return count, at, 0


@kernel
def _parse_records(data: Array, spans: Array, counts: Array, images: Array, labels: Array) -> None:
    """Close up each record's parts where they lie, in memory that is this read's own."""
    for i in range(len(spans)):
        at, end = spans[i, 0], spans[i, 1]
        start = filled = at + 8
        while at + 8 <= end:
            _, length, after = _chunk(data, at)
            if after > end:
                break
            if at + 8 > start:
                store(data, filled, np.uint32(_MAGIC))
                filled += 4
                for byte in range(length):
                    store(data, filled + byte, data[at + 8 + byte])
            filled, at = filled + length, after
        if filled - start <= _HEADER_SIZE or not 0 <= counts[i] <= labels.shape[1]:
            continue
        flag = signed(read(data, start, np.uint32))
        image_at = start + _HEADER_SIZE + 4 * flag
        if image_at < filled:
            first = start + (_HEADER_SIZE if flag else 4)
            copy_bytes(
                start_of(labels[i]), start_of(data) + first, 4 * max(1, min(flag, counts[i]))
            )
            image = images[i]
            image.kind, image.address, image.size = (
                Kind.ENCODED.value,
                start_of(data) + image_at,
                filled - image_at,
            )
