import dataclasses

import numpy as np
import pytest

from prefetch import ConfigError, Transform, proto, recipes
from prefetch.transform.mean import read_mean


def test_python_and_prototxt_are_one_vocabulary():
    schema = proto.LayerParameter().transform_param.DESCRIPTOR.fields_by_name
    assert {field.name for field in dataclasses.fields(Transform)} - {"phase", "function"} == set(
        schema
    )


def test_it_is_frozen_hashable_and_in_normal_form():
    transform = Transform(mean_value=np.array([1, 2, 3]), resize=8, channel_order="rgb")
    same = Transform(mean_value=(1.0, 2.0, 3.0), resize=[8, 8], channel_order="RGB")
    assert len({transform, same, eval(repr(transform))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        transform.mirror = True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean_file": "m", "mean_value": 1}, "cannot both"),
        ({"force_color": True, "force_gray": True}, "cannot both"),
        ({"resize": 8, "resize_shorter": 8}, "cannot both"),
        ({"resize": 8, "vertical_stretch_lower": 0.5}, "cannot both"),
        ({"crop_size": -1}, "at least 0"),
        ({"crop_h": 4}, "together"),
        ({"random_resized_crop": True}, "whole number"),
        ({"std_value": [1, 0, 1]}, "cannot be 0"),
        ({"std_value": [1, 1], "mean_value": [1, 2, 3]}, "different numbers"),
        ({"scale": float("nan")}, "finite"),
        ({"crop_area": (0.5, 1)}, "no effect"),
        ({"random_resized_crop": 8, "crop_ratio": (2, 1)}, "range"),
        ({"resize_shorter": 8, "crop_size": 9}, "larger than resize_shorter"),
        ({"resize": (20, 8), "crop_h": 4, "crop_w": 9}, "larger than resize"),
        ({"img_rand_resize_lower": 9, "img_rand_resize_upper": 8}, "above"),
        ({"interpolation": "lanczos"}, "one of"),
    ],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Transform(**settings)


def test_a_recipe_refuses_a_mean_in_levels():
    with pytest.raises(ConfigError, match="divide it by 255"):
        recipes.imagenet_train(mean=(123, 116, 103))


def test_real_mean_files(shared):
    for name, size, means in [
        ("NVIDIA_caffe_imagenet", 256, [104.0087, 116.6725, 122.6739]),
        ("bikong2_cifar100-datasets-caffe", 32, [129.3042, 124.0700, 112.4341]),
    ]:
        mean = read_mean(shared / f"prototxt/{name}_mean.binaryproto")
        assert mean.shape == (3, size, size)
        assert np.allclose(mean.mean((1, 2), np.float64), means, atol=1e-3)


def test_means_as_doubles_and_raw_bytes_and_what_is_not_a_mean(tmp_path):
    values, path = np.arange(6.0), tmp_path / "mean"
    raw = {"raw_data_type": "FLOAT16", "raw_data": values.astype("<f2").tobytes()}
    for payload in ({"double_data": values}, raw):
        path.write_bytes(proto.BlobProto(shape={"dim": [1, 2, 3]}, **payload).SerializeToString())
        assert np.array_equal(read_mean(path), values.reshape(1, 2, 3))
    short = proto.BlobProto(num=1, channels=3, height=2, width=2, data=values).SerializeToString()
    for contents in (short, b"", b"\x93NUMPY"):
        path.write_bytes(contents)
        with pytest.raises(ConfigError, match="mean_file"):
            read_mean(path)


@pytest.mark.parametrize(
    "settings",
    [
        {"rand_resize_ratio_lower": 0.75, "rand_resize_ratio_upper": 1.33},
        {"vertical_stretch_lower": -1},
        {"interpolation_algo_down": "INTER_AREA", "resize": 9},
    ],
)
def test_what_nvcaffe_ignores_is_reported(settings, caplog):
    Transform(**settings)
    assert next(iter(settings)) in caplog.text
