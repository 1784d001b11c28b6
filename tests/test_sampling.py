import json

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, Transform, mix, open_source
from tests.support import raw_datum, raw_lmdb, stream, write_lmdb

SOURCES = {
    "subset": lambda source: source.split_off(10)[0],
    "weights": lambda source: source.resample(40, np.arange(53)),
    "balance": lambda source: source.zip(np.arange(53) // 50).balance(),
    "mix": lambda source: mix([source[:9], source[9:]], [1, 2]),
}


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("name", SOURCES)
def test_any_sampling_resumes_at_another_world_size(database, name, repeats):
    source, transform = SOURCES[name](open_source(database)), Transform(crop_size=9, mirror=True)
    with DataLayer(source, 12, transform, repeats=repeats) as layer:
        for _ in range(5):
            layer.forward()
        state, expected = json.loads(json.dumps(layer.state_dict())), layer.forward().data
    parts = []
    for rank in range(3):
        with DataLayer(source, 4, transform, repeats=repeats, rank=rank, world_size=3) as layer:
            layer.load_state_dict(state)
            parts.append(layer.forward().data)
    assert np.array_equal(np.concatenate(parts), expected)


def test_a_state_is_refused_by_another_sampling(database):
    source = open_source(database)
    with DataLayer(source.resample(weights=np.arange(53)), 4) as layer:
        state = layer.state_dict()
    for other in (source, source.resample(weights=np.ones(53)), source[::-1]):
        with DataLayer(other, 4) as layer, pytest.raises(ConfigError, match="the state has"):
            layer.load_state_dict(state)


def test_a_state_is_refused_by_other_python_data(pixels):
    with (
        DataLayer(list(pixels), 4) as first,
        DataLayer(list(~pixels), 4) as second,
        pytest.raises(ConfigError, match="dataset"),
    ):
        second.load_state_dict(first.state_dict())


def test_repeated_augmentation_draws_each_copy_anew(database):
    data, index = stream(database, 51, Transform(crop_size=9), repeats=3)
    assert np.array_equal(index, np.repeat(stream(database, 17)[1], 3))
    assert len({sample.tobytes() for sample in data}) > 48
    with pytest.raises(ConfigError, match="repeats needs shuffle"):
        DataLayer(database, 4, repeats=2, shuffle=False)


LAYER = """layer { name: "%s" type: "Data" top: "%s" transform_param { %s }
    data_param { source: "%s" batch_size: 5 shuffle: true } }\n"""


def test_a_nets_paired_layers_stay_in_step(tmp_path, database, pixels):
    masks, crop = raw_lmdb(tmp_path / "masks", pixels[:, :1]), "crop_size: 7 mirror: true"
    (tmp_path / "net").write_text(
        LAYER % ("a", "data", crop, database) + LAYER % ("b", "mask", crop, masks)
    )
    first, second = (DataLayer.from_prototxt(tmp_path / "net", name=name) for name in "ab")
    for _ in range(25):
        assert np.array_equal(first.forward().data[:, :1], second.forward().data)
    with pytest.raises(ConfigError, match="open it by itself"):
        DataLayer.from_prototxt(tmp_path / "net", name=["a", "b"])


def test_paired_layers_opened_together_skip_together(tmp_path, pixels, caplog):
    images = write_lmdb(
        tmp_path / "images", [b"bad" if n % 9 == 4 else raw_datum(x) for n, x in enumerate(pixels)]
    )
    vectors = raw_lmdb(tmp_path / "vectors", pixels[:, :, :1, :1].astype("f4"))
    (tmp_path / "net").write_text(
        LAYER % ("a", "data", "", images) + LAYER % ("b", "label", "", vectors)
    )
    with DataLayer.from_prototxt(tmp_path / "net", name=["a", "b"], on_error="skip") as layer:
        for _ in range(25):
            data, label = layer.forward()
            assert np.array_equal(data[:, :, 0, 0], label)
    with pytest.raises(ConfigError, match="out of step"):
        DataLayer.from_prototxt(tmp_path / "net", name="a", on_error="skip")
