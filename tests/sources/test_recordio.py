import numpy as np
import pytest

from prefetch import DataLayer, SourceError, Transform, open_source
from tests.sources.writers import RECORDIO_MAGIC, ir_record, write
from tests.support import save_image


def everything(source, **settings):
    with DataLayer(source, 64, phase="TEST", layout="NHWC", **settings) as layer:
        return next(iter(layer))


def bitmap(seed):
    """An image whose bytes hold the magic number at random places, some in a row."""
    rng = np.random.default_rng(seed)
    data = bytearray(save_image(rng.integers(0, 256, (8, 8, 3), np.uint8), "BMP"))
    for at in rng.integers(14, len(data) // 4, seed % 20) * 4:
        data[at : at + 4] = RECORDIO_MAGIC
    return bytes(data)


def test_split_records_are_put_together(tmp_path):
    files, magic = [bitmap(seed) for seed in range(40)], int.from_bytes(RECORDIO_MAGIC, "little")
    path = write(tmp_path / "a.rec", b"".join(ir_record(x, n, magic) for n, x in enumerate(files)))
    assert [(s["image"], s["id"]) for s in open_source(path)] == [(x, magic) for x in files]
    batch = everything(path)
    assert np.array_equal(batch.data, everything(files).data)
    assert (batch.label.dtype, batch.label.tolist()) == (np.int64, list(range(40)))


def test_float_and_vector_labels(tmp_path):
    for labels, expected in [
        ([0.5, 2], [0.5, 2]),
        ([[1, 2, 3], [4.5]], [[1, 2, 3], [4.5, -1, -1]]),
    ]:
        path = write(tmp_path / f"{labels}", b"".join(ir_record(bitmap(3), y, 1) for y in labels))
        assert (
            everything(path).label.tolist() == open_source(path).read_labels().tolist() == expected
        )


def test_insightfaces_bookkeeping_records_are_not_samples(tmp_path):
    images = [ir_record(bitmap(0), [label, 1], n + 1) for n, label in enumerate([0, 0, 1])]
    people = [ir_record(b"", [4, 6], 0), ir_record(b"", [1, 3], 4), ir_record(b"", [3, 4], 5)]
    assert everything(write(tmp_path / "train.rec", b"".join(images + people))).label.tolist() == [
        0,
        0,
        1,
    ]


def test_a_folder_with_a_rec_is_read_and_its_index_shows_a_missing_end(tmp_path):
    record = ir_record(bitmap(0), 1)
    write(tmp_path / "train.rec", record * 2)
    index = write(tmp_path / "train.idx", b"1\t%d\n0\t0\n" % len(record))
    assert open_source(tmp_path).format == "RecordIO"
    with pytest.raises(SourceError, match="only accompanies"):
        open_source(index)
    index.write_bytes(b"0\t0\n2\t%d\n" % (2 * len(record)))
    with pytest.raises(SourceError, match="cut short"):
        open_source(tmp_path)


def test_a_real_detection_set(shared):
    folder = shared / "formats/recordio"
    listed = [line.split("\t")[1:-1] for line in (folder / "val.lst").read_text().splitlines()]
    batch = everything(folder, transform=Transform(resize=8))
    assert np.array_equal(batch.label, np.array(listed, np.float32))
