"""What the values of an LMDB or LevelDB mean: Datums, image files, or (image, label) tuples."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, Protocol

import msgpack
import numpy as np

from prefetch import derived
from prefetch.images.table import Kind
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.datum import parse_datums
from prefetch.sources.formats.plain import EXAMPLES, PlainSamples
from prefetch.sources.options import Options
from prefetch.sources.records import Records
from prefetch.sources.samples.decoding import is_image_file
from prefetch.sources.samples.pickles import load_plain
from prefetch.sources.storage.files import Fetched

_BOOKKEEPING = (b"__keys__", b"__len__", b"num-samples")
ACCEPTS = ("image", "stored_layout")


class Store(Protocol):
    """Keys in order, and their values by number."""

    format: str
    fingerprint: str

    def __len__(self) -> int: ...

    def key(self, index: int) -> bytes:
        """Return the key of an entry."""

    def values(self, indices: Array) -> tuple[Fetched, dict[int, str]]:
        """Return some entries' values, and why any is damaged."""


def open_database(store: Store, name: str, options: Options) -> Source:
    """Return the source that suits a few of the values."""
    probes = np.unique(np.arange(EXAMPLES) * len(store) // EXAMPLES)
    fetched, _ = store.values(probes)
    kinds = parse_datums(*fetched[:2], options.order).images.rows["kind"]
    values = [fetched.piece(row)[:16].tobytes() for row in range(len(probes))]
    if not kinds.any() and any(is_image_file(value) or _is_packed(value) for value in values):
        return PlainDatabase(store, name, options)
    options.refuse_all_but((), "a database of Datums")
    source = (DatumDatabase if kinds.any() else OtherDatabase)(store, name, options)
    if not np.any(kinds == Kind.ENCODED):
        source.pixel_order = options.order
    return source


class DatumDatabase(Source):
    """Caffe's and Caffe2's records, in key order. Nothing may write to it while it is open."""

    def __init__(self, store: Store, name: str, options: Options) -> None:
        self.name, self.format, self.fingerprint = name, store.format, store.fingerprint
        self._store, self._stored_order = store, options.order

    def __len__(self) -> int:
        return len(self._store)

    def read(self, indices: Array) -> Records:
        """Return views of the records with these numbers."""
        fetched, failures = self._store.values(np.ascontiguousarray(indices, np.int64))
        records = parse_datums(fetched.data, fetched.spans, self._stored_order)
        records.images.failures.update(failures)
        return records

    def key(self, index: int) -> str:
        """Return a record's key, with bytes that are not UTF-8 escaped."""
        return self._store.key(index).decode(errors="backslashreplace")


class OtherDatabase(DatumDatabase):
    """Values of no known kind, which serve as plain samples only."""

    def read_sample(self, index: int) -> Any:
        """Return the key and the bytes."""
        value = _values(self._store, np.array([index]), self, [index])(0)
        return {"__key__": self.key(index), "value": bytes(value)}

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the keys."""
        return [{"__key__": self.key(index)} for index in indices.tolist()]


class PlainDatabase(PlainSamples):
    """Image files, as in LSUN and text recognition sets, or pickled or msgpack tuples."""

    def __init__(self, store: Store, name: str, options: Options) -> None:
        self.name, self.format, self._store = name, store.format, store
        self.image_field, self.pixel_layout = options.image, options.stored_layout
        self.pixel_order = options.order_or_rgb
        facts = (store.fingerprint, options.image, options.stored_order, options.stored_layout)
        self.fingerprint = None if callable(options.image) else derived.fingerprint(*facts)
        entries = np.arange(len(store))
        if self._find(b"num-samples") is not None:  # image-000000001, then label-000000001
            entries = entries[self._position(b"image-") : self._position(b"image.")]
        special = [found for key in _BOOKKEEPING if (found := self._find(key)) is not None]
        self._entries = entries[~np.isin(entries, special)]
        if [store.key(entry) for entry in self._entries[:3]] == [b"0", b"1", b"10"]:
            self._entries = derived.remembered(f"{store.fingerprint}-by-number", self._by_number)

    def __len__(self) -> int:
        return len(self._entries)

    def key(self, index: int) -> str:
        """Return a record's key."""
        return self._store.key(int(self._entries[index])).decode(errors="backslashreplace")

    def read_sample(self, index: int) -> Any:
        """Return the image, and the label or text if there is any."""
        key, sample = self.key(index), self.sample_reader(np.array([index]))(0)
        if isinstance(sample.get("image"), memoryview):
            sample["image"] = bytes(sample["image"])
        if (
            key.startswith("image-")
            and (text := self._find(f"label-{key[6:]}".encode())) is not None
        ):
            sample["text"] = bytes(_values(self._store, np.array([text]), self, [index])(0))
        return {"__key__": key, **sample}

    def sample_reader(self, indices: Array) -> Callable[[int], Any]:
        """Look all values up at once."""
        value_at = _values(self._store, self._entries[indices], self, indices.tolist())

        def sample_at(row: int) -> Any:
            value = value_at(row)
            try:
                return _unpacked(value) if _is_packed(bytes(value[:16])) else {"image": value}
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise self.record_error(
                    int(indices[row]), str(error) or "it is not msgpack"
                ) from None

        return sample_at

    def _position(self, key: bytes) -> int:
        return bisect.bisect_left(range(len(self._store)), key, key=self._store.key)

    def _find(self, key: bytes) -> int | None:
        position = self._position(key)
        return (
            position if position < len(self._store) and self._store.key(position) == key else None
        )

    def _by_number(self) -> Array:
        """Keys without leading zeros sort as 0, 1, 10; the shorter of two is the smaller."""
        lengths = [len(self._store.key(entry)) for entry in self._entries.tolist()]
        return self._entries[np.argsort(lengths, kind="stable")]


def _values(
    store: Store, entries: Array, source: Source, indices: list[int]
) -> Callable[[int], memoryview]:
    fetched, failures = store.values(entries)
    spans, data = fetched.spans.tolist(), fetched.data.data

    def value_at(row: int) -> memoryview:
        if row in failures or spans[row][0] < 0:
            raise source.record_error(
                indices[row], failures.get(row, "the entry points outside the file")
            )
        return data[spans[row][0] : spans[row][1]]

    return value_at


def _is_packed(value: bytes) -> bool:
    """Say whether a value starts as a pickle does, or as a short msgpack array or map."""
    return bool(value) and 0x80 <= value[0] <= 0x9F and not is_image_file(value)


def _unpacked(value: memoryview) -> dict[str, Any]:
    if value[0] == 0x80:
        item = load_plain(value)
    else:
        item = msgpack.unpackb(value, raw=True, object_hook=_from_msgpack_map)
    if isinstance(item, dict):
        return {str(name): part for name, part in item.items()}
    parts = item if isinstance(item, tuple | list) else [item]
    names = ["image", "label", *map(str, range(2, len(parts)))]
    return dict(zip(names, map(_unwrapped, parts), strict=False))


def _from_msgpack_map(fields: dict[bytes, Any]) -> Any:
    if b"nd" not in fields:
        return {name.decode(): value for name, value in fields.items()}
    values = np.frombuffer(fields[b"data"], fields[b"type"].decode())  # as msgpack-numpy has them
    return values.reshape(fields.get(b"shape", ()))


def _unwrapped(part: Any) -> Any:
    """Undo the batches of one, and the byte arrays, that converters leave."""
    if isinstance(part, tuple | list) and len(part) == 1:
        return _unwrapped(part[0])
    if isinstance(part, np.ndarray) and part.size == 1:
        return part.item()
    is_flat_bytes = isinstance(part, np.ndarray) and part.ndim == 1 and part.dtype == np.uint8
    return part.tobytes() if is_flat_bytes and is_image_file(part[:16].tobytes()) else part
