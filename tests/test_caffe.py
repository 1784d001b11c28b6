"""Against what BVLC Caffe 1.0 itself wrote and delivered."""

import itertools

import lmdb
import numpy as np
import pytest

from prefetch import DataLayer, tools
from prefetch.transform.mean import read_mean
from tests.support import stream


@pytest.fixture
def golden(shared, monkeypatch):
    monkeypatch.chdir(shared / "caffe_golden")
    return shared / "caffe_golden"


def four_batches(case, phase):
    with DataLayer.from_prototxt(f"{case}.prototxt", phase) as layer:
        data, labels = zip(*(layer.forward() for _ in range(4)), strict=True)
    return np.stack(data), np.stack(labels)


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "mean_values",
        "mean_file",
        "gray",
        "encoded",
        "force_gray",
        "v1",
        "image_data",
        "leveldb",
        "hdf5",
    ],
)
def test_batches_equal_caffes_bit_for_bit(golden, case):
    data, labels = four_batches(case, "TEST")
    expected = np.load(f"{case}.npz")
    assert data.shape == expected["data"].shape
    assert data.tobytes() == expected["data"].tobytes()
    assert labels.dtype == (np.float32 if case == "hdf5" else np.int64)
    assert np.array_equal(labels, expected["label"])


def test_training_crops_come_from_the_same_set_as_caffes(golden):
    centred = stream("raw_lmdb", 11, shuffle=False)[0] - read_mean("mean.binaryproto")
    ours, labels = four_batches("train_random", "TRAIN")
    caffes = np.load("train_random.npz")
    assert np.array_equal(labels, caffes["label"])
    for data in (ours, caffes["data"]):
        for number, sample in enumerate(data.reshape(16, 3, 15, 15)):
            crops = (
                centred[number % 11, :, y : y + 15, x : x + 15][..., ::step]
                for y, x, step in itertools.product(range(6), range(9), (1, -1))
            )
            assert any(np.array_equal(sample, crop) for crop in crops)


def test_the_mean_file_equals_compute_image_means(golden, tmp_path):
    tools.save_mean(tools.compute_mean("raw_lmdb"), tmp_path / "mean")
    assert (tmp_path / "mean").read_bytes() == (golden / "mean.binaryproto").read_bytes()


def entries(path):
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        return list(txn.cursor())


@pytest.mark.parametrize(
    ("caffes", "flags"),
    [("raw_lmdb", {}), ("gray_lmdb", {"gray": True}), ("png_lmdb", {"encoded": True})],
)
def test_converted_records_equal_convert_imagesets(golden, tmp_path, caffes, flags):
    tools.convert("images/", tmp_path / "db", "list.txt", **flags)
    assert entries(tmp_path / "db") == entries(caffes)
