import numpy as np
import pytest

from prefetch import derived, limits, recipes, tools
from prefetch.images.jpeg.index import SeekIndex
from tests.support import Memory, stream


def run(source, **settings):
    return stream(source, 12, recipes.imagenet_train(32), steps=6, **settings)[0].tobytes()


@pytest.fixture
def added(monkeypatch):
    """The records whose scans had to be walked."""
    records, real = [], SeekIndex.add

    def add(self, additions, size):
        records.extend(additions["record"][additions["size"] > 0].tolist())
        real(self, additions, size)

    monkeypatch.setattr(SeekIndex, "add", add)
    return records


def test_cold_warm_and_disabled_agree_and_a_warm_index_saves_every_walk(
    jpeg_database, jpegs, added
):
    expected = run(jpeg_database, seek_index=False)
    assert not derived.folder().exists()
    assert run(jpeg_database) == expected
    assert set(added) == set(range(24))
    added.clear()
    assert run(jpeg_database, threads=5) == expected
    assert not added
    (file,) = derived.folder().iterdir()
    assert file.stat().st_size < 0.06 * sum(map(len, jpegs))


def test_building_it_ahead_is_complete_and_repeatable(jpeg_database, jpegs, added):
    report = tools.build_index(jpeg_database)
    assert (report.jpegs, report.jpeg_bytes, report.errors) == (24, sum(map(len, jpegs)), [])
    added.clear()
    run(jpeg_database)
    assert tools.build_index(jpeg_database) == report
    assert not added


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_index_costs_only_time(jpeg_database, added, seed):
    expected, rng = run(jpeg_database), np.random.default_rng(seed)
    (file,) = derived.folder().iterdir()
    contents = np.fromfile(file, np.uint8)
    if seed == 0:
        contents = contents[: len(contents) // 2]
    elif seed == 1:
        contents[: 8 * 24] = np.roll(contents[: 8 * 24], 8)
    else:
        contents[rng.integers(0, len(contents) // seed**2, 30)] ^= 1 << seed
    contents.tofile(file)
    added.clear()
    assert run(jpeg_database) == expected
    assert added
    added.clear()
    assert run(jpeg_database) == expected
    assert not added


def test_an_entry_of_a_changed_jpeg_is_not_used(jpegs, added):
    run(Memory(jpegs, "same"))
    changed = [data[:30] + bytes([data[30] + 1]) + data[31:] for data in jpegs]
    added.clear()
    assert run(Memory(changed, "same")) == run(Memory(changed))
    assert set(added) == set(range(24))


@pytest.mark.parametrize(
    "setting", [("PREFETCH_CACHE_BYTES", "0"), ("PREFETCH_CACHE_DIR", "/dev/null/x")]
)
def test_without_room_it_says_so_once_and_goes_on(jpeg_database, monkeypatch, caplog, setting):
    monkeypatch.setenv(*setting)
    assert run(jpeg_database) == run(jpeg_database, seek_index=False)
    assert caplog.text.count("will be slower") == 1


def test_the_least_recently_used_index_makes_way(jpegs, monkeypatch):
    monkeypatch.setenv("PREFETCH_CACHE_BYTES", str(sum(map(len, jpegs)) // 7))
    for name in "abcdef":
        run(Memory(jpegs, name))
    names = {path.stem for path in derived.folder().iterdir()}
    assert "f" in names
    assert "a" not in names
    assert (
        sum(path.stat().st_size for path in derived.folder().iterdir()) <= limits.CACHE_BYTES.value
    )
