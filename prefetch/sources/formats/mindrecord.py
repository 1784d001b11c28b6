"""MindSpore's MindRecord: a JSON header, pages of msgpack rows, and pages of blobs."""

from __future__ import annotations

import json
import logging
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from prefetch.native.jit import Array
from prefetch.sources.formats.plain import EXAMPLES
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.records import Records
from prefetch.sources.samples.fields import image_name, image_of, label_name, put_image
from prefetch.sources.samples.steps import missing
from prefetch.sources.storage.shards import Layout, Rows

log = logging.getLogger("prefetch")

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 128 << 20


class MindRecordSource(ShardedSource):
    """Rows are found by walking the pages, so the `.db` files are not needed."""

    format = "MindRecord"
    accepts = (*ShardedSource.accepts, "image", "stored_layout")

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for a length, and then the header's JSON."""
        return start[4:10] == b'\0\0\0\0{"' and (b'"header_size"' in start or b'"page' in start)

    def layout(self) -> Layout:
        """A row is the offset and size of a blob, and then of the scalar fields."""
        return Layout(4, self.recognises, _scan, "MindRecord 1")

    def settle(self) -> None:
        """Read the schema, which all shards share."""
        self._label = None
        first, options = self.shards.known_rows.part(slice(1)), self.options
        if not len(first.shards):
            return
        (size,) = _LENGTH.unpack(self.piece(first, 0, 8).data)
        header = _header(self.piece(first, 0, 8 + size))
        self._types, self._blobs = (header["schema"][0][part] for part in ("schema", "blob_fields"))
        self._packs_integers = header["version"] != "2.0"
        self._image = options.image or image_name(self._blobs) or next(iter(self._blobs), None)
        self.image_field = self._image
        examples = list(self.first_samples(EXAMPLES))
        label = label_name(examples) if options.label is None else options.label
        self.label_field = label if isinstance(label, str) and label in self._types else None
        if self.label_field and all(type(example.get(label)) is int for example in examples):
            self._label = self.label_field

    def blank_labels(self) -> Array | None:
        """Labels are single integers; `Annotated` gives any other kind."""
        return np.empty(0, np.int64) if self._label else None

    def records(self, rows: Rows) -> Records:
        """Read each row's blob and scalars."""
        blobs, images = self.fetch(rows, rows.table[:, 0], rows.table[:, 1])
        scalars, _ = self.fetch(rows, rows.table[:, 2], rows.table[:, 3])
        labels = np.zeros(len(rows.table), np.int64)
        for row in range(len(labels)):
            try:
                sample = {**_scalars(scalars.piece(row)), **self._blob_fields(blobs.piece(row))}
                image = image_of(sample, self._image)
                put_image(images, row, image, self.pixel_order, self.options.stored_layout)
                if self._label and type(sample.get(self._label)) is not int:
                    raise missing(sample, self._label)
                labels[row] = sample[self._label] if self._label else 0
            except (ValueError, LookupError, OverflowError) as error:
                images.fail(row, images.failures.get(row, str(error)))
        return Records(images, labels if self._label else None)

    def sample(self, row: Rows) -> dict[str, Any]:
        """Return every field, with the type and shape that the schema gives it."""
        blobs = self._blob_fields(self.piece(row, *row.table[0, :2])).items()
        copies = {name: bytes(v) if isinstance(v, memoryview) else v for name, v in blobs}
        return {**_scalars(self.piece(row, *row.table[0, 2:])), **copies}

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the scalar fields."""
        found = []
        for index in indices.tolist():
            row = self.shards.rows(np.array([index]))
            try:
                found.append(
                    {"__key__": self.key(index), **_scalars(self.piece(row, *row.table[0, 2:]))}
                )
            except ValueError as error:
                raise self.record_error(index, str(error)) from None
        return found

    def _blob_fields(self, blob: Array) -> dict[str, Any]:
        fields, rest = {}, blob.data
        for name in self._blobs:
            data = rest
            if len(self._blobs) > 1:
                end = 8 + int.from_bytes(rest[:8], "big")
                if end > len(rest):
                    raise ValueError(f"its field {name!r} is cut short")
                data, rest = rest[8:end], rest[end:]
            kind = self._types[name]
            if kind["type"] in ("int32", "int64") and self._packs_integers:
                values = _unpacked_integers(bytes(data)).astype(kind["type"])
            elif kind["type"] != "bytes":
                values = np.frombuffer(data, kind["type"]).copy()
            fields[name] = (
                data if kind["type"] == "bytes" else values.reshape(kind.get("shape", -1))
            )
        return fields


def with_siblings(file: str) -> list[str]:
    """Return all shards of the set that a file is one of, as MindSpore reads them."""
    with Path(file).open("rb") as stream:
        start = stream.read(8)
        data = start + stream.read(min(int.from_bytes(start, "little"), _LONGEST_HEADER))
    try:
        names = [Path(name).name for name in _header(data)["shard_addresses"]]
    except (ValueError, KeyError, TypeError):  # the scan will say what is wrong
        return [file]
    if Path(file).name not in names:  # it has been renamed
        names = [Path(file).name, *names[1:]]
    present = [str(path) for name in names if (path := Path(file).with_name(name)).exists()]
    if len(present) < len(names):
        log.warning("%s: only %d of its %d shards are there", file, len(present), len(names))
    return present


def _header(data: Any) -> Any:
    if len(data) < 8 or not 0 < (size := _LENGTH.unpack_from(data)[0]) <= min(
        _LONGEST_HEADER, len(data) - 8
    ):
        raise ValueError("not a MindRecord file, or cut short within its header")
    try:
        header = json.loads(bytes(data[8 : 8 + size]))
        schema = header["schema"][0]
        for name in schema["blob_fields"]:
            np.dtype(schema["schema"][name]["type"])
        return {**header, "version": header["version"]}
    except (LookupError, TypeError, RecursionError, ValueError) as error:
        raise ValueError(f"its header is damaged: {error!r}") from None


def _scan(data: Array, _path: Path | None) -> Iterator[Array]:
    header, spans = _header(data.data), {"BLOB_DATA": list[Any](), "RAW_DATA": list[Any]()}
    try:
        for page in sorted(header["page"], key=lambda page: page["page_id"]):
            at = header["header_size"] + page["page_id"] * header["page_size"]
            end, found = at + page["page_size"], spans[page["page_type"]]
            if not 0 <= at <= end <= len(data):
                raise ValueError(f"it is cut short: page {page['page_id']} ends at byte {end:,}")
            while at < end:
                (size,) = _LENGTH.unpack_from(data.data, at)
                found.append((at + 8, size))
                at += 8 + size
            if at != end:
                raise ValueError(f"page {page['page_id']} is damaged")
    except (LookupError, TypeError, struct.error) as error:
        raise ValueError(f"its header is damaged: {error!r}") from None
    blobs, scalars = spans.values()
    if blobs and scalars and len(blobs) != len(scalars):
        raise ValueError(f"it is damaged: it has {len(blobs)} blobs for {len(scalars)} rows")
    halves = [
        np.array(half or [(0, 0)] * len(blobs or scalars), np.int64) for half in (blobs, scalars)
    ]
    yield np.hstack(halves).reshape(-1, 4)


def _scalars(data: Array) -> dict[str, Any]:
    try:
        return dict((msgpack.unpackb(data.data) if len(data) else None) or {})
    except (ValueError, TypeError) as error:
        raise ValueError(f"its scalar fields are damaged: {error!r}") from None


def _unpacked_integers(data: bytes) -> Array:
    """Read integers that each take 1, 2, 4 or 8 bytes, as two bits apiece say."""
    count, values = int.from_bytes(data[:4], "big"), []
    at = 4 + (count + 3) // 4
    if at + count > len(data):
        raise ValueError("an array of integers is cut short")
    for i in range(count):
        width = 1 << (data[4 + i // 4] >> 6 - 2 * (i % 4) & 3)
        values.append(int.from_bytes(data[at : at + width], "little", signed=True))
        at += width
    return np.array(values, np.int64)
