"""TFRecord files of `Example`s. Every record's checksums are verified each time it is read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from prefetch import proto
from prefetch.images.table import Kind
from prefetch.native.crc32c import checksum_of, masked_crc
from prefetch.native.jit import Array, Row, helper, inlined, kernel, signed, start_of
from prefetch.native.simd import read
from prefetch.sources.formats.plain import EXAMPLES
from prefetch.sources.formats.sharded import ShardedSource
from prefetch.sources.formats.wire import BYTES, MALFORMED, next_field, varint
from prefetch.sources.records import Records
from prefetch.sources.samples.decoding import is_image_file
from prefetch.sources.samples.fields import IMAGE_NAMES, image_name, image_of, label_name, put_image
from prefetch.sources.samples.steps import missing
from prefetch.sources.storage.shards import SCANNED_AT_ONCE, Gap, Layout, Rows

_HEADER, _FRAMING = 12, 16
_FIRST, _SECOND, _INTEGERS, _LONE_INTEGER = 1 << 3 | BYTES, 2 << 3 | BYTES, 3 << 3 | BYTES, 1 << 3
_SIDE_NAMES = (
    ("height", "image/height"), ("width", "image/width"), ("depth", "channels", "image/channels"),
)  # fmt: skip
_IMAGE, _LABEL, _HEIGHT, _WIDTH, _DEPTH = range(5)  # the features that the kernel looks for
_ABSENT = -(1 << 63)


class _Outcome(IntEnum):
    DONE = 0
    CUT_SHORT = 1
    BAD_CHECKSUM = 2
    UNUSUAL = 3  # left to protobuf's parser, which also explains what is wrong


class TfRecordSource(ShardedSource):
    """A kernel finds the usual image and label; protobuf parses whatever else is asked for."""

    format = "TFRecord"
    accepts = (*ShardedSource.accepts, "image", "shape", "stored_layout")
    _sides: Sequence[str] = ()  # the names of height, width and depth, once they are known

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Check the first length against its checksum."""
        length = np.frombuffer(start[:8], np.uint8)
        return len(start) >= _HEADER and checksum_of(length).to_bytes(4, "little") == start[8:12]

    def layout(self) -> Layout:
        """A row is a record's offset and size."""
        return Layout(2, self.recognises, _scan, "TFRecord 1")

    def settle(self) -> None:
        """Choose the features that hold the image, its sides and the label."""
        options, examples = self.options, list(self.first_samples(EXAMPLES))
        names = {name for example in examples for name in example}
        label = label_name(examples) if options.label is None else options.label
        self.label_field = str(label) if label in names else None
        values = [example[self.label_field] for example in examples if self.label_field in example]
        whole = values and all(np.shape(v) == (1,) and v.dtype == np.int64 for v in values)
        self._label = self.label_field if whole else None
        files = [n for n in sorted(names) if any(_is_file(example.get(n)) for example in examples)]
        self._image = options.image or image_name(names) or next(iter(files), IMAGE_NAMES[0])
        self.image_field = self._image
        self._sides = [next((n for n in choices if n in names), "") for choices in _SIDE_NAMES]
        if options.shape or all(self._sides[:2]):
            self.pixel_layout = options.stored_layout or "HWC"
        fast = isinstance(self._image, str) and options.stored_layout != "CHW"
        wanted = [
            str(name or "\0").encode() for name in (fast and self._image, self._label, *self._sides)
        ]
        self._names = np.frombuffer(b"".join(wanted), np.uint8), np.cumsum([0, *map(len, wanted)])
        self._given = np.array([_ABSENT] * 2 + [*(options.shape or ()), *[_ABSENT] * 3][:3])

    def blank_labels(self) -> Array | None:
        """Labels are single integers; `Annotated` gives any other kind."""
        return np.empty(0, np.int64) if self._label else None

    def records(self, rows: Rows) -> Records:
        """Verify each record, and point at its image."""
        fetched, images = self.fetch(rows, rows.table[:, 0], rows.table[:, 1])
        labels, outcomes = np.zeros((2, len(rows.table)), np.int64)
        rules = (*self._names, self._given, self._label is not None, int(self.pixel_order))
        if _parse_records(
            fetched.data, fetched.spans, *rules, self._given.copy(), images.rows, labels, outcomes
        ):
            for row in np.flatnonzero(outcomes).tolist():
                try:
                    sample = _features(fetched.piece(row))
                    pixels = self._pixels(sample)
                    put_image(images, row, pixels, self.pixel_order, self.pixel_layout)
                    labels[row] = self._label_of(sample)
                except (ValueError, LookupError) as error:
                    images.fail(row, images.failures.get(row, str(error)))
        return Records(images, labels if self._label else None)

    def sample(self, row: Rows) -> dict[str, Any]:
        """Return every feature: numbers as arrays, and a lone string as bytes.

        Bare pixels are given their shape, if that is known.
        """
        sample = _features(self.piece(row, *row.table[0]))
        if isinstance(self.image_field, str) and self.image_field in sample and self._sides:
            with contextlib.suppress(ValueError):
                sample[self.image_field] = self._pixels(sample)
        return sample

    def _label_of(self, sample: dict[str, Any]) -> int:
        if not self._label:
            return 0
        if self._label not in sample:
            raise missing(sample, self._label)
        label = sample[self._label]
        if np.shape(label) != (1,) or label.dtype != np.int64:
            raise ValueError(f"its label is {label!r:.60}, where one whole number is expected")
        return int(label[0])

    def _pixels(self, sample: dict[str, Any]) -> Any:
        image = image_of(sample, self._image)
        stated = [int(sample[n][0]) if len(sample.get(n, ())) else 0 for n in self._sides]
        given = self.options.shape or ()
        height, width, depth = *given, *stated[len(given) :]
        sides = height, width
        if isinstance(image, bytes):
            if not (height and width) or is_image_file(image):
                return image
            image = np.frombuffer(image, np.uint8)
        if np.ndim(image) != 1:
            return image
        channels = depth or image.size // max(1, height * width)
        if min(*sides, channels) < 1 or image.size != height * width * channels:
            raise ValueError(
                f"its {image.size:,} values do not make an image of {height}x{width}"
                f"x{depth or 'any'}: pass shape=, or image= with a function that reads them"
            )
        if self.options.stored_layout == "CHW":
            return image.reshape(-1, *sides)
        return image.reshape(*sides, -1)


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes) and is_image_file(value)


