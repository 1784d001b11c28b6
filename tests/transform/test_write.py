"""The fused kernel against the same steps in NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from prefetch import ConfigError, Transform, open_source, recipes
from prefetch.transform.mean import serialise_mean
from tests.support import Memory, raw_lmdb, stream

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def crops(image, height, width, mirror):
    tops, lefts = range(image.shape[1] - height + 1), range(image.shape[2] - width + 1)
    for top, left, step in itertools.product(tops, lefts, (1, -1) if mirror else (1,)):
        yield image[:, top : top + height, left : left + width][..., ::step]


@pytest.mark.parametrize("seed", range(150))
def test_random_settings_equal_numpy_bit_for_bit(seed, tmp_path):
    rng = np.random.default_rng(seed)
    channels = int(rng.choice([1, 2, 3, 3, 3, 4, 7]))
    height, width = (int(rng.choice([1, 5, 16, 17, 33, 150])) for _ in range(2))
    pad, mirror = int(rng.choice([0, 0, 3])), bool(rng.integers(2))
    crop = [max(1, side + 2 * pad - int(rng.integers(5))) for side in (height, width)]
    image = rng.integers(0, 256, (channels, height, width), np.uint8)
    if seed % 5 == 0:
        image = rng.normal(0, 100, image.shape).astype(np.float32)
    if seed % 2:
        image = np.ascontiguousarray(image.transpose(1, 2, 0)).transpose(2, 0, 1)
    mean, std = rng.uniform(1, 200, (2, channels, 1, 1)).astype(np.float32)
    settings = {"mean_value": mean.ravel()}
    border = ((0, 0), (pad, pad), (pad, pad))
    if seed % 3 == 0:
        mean_image = rng.uniform(0, 255, image.shape).astype(np.float32)
        (tmp_path / "mean").write_bytes(serialise_mean(mean_image))
        settings = {"mean_file": tmp_path / "mean"}
        average = mean_image.mean((1, 2), np.float64).astype(np.float32)
        mean = np.stack(
            [np.pad(p, pad, constant_values=v) for p, v in zip(mean_image, average, strict=True)]
        )
    dtype, layout = str(rng.choice(list(DTYPES))), str(rng.choice(["NCHW", "NHWC"]))
    transform = Transform(
        pad=pad,
        crop_h=crop[0],
        crop_w=crop[1],
        mirror=mirror,
        scale=0.7,
        std_value=std.ravel(),
        **settings,
    )
    data, _ = stream(Memory([image] * 3), 3, transform, dtype=dtype, layout=layout)
    assert data.dtype == DTYPES[dtype]
    assert data.flags.c_contiguous
    whole = ((np.pad(image, border) - mean) * (np.float32(0.7) / std)).astype(DTYPES[dtype])
    possible = {each.tobytes() for each in crops(whole, *crop, mirror)}
    for sample in data if layout == "NCHW" else data.transpose(0, 3, 1, 2):
        assert sample.tobytes() in possible


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_uint8_with_the_channels_reversed(database, pixels, layout):
    source = open_source(database, stored_order="BGR")
    data, index = stream(source, 53, Transform(channel_order="RGB"), dtype="uint8", layout=layout)
    expected = pixels[index, ::-1]
    assert data.dtype == np.uint8
    assert np.array_equal(data, expected if layout == "NCHW" else expected.transpose(0, 2, 3, 1))


def test_mean_values_follow_the_output_order_and_a_mean_file_the_stored_one(
    database, pixels, tmp_path
):
    source = open_source(database, stored_order="BGR")
    (tmp_path / "mean").write_bytes(serialise_mean(pixels[0].astype(np.float32)))
    by_file = stream(
        source, 1, Transform(channel_order="RGB", mean_file=tmp_path / "mean"), phase="TEST"
    )[0]
    assert not by_file.any()
    by_value = stream(
        source, 1, Transform(channel_order="RGB", mean_value=[9, 0, 0]), phase="TEST"
    )[0]
    assert np.array_equal(by_value[0, 0], pixels[0, 2] - 9.0)


def test_a_mean_of_another_size_is_centred_on_the_crop_or_refused(database, pixels, tmp_path):
    mean = np.random.default_rng(0).uniform(0, 255, (3, 19, 30)).astype(np.float32)
    (path := tmp_path / "mean").write_bytes(serialise_mean(mean))
    data, _ = stream(database, 1, Transform(crop_size=16, mean_file=path), phase="TEST")
    assert np.array_equal(data[0], pixels[0, :, 2:18, 3:19] - mean[:, 1:17, 7:23])
    for crop_size in (0, 20):
        with pytest.raises(ConfigError, match="the mean image is 19x30"):
            stream(database, 1, Transform(crop_size=crop_size, mean_file=path))


def test_a_crop_may_fall_wholly_in_the_padding():
    for resize in ({}, {"resize": 3}):
        transform = Transform(pad=6, crop_size=2, **resize)
        data, _ = stream(Memory([np.full((3, 2, 2), 9, np.uint8)]), 1, transform, steps=400)
        assert set(np.unique(data)) == {0, 9}


def test_crop_offsets_are_uniform_with_both_ends_included():
    image = np.arange(36, dtype=np.uint8).reshape(1, 6, 6)
    data, _ = stream(Memory([image] * 100), 100, Transform(crop_size=4), steps=90)
    values, counts = np.unique(data[:, 0, 0, 0], return_counts=True)
    assert values.tolist() == [0, 1, 2, 6, 7, 8, 12, 13, 14]
    assert abs(counts - 1000).max() < 120


def test_the_cifar_recipes_follow_torchvisions_formula(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)
    source = open_source(raw_lmdb(tmp_path, [image] * 8), stored_order="RGB")
    mean, std = np.reshape([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]], (2, 3, 1, 1))
    assert np.allclose(
        stream(source, 1, recipes.cifar_val())[0], (image / 255 - mean) / std, atol=1e-5
    )
    padded = (np.pad(image, ((0, 0), (4, 4), (4, 4))) / 255 - mean) / std
    samples = stream(source, 8, recipes.cifar_train())[0]
    assert len({sample.tobytes() for sample in samples}) > 4
    for sample in samples:
        assert any(np.allclose(sample, each, atol=1e-5) for each in crops(padded, 32, 32, True))
