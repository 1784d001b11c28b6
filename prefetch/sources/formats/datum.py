"""Caffe's `Datum` and Caffe2's `TensorProtos` records, parsed in place."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from prefetch import proto
from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array, Row, helper, inlined, kernel, start_of
from prefetch.native.simd import hint_read
from prefetch.sources.formats.wire import BYTES, FIXED32, MALFORMED, next_field, varint
from prefetch.sources.records import Records

# Tags of Datum, then of TensorProtos and TensorProto.
_CHANNELS, _HEIGHT, _WIDTH, _LABEL, _ENCODED = 1 << 3, 2 << 3, 3 << 3, 5 << 3, 7 << 3
_DATA, _FLOAT, _PACKED_FLOATS = 4 << 3 | BYTES, 6 << 3 | FIXED32, 6 << 3 | BYTES
_TENSOR = 1 << 3 | BYTES
_DIM, _PACKED_DIMS, _DATA_TYPE = 1 << 3, 1 << 3 | BYTES, 2 << 3
_INT32, _PACKED_INT32S = 4 << 3, 4 << 3 | BYTES
_BYTE_DATA, _STRING_DATA = 5 << 3 | BYTES, 6 << 3 | BYTES
_TYPE_BYTE, _TYPE_STRING = 3, 4
_LOOK_AHEAD = 8


class _Fault(IntEnum):
    NONE = 0
    MISPLACED = 1
    MALFORMED = 2
    NO_PIXELS = 3
    WRONG_SIZE = 4
    NOT_CAFFE2 = 5
    SCATTERED_FLOATS = 6  # valid, but not at a fixed stride


_CAUSES = {
    _Fault.MISPLACED: "the entry is a named sub-database, or points outside the file",
    _Fault.MALFORMED: "not a Datum: the bytes do not parse as one",
    _Fault.NO_PIXELS: "the Datum holds neither data nor float_data",
    _Fault.WRONG_SIZE: "its shape is {channels}x{height}x{width}, but it holds {size} values",
    _Fault.NOT_CAFFE2: "neither a Datum nor Caffe2's pair of a BYTE or STRING image and an INT32 "
    "label (SSD's AnnotatedDatum is not supported)",
}


def parse_datums(data: Array, spans: Array, stored_order: Order) -> Records:
    """Describe the record at each (start, end) of `data`, without copying its pixels."""
    images, labels = Images.blank(len(spans), data), np.empty(len(spans), np.int64)
    faults = np.empty(len(spans), np.uint8)
    if _parse_records(data, spans, int(stored_order), images.rows, labels, faults):
        for row in np.flatnonzero(faults).tolist():
            if faults[row] == _Fault.SCATTERED_FLOATS:
                datum = proto.Datum.FromString(data[spans[row, 0] : spans[row, 1]].tobytes())
                planes = np.array(datum.float_data, np.float32)
                images.put_pixels(row, planes.reshape(-1, datum.height, datum.width), stored_order)
            else:
                fields = {name: images.rows[row][name] for name in images.rows.dtype.names or ()}
                images.fail(row, _CAUSES[_Fault(faults[row])].format(**fields))
    return Records(images, labels)


@kernel
def _parse_records(
    data: Array, spans: Array, stored_order: int, images: Array, labels: Array, faults: Array
) -> int:
    failed = 0
    for i in range(len(spans)):
        if i + _LOOK_AHEAD < len(spans):  # the shape is before the pixels, and the label after
            hint_read(start_of(data) + spans[i + _LOOK_AHEAD, 0])
            hint_read(start_of(data) + spans[i + _LOOK_AHEAD, 1] - 1)
        start, end, image = spans[i, 0], spans[i, 1], images[i]
        if start < 0:
            fault, label = _Fault.MISPLACED, 0
        elif start < end and data[start] == _TENSOR:
            fault, label = _parse_tensors(data[start:end], image)
        else:
            fault, label = _parse_datum(data[start:end], image)
        if stored_order != Order.UNKNOWN and image.kind != Kind.ENCODED:
            image.order = stored_order
        labels[i], faults[i] = np.int32(label), fault.value
        failed += fault != _Fault.NONE
    return failed


@inlined
def _has_its_size(image: Row) -> bool:
    sides = (image.channels, image.height, image.width)
    return bool(min(sides) > 0 and float(sides[0]) * sides[1] * sides[2] == image.size)


@helper
def _parse_datum(data: Array, image: Row) -> tuple[_Fault, int]:
    at = label = encoded = pixels = pixel_count = floats = float_count = float_stride = 0
    evenly_spaced = True
    while at < len(data):
        if data[at] == _FLOAT and at + 5 <= len(data):  # one tag per value: keep this short
            tag, value, at = _FLOAT, at + 1, at + 5
        else:
            tag, value, at = next_field(data, at, len(data))
        if tag == _FLOAT:
            if float_count == 0:
                floats, float_stride = value, 5
            evenly_spaced &= float_stride == 5 and value == floats + 5 * float_count
            float_count += 1
        elif tag == MALFORMED or (tag == _PACKED_FLOATS and (at - value) % 4):
            return _Fault.MALFORMED, 0
        elif tag == _PACKED_FLOATS:
            evenly_spaced &= float_count == 0
            floats, float_stride, float_count = value, 4, float_count + (at - value) // 4
        elif tag == _DATA:
            pixels, pixel_count = value, at - value
        elif tag == _CHANNELS:
            image.channels = value
        elif tag == _HEIGHT:
            image.height = value
        elif tag == _WIDTH:
            image.width = value
        elif tag == _LABEL:
            label = value
        elif tag == _ENCODED:
            encoded = value
    if pixel_count:
        image.kind = Kind.ENCODED.value if encoded else Kind.BYTES.value
        image.address, image.size, image.pixel_stride = start_of(data) + pixels, pixel_count, 1
    elif float_count:
        image.kind, image.address = Kind.FLOATS.value, start_of(data) + floats
        image.size, image.pixel_stride = float_count, float_stride
    else:
        return _Fault.NO_PIXELS, label
    if image.kind != Kind.ENCODED and not _has_its_size(image):
        return _Fault.WRONG_SIZE, label
    image.row_stride = image.width * image.pixel_stride
    image.channel_stride = image.height * image.row_stride
    return (_Fault.NONE if pixel_count or evenly_spaced else _Fault.SCATTERED_FLOATS), label


@helper
def _parse_tensors(data: Array, image: Row) -> tuple[_Fault, int]:
    at = tensors = label = 0
    fault = _Fault.NOT_CAFFE2
    while at < len(data):
        tag, value, at = next_field(data, at, len(data))
        if tag == MALFORMED:
            return _Fault.MALFORMED, 0
        if tag == _TENSOR:
            tensors += 1
            if tensors == 1:
                fault = _parse_image_tensor(data[value:at], image)
            elif tensors == 2:
                found, label = _first_int32(data[value:at])
                fault = fault if found else _Fault.NOT_CAFFE2
    return (fault if tensors >= 2 else _Fault.NOT_CAFFE2), label


@inlined
def _set_dim(image: Row, axis: int, value: int) -> int:
    if axis == 0:
        image.height = value
    elif axis == 1:
        image.width = value
    else:
        image.channels = value if axis == 2 else 0
    return axis + 1


@helper
def _parse_image_tensor(data: Array, image: Row) -> _Fault:
    at = axis = data_type = payload = 0
    image.channels = 1
    while at < len(data):
        tag, value, at = next_field(data, at, len(data))
        if tag == MALFORMED:
            return _Fault.MALFORMED
        if tag == _DIM:
            axis = _set_dim(image, axis, value)
        elif tag == _PACKED_DIMS:
            while value < at:
                dim, value = varint(data, value, at)
                axis = _set_dim(image, axis, dim)
        elif tag == _DATA_TYPE:
            data_type = value
        elif tag in (_BYTE_DATA, _STRING_DATA) and not payload:
            payload, image.address, image.size = tag, start_of(data) + value, at - value
    if data_type == _TYPE_STRING and payload == _STRING_DATA:
        image.kind = Kind.ENCODED.value
        return _Fault.NONE
    if data_type != _TYPE_BYTE or payload != _BYTE_DATA:
        return _Fault.NOT_CAFFE2
    image.kind, image.order = Kind.BYTES.value, Order.BGR.value
    image.channel_stride, image.pixel_stride = 1, image.channels
    image.row_stride = image.width * image.pixel_stride
    return _Fault.NONE if _has_its_size(image) else _Fault.WRONG_SIZE


@helper
def _first_int32(data: Array) -> tuple[bool, int]:
    at = 0
    while at < len(data):
        tag, value, at = next_field(data, at, len(data))
        if tag == _INT32:
            return True, value
        if tag == _PACKED_INT32S:
            value, end = varint(data, value, at)
            return end <= at, value
    return False, 0
