import pickle

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, SourceError, Transform, open_source, recipes, tools
from tests.sources import writers
from tests.support import pillow

LABELS = [number // 5 for number in range(24)]
ENCODED = [
    "folder", "list", "tfrecord", "tfrecord gzip", "tfrecord zlib", "recordio", "tar", "tgz",
    "mindrecord", "pickled tuples", "msgpack tuples", "leveldb", "leveldb log", "object",
]  # fmt: skip
RAW = [
    "cifar python", "cifar binary", "cifar-100 binary", "arrays", "planar arrays", "npy", "npz",
    "hdf5", "hdf5 gzip", "tfrecord", "tar", "object",
]  # fmt: skip


@pytest.fixture(scope="module")
def encoded(tmp_path_factory, jpegs):
    return writers.encoded_sources(tmp_path_factory.mktemp("encoded"), jpegs, LABELS)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)
    return writers.raw_sources(tmp_path_factory.mktemp("raw"), pixels, np.array(LABELS))


def two_epochs(source, transform, **settings):
    with DataLayer(source, 4, transform, seed=3, rank=1, world_size=2, **settings) as layer:
        return [
            (b.data.tobytes(), b.label.tobytes(), b.index.tolist()) for _ in "12" for b in layer
        ]


def tree(path):
    root = next(parent for parent in path.parents if parent.name.startswith(("encoded", "raw")))
    return {each: each.stat().st_mtime_ns for each in root.rglob("*")}


@pytest.mark.parametrize("name", ENCODED)
def test_the_same_files_give_the_same_batches(encoded, name):
    before, transform = tree(encoded["lmdb"]), recipes.imagenet_train(48)
    assert two_epochs(encoded[name], transform) == two_epochs(encoded["lmdb"], transform)
    assert tree(encoded["lmdb"]) == before


@pytest.mark.parametrize("name", RAW)
def test_the_same_pixels_give_the_same_batches(raw, name):
    batches = [
        two_epochs(raw[n], recipes.cifar_train(), stored_order="RGB") for n in (name, "lmdb")
    ]
    assert batches[0] == batches[1]


@pytest.mark.parametrize("name", ["lmdb", *ENCODED[:-1]])
def test_each_gives_labels_samples_a_seek_index_and_a_pickle(encoded, jpegs, name):
    source = pickle.loads(pickle.dumps(open_source(encoded[name])))
    assert source.read_labels().tolist() == LABELS
    assert len({source.key(index) for index in range(24)}) == 24
    samples = list(source.decode("rgb8"))
    assert [sample["__key__"] for sample in samples] == [source.key(i) for i in range(24)]
    for sample, data in zip(samples, jpegs, strict=True):
        (image,) = (value for value in sample.values() if np.ndim(value) == 3)
        assert np.array_equal(image, pillow(data))
    assert len(source.select(lambda sample: sample["label"] == 2)) == 5
    assert tools.build_index(source).jpegs == 24


@pytest.mark.parametrize("name", ENCODED)
def test_convert_takes_any_source(encoded, tmp_path, jpegs, name):
    assert tools.convert(encoded[name], tmp_path / "db", encoded=True).written == 24
    assert [(s["image"], s["label"]) for s in open_source(tmp_path / "db")] == [
        *zip(jpegs, LABELS, strict=True)
    ]


def test_convert_stores_raw_pixels_in_caffes_order(raw, tmp_path):
    pixels, _ = raw["arrays"]
    for name, flags in (("raw", {}), ("png", {"encoded": True})):
        tools.convert(raw["cifar python"], tmp_path / name, **flags)
        with DataLayer(tmp_path / name, 24, phase="TEST", dtype="uint8", layout="NHWC") as layer:
            assert np.array_equal(layer.forward().data, pixels[..., ::-1])
    tools.convert(pixels / np.float32(7), tmp_path / "floats", stored_order="BGR")
    assert np.array_equal(open_source(tmp_path / "floats")[5]["image"], pixels[5] / np.float32(7))
    with pytest.raises(ConfigError, match="one whole number"):
        tools.convert((pixels, np.ones((24, 2))), tmp_path / "vectors")


@pytest.mark.parametrize(
    "name", ["tfrecord gzip", "tfrecord zlib", "recordio", "tgz", "mindrecord", "tar", "tfrecord"]
)
def test_a_file_that_is_cut_short_anywhere_is_refused(encoded, tmp_path, name):
    root = encoded["lmdb"].parent
    path = {"tar": root / "wds/0.tar", "tfrecord": root / "tf/train-00000-of-00002"}.get(
        name, encoded[name]
    )
    data = path.read_bytes()
    end = len(data.rstrip(b"\0")) if name == "tar" else len(data)
    sizes = [
        *np.random.default_rng(0).integers(1, end, 12),
        end - 1,
        *([1024, end + -end % 512] if name == "tar" else []),
    ]
    for size in sizes:
        with pytest.raises(SourceError, match=r"cut short|not a known format"):
            open_source(writers.write(tmp_path / f"{size}", data[:size]))


def test_files_that_other_libraries_wrote(shared):
    golden, written = shared / "caffe_golden", shared / "written"
    sources = [
        golden / "png_lmdb", golden / "raw_leveldb", f"{written}/shard-*.tar",
        written / "images.mindrecord", *written.glob("slim*"),
    ]  # fmt: skip
    transform = Transform(crop_size=15, mirror=True)
    expected = two_epochs(open_source(golden / "list.txt", root=golden / "images"), transform)
    for source in sources:
        assert two_epochs(source, transform) == expected, source


def test_an_option_is_honoured_or_refused(encoded):
    for name, options, message in [
        ("folder", {"image": "jpg"}, "image does not apply"),
        ("recordio", {"shape": (3, 3)}, "shape does not apply"),
        ("lmdb", {"split": "train"}, "no splits"),
        ("tar", {"lable": "cls"}, "nearest setting is label"),
        ("tar", {"format": "parquet"}, "format must be one of"),
        ("tar", {"counts": 11}, "counts= differs"),
        ("tfrecord", {"label": "image/class/lable"}, "nearest is 'image/class/label'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            open_source(encoded[name], **options)
    with pytest.raises(SourceError, match="not a TFRecord file"):
        open_source(encoded["recordio"], format="tfrecord")
