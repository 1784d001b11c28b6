import itertools

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from prefetch import DataLayer, RecordError, Transform, proto
from prefetch.sources import Order
from prefetch.sources.formats.datum import parse_datums
from tests.support import dims, field, raw_datum, save_image, stream, varint, write_lmdb

PLANES = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
FLOATS = (PLANES * -1.5).astype(np.float32)


def parse(record):
    return parse_datums(
        np.frombuffer(record, np.uint8), np.array([[0, len(record)]]), Order.UNKNOWN
    )


def test_fields_in_any_order_among_unknown_ones():
    fields = [field(1, 3), field(2, 2), field(3, 4), field(4, PLANES.tobytes()), field(5, -7)]
    unknown = field(8, 99) + field(300, b"xyz") + b"\x4d1234" + b"\x5112345678"
    for order in itertools.permutations(fields):
        images, labels, _ = parse(unknown.join(order))
        assert np.array_equal(images.pixels(0), PLANES)
        assert labels.tolist() == [-7]


@pytest.mark.parametrize(
    "record",
    [
        raw_datum(FLOATS),
        dims(FLOATS) + field(6, FLOATS.tobytes()),
        dims(FLOATS) + field(6, FLOATS[:1].tobytes()) + field(6, FLOATS[1:].tobytes()),
        b"5" + FLOATS.tobytes()[:4] + dims(FLOATS) + field(6, FLOATS.tobytes()[4:]),
    ],
)
def test_floats_packed_or_not(tmp_path, record):
    data, _ = stream(write_lmdb(tmp_path, [record]), 1, Transform(mean_value=1, scale=2))
    assert np.array_equal(data[0], (FLOATS - 1) * 2)


def test_caffe2_records(tmp_path):
    interleaved = PLANES.transpose(1, 2, 0)
    body = field(2, 3) + field(5, interleaved.tobytes())
    label = field(1, field(2, 2) + field(4, varint(9)))
    records = [
        field(1, field(1, 2) + field(1, 4) + field(1, 3) + body) + label,
        field(1, field(1, bytes([2, 4, 3])) + body) + field(1, field(2, 2) + field(4, 9)) + label,
        field(1, field(2, 4) + field(6, save_image(interleaved[..., ::-1], "PNG"))) + label,
    ]
    # These records are BGR by definition, so asking for RGB needs no stored_order.
    with DataLayer(write_lmdb(tmp_path, records), 3, Transform(channel_order="RGB")) as layer:
        data, labels = layer.forward()
    assert np.array_equal(data, [PLANES[::-1]] * 3)
    assert labels.tolist() == [9, 9, 9]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (raw_datum(PLANES)[:-8], "do not parse"),
        (dims(PLANES) + field(4, bytes(23)), "3x2x4, but it holds 23"),
        (field(1, -3) + field(2, -2) + field(3, 4) + field(4, bytes(24)), "holds 24"),
        (field(1, 2**22) + field(2, 2**21) + field(3, 2**21) + field(4, b"x"), "holds 1"),
        (dims(PLANES), "neither data nor float_data"),
        (b"", "neither data nor float_data"),
        (field(1, raw_datum(PLANES)) + field(2, 0), "AnnotatedDatum"),
        (field(4, b"plain words") + field(7, 1), "not an image"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(tmp_path, record, cause):
    with DataLayer(write_lmdb(tmp_path, [raw_datum(PLANES), record]), 2) as layer:
        with pytest.raises(RecordError, match=cause) as caught:
            layer.forward()
        assert (caught.value.key, caught.value.index) == ("00000001", 1)


def test_mutated_records_are_read_as_protobuf_reads_them_or_refused():
    rng, agreed = np.random.default_rng(0), 0
    for attempt in range(3000):
        record = bytearray(raw_datum(FLOATS[:1] if attempt % 2 else PLANES, 300))
        record[rng.integers(1, len(record))] = rng.integers(256)
        images, labels, _ = parse(bytes(record))
        try:
            datum = proto.Datum.FromString(bytes(record))
        except DecodeError:
            assert images.failures
            continue
        if not images.failures and not datum.encoded:
            expected = list(datum.data) or datum.float_data
            assert np.array_equal(images.pixels(0).ravel(), expected, equal_nan=True)
            assert labels[0] == datum.label
            agreed += 1
    assert agreed > 1000
