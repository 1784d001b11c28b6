import gzip
import pickle
import threading
import time

import h5py
import numpy as np
import pytest
from PIL import Image

from prefetch import (
    ConfigError,
    DataLayer,
    RecordError,
    SourceError,
    Transform,
    open_source,
    recipes,
)
from tests.sources.writers import idx, npy, write

RNG = np.random.default_rng(0)


def everything(source, transform=None, **settings):
    with DataLayer(source, 64, transform, **{"phase": "TEST", **settings}) as layer:
        return next(iter(layer))


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8", ">i2", "?"])
def test_any_numbers_in_any_arrangement(dtype):
    pixels = RNG.integers(0, 99, (6, 3, 20, 21)).astype(dtype)
    for given, expected in [
        (pixels, pixels),
        (pixels.transpose(0, 2, 3, 1), pixels),
        (np.asfortranarray(pixels)[::-1, :, ::2, ::-1], pixels[::-1, :, ::2, ::-1]),
        (pixels[:, 0], pixels[:, :1]),
        (pixels[:, 0, :, 0], pixels[:, 0, :, 0]),
        (pixels[:, 0, 0, 0], pixels[:, 0, 0, 0]),
        (pixels.reshape(6, 3, 4, 5, 21), pixels.reshape(6, 3, 4, 5, 21)),
    ]:
        data = everything(given).data
        assert data.shape == expected.shape
        assert np.array_equal(data, expected)


def test_what_is_unclear_or_uneven_is_refused():
    with pytest.raises(ConfigError, match="stored_layout"):
        open_source(np.zeros((2, 3, 5, 3)))
    assert everything(np.zeros((2, 7, 5, 6)), stored_layout="HWC").data.shape == (2, 6, 7, 5)
    with pytest.raises(SourceError, match="2 images, but its label"):
        open_source((np.zeros((2, 5, 5)), [1, 2, 3]))
    with pytest.raises(SourceError, match="no records"):
        everything(np.zeros((0, 5, 5)))
    with pytest.raises(ConfigError, match="source must be"):
        open_source(iter([]))


def test_columns_give_labels_and_fields():
    columns = {
        "image": np.zeros((3, 2, 2)),
        "y": ["b", "a", "b"],
        "box": np.eye(3),
        "who": list("xyz"),
    }
    batch = everything(columns, classes=["a", "b"], fields=["box", "who"], last_batch="pad")
    assert batch.label[:4].tolist() == [1, 0, 1, -100]
    assert np.array_equal(batch.box, np.eye(64, 3))
    assert batch.who[:4] == ["x", "y", "z", None]
    assert pickle.loads(pickle.dumps(batch)).who == batch.who


def test_npz_splits_and_object_arrays(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        x_train=np.ones((3, 2, 2)),
        y_train=[1] * 3,
        x_test=np.ones((2, 2, 2)),
        y_test=[0] * 2,
    )
    assert everything(tmp_path / "a.npz").label.tolist() == [0, 0]
    assert len(open_source(tmp_path / "a.npz", split="train")) == 3
    for data in (npy(np.array([{}])), npy(np.ones((9, 9)))[:-1]):
        with pytest.raises(SourceError, match=r"not a whole \.npy"):
            open_source(write(tmp_path / "b.npy", data))


def test_mnist(tmp_path):
    pixels = RNG.integers(0, 256, (5, 28, 28), np.uint8)
    for split, count in (("train", 5), ("t10k", 2)):
        write(tmp_path / f"raw/{split}-images-idx3-ubyte.gz", gzip.compress(idx(pixels[:count])))
        write(tmp_path / f"raw/{split}-images-idx3-ubyte", idx(pixels[:count]))
        write(
            tmp_path / f"raw/{split}-labels-idx1-ubyte.gz",
            gzip.compress(idx(np.arange(count, dtype="u1"))),
        )
    assert len(everything(tmp_path).data) == 2
    batch = everything(tmp_path, split="train")
    assert np.array_equal(batch.data[:, 0], pixels)
    assert batch.label.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(SourceError, match="these are labels"):
        open_source(tmp_path / "raw/t10k-labels-idx1-ubyte.gz")


def test_real_mnist_and_cifar_files(shared):
    mnist, cifar = shared / "formats/mnist", shared / "formats/cifar"
    assert everything(mnist / "train-images-idx3-ubyte.gz", labels=False).data.shape == (
        20,
        1,
        28,
        28,
    )
    with pytest.raises(SourceError, match="beside it"):
        open_source(mnist / "train-images-idx3-ubyte.gz")
    with pytest.raises(SourceError, match="its header says"):
        open_source(mnist / "nonconforming/t10k-images-idx3-ubyte.gz")
    assert len(open_source(cifar / "cifar10", split="train")) == 16
    assert everything(cifar / "cifar10", recipes.cifar_val()).data.shape == (4, 3, 32, 32)
    batch = everything(cifar / "cifar100", fields=["coarse_label", "filename"])
    assert (batch.coarse_label.tolist(), batch.filename[0]) == ([2, 5, 6, 7], "2_5.jpg")


