import pickle

import numpy as np
import plyvel
import pytest

from prefetch import DataLayer, RecordError, SourceError, Transform, open_source
from prefetch.sources.formats.leveldb import LevelDb
from prefetch.sources.samples.pickles import load_plain
from tests.sources.writers import write, write_leveldb, write_pairs
from tests.support import raw_datum


@pytest.mark.parametrize("seed", range(6))
def test_leveldb_entries_equal_the_librarys_after_any_history(tmp_path, seed):
    rng = np.random.default_rng(seed)
    options = {"write_buffer_size": 1 << 18, "compression": [None, "snappy"][seed % 2]}
    for _ in range(3):
        database = plyvel.DB(str(tmp_path), create_if_missing=True, **options)
        for _ in range(30):
            with database.write_batch() as batch:
                for key in rng.integers(0, 300, rng.integers(1, 9)):
                    if rng.random() < 0.2:
                        batch.delete(b"key%d" % key)
                    else:
                        size = rng.choice([0, 30, 3000, 70000], p=[0.1, 0.5, 0.3, 0.1])
                        batch.put(b"key%d" % key, rng.integers(0, 2, size, np.uint8).tobytes())
        expected = list(database)
        database.close()
        ours = LevelDb(tmp_path, "test")
        values, failures = ours.values(np.arange(len(ours)))
        assert not failures
        assert [(ours.key(i), values.piece(i).tobytes()) for i in range(len(ours))] == expected


def test_leveldb_is_read_while_another_program_has_it_and_damage_is_named(tmp_path, pixels):
    path = write_leveldb(tmp_path / "db", map(raw_datum, pixels))
    holder = plyvel.DB(str(path))
    assert len(open_source(path)) == len(pixels)
    holder.close()
    (table,) = path.glob("*.ldb")
    data = table.read_bytes()
    for damaged, message in ((data[:-9], "cut short"), (b"?" + data[1:], "checksum")):
        write(table, damaged)
        with pytest.raises(SourceError, match=message):
            open_source(path)
    log = max(write_leveldb(tmp_path / "log", map(raw_datum, pixels), compact=False).glob("*.log"))
    write(log, log.read_bytes()[:32768])
    with pytest.raises(SourceError, match="cut short"):
        open_source(log.parent)


def test_bare_images_and_converters_quirks(tmp_path, jpegs):
    bare = write_pairs(tmp_path / "lsun", [(b"%x" % hash(data), data) for data in jpegs])
    with DataLayer(bare, 24, Transform(resize=8, force_color=True)) as layer:
        assert layer.forward().label is None
    wrapped = [
        (b"%d" % n, pickle.dumps(((x,), np.array([n])), n % 4 + 2)) for n, x in enumerate(jpegs)
    ]
    source = open_source(write_pairs(tmp_path / "f2l", [*wrapped, (b"__keys__", pickle.dumps([]))]))
    assert [(sample["image"], sample["label"]) for sample in source] == [
        *zip(jpegs, range(24), strict=True)
    ]


def test_real_databases_that_are_not_caffes(shared):
    folder = shared / "formats/lmdb"
    with DataLayer(
        folder / "ocr_images", 10, Transform(resize=8), phase="TEST", fields="text"
    ) as layer:
        assert all(isinstance(text, str) and text for text in layer.forward().text)
    assert [s["value"] for s in open_source(folder / "plain_text")] == [
        bytes([c]) for c in b"abcdefghij"
    ]
    for name in ("plain_text", "ocr_labels_only"):
        with pytest.raises(SourceError, match="Datum"):
            DataLayer(folder / name, 1)


def test_a_real_mindrecord_whose_other_shards_are_missing(shared, caplog):
    source = open_source(shared / "formats/mindrecord/imagenet.mindrecord0")
    assert "only 1 of its 4 shards" in caplog.text
    assert [sample["data"][:2] for sample in source] == [b"\xff\xd8"] * 5
    assert source[0]["file_name"].endswith("5_5.jpg")


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_pickle_that_asks_for_more_than_plain_data_runs_nothing(tmp_path):
    hostile = pickle.dumps((Touch(tmp_path / "touched"), 1))
    with pytest.raises(RecordError, match=r"asks for _?io\.open"):
        open_source(write_pairs(tmp_path / "db", [(b"0", hostile)]))[0]
    with pytest.raises(SourceError, match=r"asks for _?io\.open"):
        open_source(write(tmp_path / "data_batch_1", hostile))
    assert not (tmp_path / "touched").exists()
    nested = []
    for _ in range(60):
        nested = [nested, nested]
    for data in (
        pickle.dumps(np.array([None])),
        pickle.dumps(nested),
        b"\x80\x02Nr\xff\xff\xff\x7f.",
    ):
        with pytest.raises(ValueError, match="pickle"):
            load_plain(data)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_is_read_as_pickle_reads_it(protocol):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    loaded = load_plain(
        pickle.dumps({"a": [b"", b"\xff", "é", None, np.int16(3)], 2: (array,)}, protocol)
    )
    assert loaded["a"] == [b"", b"\xff", "é", None, 3]
    assert np.array_equal(loaded[2][0], array)
