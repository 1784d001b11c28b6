import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, RecordError, SourceError, Transform, open_source
from prefetch.native.crc32c import checksum_of
from tests.sources.writers import example, masked, tfrecord, write
from tests.support import run_python, save_image

PNG = save_image(np.zeros((4, 4, 3), np.uint8), "PNG")


def everything(source, **settings):
    with DataLayer(source, 64, phase="TEST", **settings) as layer:
        return next(iter(layer))


def test_checksums_agree_with_googles_with_and_without_the_instruction():
    data = np.random.default_rng(0).integers(0, 256, 100, np.uint8)
    for size in range(100):
        assert checksum_of(data[:size]).to_bytes(4, "little") == masked(data[:size].tobytes())
    code = "import numpy, prefetch.native.crc32c as c\n"
    code += "print(c.checksum_of(numpy.frombuffer(b'123456789', 'u1')))"
    assert int(run_python(code, NUMBA_CPU_NAME="generic").stdout) == 0xC78AB0E5


def test_a_flipped_bit_fails_just_its_record(tmp_path):
    data = bytearray(tfrecord([example({"image": PNG, "label": n}) for n in range(5)]))
    data[len(data) // 2] ^= 1
    errors = []
    batch = everything(write(tmp_path / "a", data), on_error=errors.append)
    assert batch.label.tolist() == [0, 1, 3, 4]
    assert [(error.key, "checksum" in error.cause) for error in errors] == [("a:2", True)]
    with pytest.raises(RecordError, match="checksum"):
        list(open_source(tmp_path / "a"))


@pytest.mark.parametrize("packed", [True, False])
def test_labels_are_as_stored_unless_an_offset_is_given(tmp_path, packed):
    records = [
        example({"image/encoded": PNG, "image/class/label": n}, packed) for n in (1, -5, 1 << 40)
    ]
    path = write(tmp_path / "a", tfrecord(records))
    assert everything(path).label.tolist() == [1, -5, 1 << 40]
    assert everything(path, label_offset=-1).label.tolist() == [0, -6, (1 << 40) - 1]
    assert len(open_source(path, label_offset=-1).select(labels=[0])) == 1


def test_any_feature_can_be_the_label_or_a_field(tmp_path):
    more = [{"box": [0.5, 1.5], "id": 7, "name": b"cat"}, {}, {"box": [2.5], "id": 9}]
    records = [example({"pic": PNG, "pose": [1.0, n], **extra}) for n, extra in enumerate(more)]
    path = write(tmp_path / "a", tfrecord(records))
    batch = everything(path, label="pose", fields=["box", "id", "name"])
    assert (batch.label.dtype, batch.label.tolist()) == (np.float32, [[1, 0], [1, 1], [1, 2]])
    assert [(box.dtype, box.tolist()) for box in batch.box] == [
        ("f4", x) for x in ([0.5, 1.5], [], [2.5])
    ]
    assert [(each.dtype, len(each)) for each in batch["id"]] == [("i8", 1), ("i8", 0), ("i8", 1)]
    assert [len(name) for name in batch.name] == [3, 0, 0]
    batch = everything(path, fields={"id": -1, "name": b"?", "never": np.int32})
    assert batch.label is None
    assert (batch.id.tolist(), batch.name) == ([7, -1, 9], [b"cat", b"?", b"?"])
    assert [(each.dtype, each.size) for each in batch.never] == [("i4", 0)] * 3
    with pytest.raises(ConfigError, match="give its type or default"):
        open_source(path, fields=["never"])
    with pytest.raises(RecordError, match=r"a:2.*its box is"):
        everything(path, fields={"box": [0.0, 0.0]})


def test_a_record_without_its_label_is_a_bad_record(tmp_path):
    records = [example({"image": PNG, "label": 1}), example({"image": PNG}), b"\xff junk"]
    errors = []
    assert (
        len(everything(write(tmp_path / "a", tfrecord(records)), on_error=errors.append).data) == 1
    )
    assert "no field 'label'" in errors[0].cause
    assert "not a tf.train.Example" in errors[1].cause


def test_bare_pixels(tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    for number, image in enumerate(
        [pixels.tobytes(), pixels.ravel().tolist(), (pixels / 1).ravel().tolist()]
    ):
        path = write(tmp_path / str(number), tfrecord([example({"image": image})]))
        assert np.array_equal(everything(path, shape=(2, 4, 3), layout="NHWC").data[0], pixels)
        planar = everything(path, shape=(2, 4), stored_layout="CHW").data[0]
        assert np.array_equal(planar, pixels.reshape(3, 2, 4))
        with pytest.raises(SourceError, match=r"not an image|pass shape="):
            everything(path)


def test_dalis_index_is_used_if_it_fits_and_shows_a_missing_end(tmp_path, monkeypatch):
    records = [tfrecord([example({"image": PNG, "label": n})]) for n in range(4)]
    size, path = len(records[0]), write(tmp_path / "train", b"".join(records))
    index = write(
        tmp_path / "train.idx", "".join(f"{n * size} {size}\r\n" for n in range(4)).encode()
    )
    with monkeypatch.context() as patch:
        patch.delattr("prefetch.sources.formats.tfrecord._find_records")
        assert everything(tmp_path).label.tolist() == [0, 1, 2, 3]
    write(path, b"".join(records[:3]))
    with pytest.raises(SourceError, match=r"cut short: its \.idx lists"):
        open_source(path)
    index.write_text("0 17\n17 99\n")
    assert len(open_source(path)) == 3


def test_a_length_that_looks_like_gzip_is_still_plain(tmp_path):
    assert len(open_source(write(tmp_path / "a", tfrecord([bytes(0x088B1F)] * 2)))) == 2


def test_real_files(shared):
    folder = shared / "formats/tfrecord"
    assert everything(folder / "three_jpegs.data", transform=Transform(resize=8)).data.shape == (
        3,
        3,
        8,
        8,
    )
    assert everything(folder / "raw_pixels.tfrecords").data.shape == (10, 3, 100, 100)
    samples = list(open_source(folder / "all_types.data"))
    assert (len(samples), samples[0]["col_sint64"].tolist()) == (12, [-(2**63)])
    assert len(list(open_source(folder / "text.tfrecord"))) == 3
    with pytest.raises(SourceError, match="not an image of a known format"):
        everything(folder / "slim_keys_dummy.tfrecord")


def test_bare_pixels_must_have_the_stated_channels(tmp_path):
    floats = example({"image": np.zeros((4, 4, 3), np.float32).tobytes(), "label": 1})
    source = open_source(write(tmp_path / "a", tfrecord([floats])), shape=(4, 4, 3))
    assert (
        "192 values do not make an image of 4x4x3" in source.read(np.arange(1)).images.failures[0]
    )