def _features(record: Array) -> dict[str, Any]:
    payload = record[_HEADER:-4]
    if len(record) < _FRAMING or checksum_of(payload) != record[-4:].view("<u4")[0]:
        raise ValueError("its bytes do not match their checksum")
    try:
        features = proto.Example.FromString(payload.tobytes()).features.feature
    except (DecodeError, UnicodeDecodeError):
        raise ValueError("it is not a tf.train.Example") from None
    sample = {}
    for name in sorted(features, key=str):
        if (kind := features[name].WhichOneof("kind")) and isinstance(name, str):
            values = getattr(features[name], kind).value
            dtype = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}[kind]
            lone = dtype is object and len(values) == 1
            sample[name] = values[0] if lone else np.fromiter(values, dtype, len(values))
    return sample


def _scan(data: Array, path: Path | None) -> Iterator[Array | Gap]:
    listed, at = _listed_in_index(path) if path else np.empty((0, 2), np.int64), 0
    if len(listed) and listed[-1].sum() == len(data):
        yield listed
        return
    while at < len(data):
        rows = np.empty((min(SCANNED_AT_ONCE, len(data) // _FRAMING + 1), 2), np.int64)
        count, at, outcome = _find_records(data, at, rows)
        yield rows[:count].copy()
        if outcome == _Outcome.CUT_SHORT:
            yield Gap(at, f"it is cut short, within the record at byte {at:,}")
            return
        if outcome:
            yield Gap(at, f"not a TFRecord file, or damaged: no record starts at byte {at:,}")
            at = _next_header(data, at + 1)
    if len(data) in listed[:, 0]:
        yield Gap(at, f"it is cut short: its .idx lists {listed[-1].sum():,} bytes")


def _listed_in_index(path: Path) -> Array:
    """Return the rows of DALI's index, if there is one and they follow each other."""
    for index in (Path(f"{path}.idx"), path.with_suffix(".idx")):
        with contextlib.suppress(OSError, ValueError, OverflowError):
            rows = np.array(index.read_text("utf-8-sig").split(), np.int64).reshape(-1, 2)
            starts = np.cumsum(rows[:, 1]) - rows[:, 1]
            if (
                np.array_equal(starts, rows[:, 0])
                and _FRAMING <= rows[:, 1].min() <= rows.max() < 1 << 60
            ):
                return rows
    return np.empty((0, 2), np.int64)


@kernel
def _next_header(data: Array, at: int) -> int:
    while at + _HEADER <= len(data):
        if masked_crc(data, at, at + 8) == read(data, at + 8, np.uint32):
            return at
        at += 1
    return len(data)


@kernel
def _find_records(data: Array, at: int, rows: Array) -> tuple[int, int, int]:
    count = 0
    while at < len(data) and count < len(rows):
        if at + _HEADER > len(data):
            return count, at, _Outcome.CUT_SHORT.value
        size = read(data, at, np.int64)
        if masked_crc(data, at, at + 8) != read(data, at + 8, np.uint32):
            return count, at, _Outcome.BAD_CHECKSUM.value
        if not 0 <= size <= len(data) - at - _FRAMING:
            return count, at, _Outcome.CUT_SHORT.value
        rows[count, 0], rows[count, 1] = at, size + _FRAMING
        count, at = count + 1, at + size + _FRAMING
    return count, at, _Outcome.DONE.value


@kernel
def _parse_records(
    data: Array, spans: Array, names: Array, name_starts: Array, given: Array, has_label: bool,
    order: int, found: Array, images: Array, labels: Array, outcomes: Array,
) -> int:  # fmt: skip
    left = 0
    for i in range(len(spans)):
        start, end, image = spans[i, 0] + _HEADER, spans[i, 1] - 4, images[i]
        for role in range(len(found)):
            found[role] = _ABSENT
        sound = start <= end and masked_crc(data, start, end) == read(data, end, np.uint32)
        sound = sound and _find_features(data, start, end, names, name_starts, found, image)
        sound = sound and found[_IMAGE] != _ABSENT and (found[_LABEL] != _ABSENT or not has_label)
        for role in range(_HEIGHT, len(found)):
            found[role] = found[role] if given[role] == _ABSENT else given[role]
        if sound and _describe(data, found, order, image):
            labels[i] = found[_LABEL]
        else:
            outcomes[i] = _Outcome.UNUSUAL.value
            left += 1
    return left


@inlined
def _lone_field(data: Array, start: int, end: int) -> tuple[int, int]:
    """Return the tag and value of a message that has just one field."""
    tag, value, after = next_field(data, start, end)
    return (tag, value) if after == end else (MALFORMED, 0)


@helper
def _find_features(
    data: Array, start: int, end: int, names: Array, name_starts: Array, found: Array, image: Row
) -> bool:
    """Fill in `found`. Return whether the `Example` is laid out as TensorFlow writes it."""
    tag, at = _lone_field(data, start, end)
    while tag == _FIRST and at < end:
        tag, entry, at = next_field(data, at, end)
        name_tag, name, name_end = next_field(data, entry, at)
        value_tag, feature = _lone_field(data, name_end, at)
        if tag != _FIRST or name_tag != _FIRST or value_tag != _SECOND:
            return False
        for role in range(len(found)):
            same = name_end - name == name_starts[role + 1] - name_starts[role]
            for i in range(name_end - name if same else 0):
                same &= data[name + i] == names[name_starts[role] + i]
            if not same:
                continue
            kind, values = _lone_field(data, feature, at)
            form, value = _lone_field(data, values, at) if kind != MALFORMED else (MALFORMED, 0)
            if role == _IMAGE and kind == _FIRST and form == _FIRST:
                image.size = at - value
            elif role != _IMAGE and kind == _INTEGERS and form == _FIRST:
                value, after = varint(data, value, at)
                if after != at:
                    return False
            elif role == _IMAGE or kind != _INTEGERS or form != _LONE_INTEGER:
                return False
            found[role] = value
    return bool(tag == _FIRST)


@helper
def _describe(data: Array, found: Array, order: int, image: Row) -> bool:
    """Point a row at an image file, or at bare pixels. Return False if it is unclear which."""
    at, height, width = found[_IMAGE], found[_HEIGHT], found[_WIDTH]
    if image.size < 8:
        return False
    start, ending = signed(read(data, at, np.uint32)), read(data, at + image.size - 2, np.uint16)
    image.address, image.kind = start_of(data) + at, Kind.ENCODED.value
    if start == 0x474E5089 or (start & 0xFFFFFF == 0xFFD8FF and ending == 0xD9FF):  # PNG, JPEG
        return True
    if not (0 < height < 1 << 31 and 0 < width < 1 << 31) or image.size % (height * width):
        return False
    image.kind, image.order, image.height, image.width = Kind.BYTES.value, order, height, width
    image.channels = image.pixel_stride = image.size // (height * width)
    image.channel_stride, image.row_stride = 1, width * image.channels
    return bool(found[_DEPTH] == _ABSENT or found[_DEPTH] == image.channels)