def test_cifars_classes_and_a_cut_file(tmp_path):
    write(tmp_path / "test_batch.bin", bytes(2 * 3073))
    write(tmp_path / "batches.meta.txt", b"airplane\r\nautomobile\n\n")
    assert open_source(tmp_path).classes == ["airplane", "automobile"]
    with pytest.raises(SourceError, match="cut short"):
        open_source(write(tmp_path / "test_batch.bin", bytes(5000)))


def test_an_hdf5_layer_gives_each_top_from_several_files(tmp_path):
    rows = RNG.normal(size=(9, 4))
    for name, part, options in (("a b.h5", slice(4), {}), ("c.h5", slice(4, 9), {"chunks": True})):
        with h5py.File(tmp_path / name, "w") as file:
            for key, values in {"in": rows, "out": np.arange(9), "g/w": rows[:, :3, None]}.items():
                file.create_dataset(key, data=values[part], **options)
    write(tmp_path / "list.txt", b"\xef\xbb\xbfa b.h5\r\n\r\nc.h5\r\n")
    text = """layer { type: "HDF5Data" top: ["in", "out", "g/w"]
        hdf5_data_param { source: "list.txt" batch_size: 9 shuffle: true } }"""
    with DataLayer.from_prototxt(write(tmp_path / "net", text.encode())) as layer:
        batch = layer.forward()
    assert sorted(batch.label) == list(range(9)) != batch.label.tolist()
    assert np.array_equal(batch.data, rows[batch.label].astype("f4"))
    assert np.array_equal(batch["g/w"], rows[batch.label, :3, None])
    write(tmp_path / "c.h5", (tmp_path / "c.h5").read_bytes()[:-99])
    with pytest.raises(SourceError, match="not a whole HDF5 file"):
        DataLayer.from_prototxt(tmp_path / "net")


def test_a_memory_data_layer_serves_arrays_as_they_are(tmp_path, caplog):
    text = """layer { type: "MemoryData" top: ["d", "l"] transform_param { scale: 2 }
        memory_data_param { batch_size: 4 channels: 2 height: 3 width: 4 } }"""
    path, data = write(tmp_path / "net", text.encode()), RNG.normal(size=(6, 2, 3, 4)).astype("f4")
    with DataLayer.from_prototxt(path, source=(data, np.arange(6))) as layer:
        layer.forward()
        assert np.array_equal(layer.forward().data, data[[4, 5, 0, 1]])
    assert "does not transform" in caplog.text
    with pytest.raises(ConfigError, match=r"says \(2, 3, 4\)"):
        DataLayer.from_prototxt(path, source=data[:, :1])
    with pytest.raises(ConfigError, match="pass source="):
        DataLayer.from_prototxt(path)


class Dataset:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.make(index)


def test_any_object_with_a_length_and_items():
    pixels = RNG.integers(0, 256, (12, 5, 6, 3), np.uint8)
    for make in (
        lambda i: (Image.fromarray(pixels[i]).convert("RGBA"), i),
        lambda i: {"img": pixels[i].transpose(2, 0, 1), "target": np.array([i])},
        lambda i: [npy(pixels[i]), np.int8(i), "more"],
    ):
        batch = everything(Dataset(make), Transform(channel_order="RGB"), layout="NHWC")
        assert np.array_equal(batch.data, pixels)
        assert batch.label.tolist() == list(range(12))
    assert everything(Dataset(pixels.__getitem__)).label is None
    assert everything(Dataset(lambda i: (i / 2, pixels[i])), image=1, label=0).label[3] == 1.5
    with pytest.raises(RecordError, match=r"record 9 .*ZeroDivisionError"):
        everything(Dataset(lambda i: (pixels[i], 1 // (9 - i))))


def test_an_object_is_used_by_one_thread_at_a_time_unless_it_is_said_to_be_safe():
    inside, overlaps = threading.Lock(), []

    def make(_index):
        if inside.acquire(blocking=False):
            time.sleep(0.002)
            inside.release()
        else:
            overlaps.append(1)
        return np.zeros((600, 600, 3), np.float32)

    for is_safe in (False, True):
        with DataLayer(
            Dataset(make), 4, parser_threads=3, prefetch=6, thread_safe=is_safe
        ) as layer:
            for _ in range(12):
                layer.forward()
        assert bool(overlaps) == is_safe
