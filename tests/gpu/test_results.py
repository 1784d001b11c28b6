"""The CUDA back end against the CPU's, on the double everywhere and on a GPU where there is one."""

import numpy as np
import pytest

from prefetch import DataLayer, Transform, recipes
from prefetch.sources import Order
from prefetch.transform.mean import serialise_mean
from tests.support import Memory


def batches(source, batch_size, transform, epochs=1, **settings):
    def on_host(array):
        return array if array is None or isinstance(array, np.ndarray) else array.get()

    with DataLayer(source, batch_size, transform, **settings) as layer:
        return [(on_host(b.data), on_host(b.label), b.index) for _ in range(epochs) for b in layer]


def assert_same_on_both(source, batch_size, transform, on_gpu=None, **settings):
    expected = batches(source, batch_size, transform, **settings)
    found = batches(source, batch_size, transform, device="cuda", **settings, **on_gpu or {})
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a is None and b is None) or (a.shape, a.dtype) == (b.shape, b.dtype)
            assert a is None or a.tobytes() == b.tobytes()


class Bgr(Memory):
    def read(self, indices):
        records = super().read(indices)
        records.images.rows["order"] = Order.BGR
        return records


RESIZES = [
    {},
    {},
    {"resize": (37, 29)},
    {"resize_shorter": 31, "interpolation": "bicubic"},
    {"random_resized_crop": 24},
    {"random_resized_crop": 40, "interpolation": "bicubic"},
    {"resize": 30, "antialias": False},
    {"img_rand_resize_lower": 22, "img_rand_resize_upper": 60},
    {"img_rand_resize_lower": 22, "img_rand_resize_upper": 90, "allow_upscale": True},
]


@pytest.mark.parametrize("seed", range(90))
def test_random_plans_give_the_cpus_bytes(cupy, seed, tmp_path):
    rng = np.random.default_rng(seed)
    channels, dtype = (
        rng.choice([1, 3, 3, 5]),
        str(rng.choice(["float32", "float16", "bfloat16", "uint8"])),
    )
    same_size = rng.integers(22, 80, 2)
    images = []
    for number in range(7):
        image = rng.integers(
            0, 256, (channels, *(same_size if seed % 2 else rng.integers(22, 80, 2))), np.uint8
        )
        if dtype != "uint8" and number == 3:
            image = image.astype(np.float32) / -3
        images.append(np.asfortranarray(image) if number == 5 else image)
    settings = {
        "pad": int(rng.choice([0, 3, 30])),
        "crop_size": 20,
        "mirror": True,
        **RESIZES[seed % 9],
    }
    if channels == 3 and rng.integers(2):
        settings["channel_order"] = "RGB"
    if dtype != "uint8":
        settings |= {"scale": 0.7, "std_value": rng.uniform(1, 60, rng.choice([1, channels]))}
        if rng.integers(2):
            mean = rng.uniform(0, 255, (channels, *same_size)).astype(np.float32)
            (tmp_path / "mean").write_bytes(serialise_mean(mean))
            settings["mean_file"] = tmp_path / "mean"
        else:
            settings["mean_value"] = rng.uniform(0, 255, rng.choice([1, channels]))
    layout = str(rng.choice(["NCHW", "NHWC"]))
    assert_same_on_both(
        Bgr(images), 3, Transform(**settings), dtype=dtype, layout=layout, last_batch="partial"
    )


@pytest.mark.parametrize(
    "recipe", [recipes.imagenet_train(64), recipes.imagenet_val(64)], ids=["train", "val"]
)
@pytest.mark.parametrize(
    "on_gpu",
    [
        {"threads": 5},
        {"cache": True},
        {"device_cache": 10**7},
        {"device_cache": 10**7, "precache": True},
        {"device_cache": 150_000, "cache": 200_000},
    ],
    ids=str,
)
def test_jpegs_with_every_kind_of_cache(cupy, jpeg_database, recipe, on_gpu):
    assert_same_on_both(jpeg_database, 8, recipe, on_gpu, epochs=3)


@pytest.mark.parametrize(
    "settings",
    [
        {"phase": "TEST", "last_batch": "pad"},
        {"phase": "TEST", "rank": 3, "world_size": 4},
        {"phase": "TEST", "labels": False},
        {"phase": "TRAIN"},
    ],
    ids=str,
)
def test_padded_empty_shortened_and_substituted_batches(cupy, pixels, settings):
    items = [b"bad" if number in (1, 14, 15, 50) else image for number, image in enumerate(pixels)]
    assert_same_on_both(
        Memory(items), 13, Transform(crop_size=9), on_error="skip", epochs=2, **settings
    )


def test_a_large_sample_and_one_of_many_channels(cupy):
    rng = np.random.default_rng(0)
    for shape in ((3, 700, 901), (300, 1, 1)):
        assert_same_on_both(
            Memory([rng.integers(0, 256, shape, np.uint8)]), 1, Transform(scale=0.5)
        )


@pytest.mark.parametrize("seed", range(24))
def test_augmentations_give_the_cpus_bytes(cupy, seed, jpeg_database):
    rng, dtype = np.random.default_rng(seed), ["float32", "float16", "bfloat16", "uint8"][seed % 4]
    choices = [
        {"vertical_flip_prob": 0.5},
        {"trivial_augment": True, "hue": 0.2, "blur_prob": 0.5},
        {"function": lambda image, generator: generator.permuted(image, axis=0)},
        {
            "erase_prob": 0.7,
            **({"erase_value": [1, 2, 300]} if seed % 2 else {"erase_noise": True}),
        },
        {"mixup_alpha": 1, "cutmix_alpha": 1, "num_classes": 24},
    ]
    settings = {
        name: value for each in choices if rng.random() < 0.7 for name, value in each.items()
    }
    transform = recipes.imagenet_train(
        21, **settings, **({"mean": None, "std": None} if dtype == "uint8" else {})
    )
    form = {"dtype": dtype, "layout": str(rng.choice(["NCHW", "NHWC"])), "last_batch": "pad"}
    assert_same_on_both(jpeg_database, 7, transform, **form, on_gpu={"threads": 3})


def test_views_and_a_size_schedule(cupy, jpeg_database):
    first = recipes.imagenet_train(24, erase_prob=0.5, size_schedule={1: 36})
    transforms = [first, recipes.imagenet_train(8, views=2)]
    with (
        DataLayer(jpeg_database, 8, transforms) as host,
        DataLayer(jpeg_database, 8, transforms, device="cuda", device_cache=1 << 24) as device,
    ):
        for _ in range(7):
            for expected, found in zip(host.forward().data, device.forward().data, strict=True):
                assert np.array_equal(found.get(), expected)
