import os
import shutil

import lmdb
import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, PrefetchError, SourceError, derived, open_source
from prefetch.sources.formats.lmdb import BTree
from tests.support import raw_datum, raw_lmdb, stream, write_lmdb


def contents(path):
    tree = BTree(path / "data.mdb", "test")
    spans = tree.values(np.arange(len(tree)))[0].spans
    return [(tree.key(i), tree.data[start:end].tobytes()) for i, (start, end) in enumerate(spans)]


@pytest.mark.parametrize("engine", [0, 1])
def test_the_walk_agrees_with_liblmdbs_cursor_after_random_edits(tmp_path, engine):
    has_both = int(lmdb.__version__.split(".")[0]) >= 3
    if engine and not has_both:
        pytest.skip("this py-lmdb has no LMDB 1.0")
    rng, keys = np.random.default_rng(engine), []
    options = {"lib_version": engine} if has_both else {}
    with lmdb.open(str(tmp_path), map_size=1 << 30, **options) as env:
        for _ in range(5):
            with env.begin(write=True) as txn:
                for _ in range(900):
                    keys.append(rng.bytes(rng.integers(1, 200)))
                    txn.put(keys[-1], rng.bytes(rng.choice([0, 7, 500, 1990, 2040, 4080, 9000])))
                for number in rng.integers(0, len(keys), 300):
                    txn.delete(keys[number])
        assert env.stat()["depth"] >= 3
        with env.begin() as txn:  # while liblmdb has it open too
            assert contents(tmp_path) == list(txn.cursor())


def test_a_real_caffe_database_that_is_longer_than_its_pages(shared):
    with DataLayer(shared / "formats/lmdb/caffe_datum", 380, phase="TEST") as layer:
        data, label = layer.forward()
    assert data.shape == (380, 3, 32, 32)
    assert np.bincount(label).tolist() == [55, 325]


def test_single_files_and_data_mdb_itself(tmp_path, database, pixels):
    single = write_lmdb(tmp_path / "one.lmdb", map(raw_datum, pixels), subdir=False)
    for path in (single, database / "data.mdb", str(database) + "/"):
        assert np.array_equal(stream(path, 53, shuffle=False)[0], pixels)


def test_two_layers_share_a_database_and_leave_its_folder_as_it_was(tmp_path, pixels):
    path = raw_lmdb(tmp_path / "db", pixels)
    before = [(p.name, p.stat().st_mtime_ns) for p in (tmp_path, path, *path.iterdir())]
    path.chmod(0o555)
    with DataLayer(path, 8) as train, DataLayer(path, 8, phase="TEST") as test:
        for batch in (train.forward(), test.forward()):
            assert np.array_equal(batch.data, pixels[batch.index])
    assert [(p.name, p.stat().st_mtime_ns) for p in (tmp_path, path, *path.iterdir())] == before


def test_raw_pixels_are_read_without_a_copy(database, pixels):
    source = open_source(database)
    first, second = (source.read(np.array([5])).images.pixels(0) for _ in range(2))
    assert np.shares_memory(first, second)
    del source
    assert np.array_equal(first, pixels[5])


def test_record_numbers_are_checked(database):
    for number in (-1, 53):
        with pytest.raises(IndexError, match=r"0\.\.52"):
            open_source(database).read(np.array([number]))


@pytest.mark.parametrize(
    ("size", "message"),
    [(0, "empty"), (100, "truncated"), (5000, "truncated"), (-4096, "truncated")],
)
def test_a_short_file_is_refused(tmp_path, database, size, message):
    (tmp_path / "data.mdb").write_bytes((database / "data.mdb").read_bytes()[:size])
    with pytest.raises(SourceError, match=message):
        DataLayer(tmp_path, 1)


def test_a_file_cut_after_opening_is_an_error_rather_than_sigbus(tmp_path, database):
    shutil.copy(database / "data.mdb", tmp_path)
    source = open_source(tmp_path)
    os.truncate(tmp_path / "data.mdb", 8192)
    with pytest.raises(SourceError, match="truncated"):
        source.read(np.arange(53))


def test_other_things_are_named(tmp_path):
    (tmp_path / "level").mkdir()
    (tmp_path / "level/CURRENT").touch()
    (tmp_path / "text").write_text("hello, world")
    write_lmdb(tmp_path / "empty", [])
    write_lmdb(tmp_path / "words", [b"some words", b"more words"])
    for name, message in [
        ("missing", "no such file"),
        ("level", "LevelDB"),
        ("text", "not a known format"),
        (".", "holds lmdb .empty. and leveldb"),
        ("empty", "no records"),
        ("words", "not a Datum"),
    ]:
        with pytest.raises(SourceError, match=message):
            DataLayer(tmp_path / name, 1)
    with pytest.raises(ConfigError, match="stored_order"):
        open_source(tmp_path / "words", stored_order="GBR")


def test_damaged_pages_give_errors(tmp_path, database):
    rng, clean, refused = np.random.default_rng(0), np.fromfile(database / "data.mdb", np.uint8), 0
    for attempt in range(300):
        damaged = clean.copy()
        places = rng.integers(0, len(clean) // 4096, 2) * 4096 + rng.integers(0, 48, 2)
        damaged[places] = rng.integers(0, 256, 2)
        damaged.tofile(tmp_path / f"{attempt}")
        try:
            source = open_source(tmp_path / f"{attempt}")
            refused += bool(source.read(np.arange(len(source))).images.failures)
        except PrefetchError:
            refused += 1
    assert refused > 50


def test_offsets_of_a_large_database_are_remembered_and_checked(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4000, 1, 32, 32), np.uint8)
    path = raw_lmdb(tmp_path / "db", images)
    open_source(path)
    (table,) = derived.folder().iterdir()
    written = table.stat().st_ino, table.read_bytes()
    open_source(path)
    assert table.stat().st_ino == written[0]
    for damaged in (written[1][:-800] + bytes(800), written[1][:801], b""):
        table.unlink()
        table.write_bytes(damaged)
        assert np.array_equal(stream(path, 4000, shuffle=False, dtype="uint8")[0], images)
        assert table.read_bytes() == written[1]
