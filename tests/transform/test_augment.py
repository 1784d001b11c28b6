"""Each augmentation against Pillow, with its parameters pinned or recovered."""

import colorsys
import dataclasses
import itertools
import math
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from prefetch import ConfigError, DataLayer, RecordError, Transform, open_source, recipes
from prefetch.config import read_prototxt
from prefetch.transform.mean import serialise_mean
from tests.support import difference, photo, stream

PHOTO = photo(np.random.default_rng(0), 45, 61) // 4 * 3 + 20
GREY = PHOTO[..., :1]
needs_pillow_13 = pytest.mark.skipif(
    int(Image.__version__.split(".")[0]) < 13, reason="older releases truncate their blends"
)


def augmented(pixels=PHOTO, count=1, stored_order="RGB", **settings):
    source = open_source(np.broadcast_to(pixels, (count, *pixels.shape)), stored_order=stored_order)
    return stream(source, count, Transform(**settings), layout="NHWC", dtype="uint8")[0]


def as_image(pixels):
    return Image.fromarray(pixels.squeeze())


def affine(image, matrix, mode="nearest", fill=0):
    colour = (fill,) * len(image.getbands())
    return image.transform(
        image.size, Image.AFFINE, matrix, Image.Resampling[mode.upper()], fillcolor=colour
    )


@needs_pillow_13
@pytest.mark.parametrize("pixels", [PHOTO, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        *(
            ({name: (factor, factor)}, lambda x, kind=kind, f=factor: kind(x).enhance(f))
            for name, kind in [
                ("brightness", ImageEnhance.Brightness),
                ("contrast", ImageEnhance.Contrast),
                ("saturation", ImageEnhance.Color),
            ]
            for factor in (0, 0.37, 1.8)
        ),
        ({"grayscale_prob": 1}, lambda x: x.convert("L").convert(x.mode)),
        ({"solarize_prob": 1, "solarize_threshold": 99}, lambda x: ImageOps.solarize(x, 99)),
        ({"vertical_flip_prob": 1}, ImageOps.flip),
        ({"vertical_flip_prob": 1, "mirror": True, "mirror_prob": 1}, lambda x: x.rotate(180)),
        ({"rotate": (33, 33)}, lambda x: x.rotate(33)),
    ],
)
def test_it_gives_pillows_bytes_in_either_channel_order(pixels, settings, expected):
    wanted = np.atleast_3d(expected(as_image(pixels)))
    assert np.array_equal(augmented(pixels, **settings)[0], wanted)
    assert np.array_equal(augmented(pixels[..., ::-1], 1, "BGR", **settings)[0][..., ::-1], wanted)
    assert np.array_equal(
        augmented(pixels[..., ::-1], 1, "BGR", channel_order="RGB", **settings)[0], wanted
    )


@pytest.mark.parametrize("turn", [-0.5, -0.11, 0.3])
def test_hue(turn):
    ours = augmented(hue=(turn, turn))[0]
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in PHOTO.reshape(-1, 3) / 255)
    exact = np.array([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv]) * 255
    assert difference(ours.reshape(-1, 3), exact).max() < 0.51
    coarse = np.array(as_image(PHOTO).convert("HSV"))
    coarse[..., 0] += np.uint8(round(turn * 255) % 256)
    assert (
        difference(ours, Image.frombytes("HSV", (61, 45), coarse.tobytes()).convert("RGB")).mean()
        < 1.5
    )


@pytest.mark.parametrize("sigma", [0.1, 0.9, 2, 25])
def test_blur(sigma):
    side = 2 * math.ceil(3 * sigma) + 1
    expected = cv2.GaussianBlur(PHOTO.astype(np.float32), (side, side), sigma)
    assert difference(augmented(blur_prob=1, blur_sigma=sigma)[0], expected).max() < 0.51


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("seed", range(8))
def test_affine(mode, seed):
    turn, zoom, across, down = np.random.default_rng(seed).uniform(
        [-180, 0.5, -30, -30], [180, 2, 30, 30]
    )
    pinned = {
        "rotate": [turn] * 2,
        "zoom": [zoom] * 2,
        "shear": [across] * 2,
        "shear_y": [down] * 2,
    }
    ours = augmented(**pinned, augment_interpolation=mode, augment_fill=77)[0]
    cos, sin, centre = (
        math.cos(math.radians(turn)),
        math.sin(math.radians(turn)),
        np.array([30.5, 22.5]),
    )
    shears = np.array([[1, 0], [-math.tan(math.radians(down)), 1]]) @ [
        [1, -math.tan(math.radians(across))],
        [0, 1],
    ]
    inverse = np.linalg.inv(zoom * np.array([[cos, sin], [-sin, cos]]) @ shears)
    expected = affine(
        as_image(PHOTO), np.c_[inverse, centre - inverse @ centre].ravel().tolist(), mode, 77
    )
    assert difference(ours, expected).max() <= (mode == "bilinear")


def test_translation_is_by_whole_pixels_within_its_range():
    dot = np.zeros((21, 41, 1), np.uint8)
    dot[10, 20] = 255
    _, rows, columns, _ = np.nonzero(
        augmented(dot, 300, translate=(0.2, 0.1), augment_interpolation="bilinear")
    )
    assert (len(rows), set(rows - 10), set(columns - 20)) == (300, {*range(-2, 3)}, {*range(-8, 9)})


def policy(strength, wide, mode="nearest"):
    """torchvision's fourteen operations, at one magnitude, with each sign."""
    shear, colour = (0.99, 0.99) if wide else (0.3, 0.9)
    operations = [
        ("identity", lambda x: x),
        ("posterize", lambda x: ImageOps.posterize(x, 8 - round(strength * (6 if wide else 4)))),
        ("solarize", lambda x: ImageOps.solarize(x, 255 * (1 - strength))),
        ("autocontrast", ImageOps.autocontrast),
        ("equalize", ImageOps.equalize),
    ]
    for s in (strength, -strength):
        dx, dy = (int(s * (32 if wide else 150 / 331 * side)) for side in (61, 45))
        matrices = {
            "shear x": (1, s * shear, 0, 0, 1, 0), "shear y": (1, 0, 0, s * shear, 1, 0),
            "translate x": (1, 0, -dx, 0, 1, 0), "translate y": (1, 0, 0, 0, 1, -dy),
        }  # fmt: skip
        operations += [(name, lambda x, m=m: affine(x, m, mode)) for name, m in matrices.items()]
        resample = Image.Resampling[mode.upper()]
        operations.append(
            ("rotate", lambda x, s=s, r=resample: x.rotate(s * (135 if wide else 30), r))
        )
        for name in ("Brightness", "Color", "Contrast", "Sharpness"):
            operations.append(
                (name, lambda x, n=name, s=s: getattr(ImageEnhance, n)(x).enhance(1 + s * colour))
            )
    return operations


def closest(results, candidates):
    """Return the name of the candidate nearest to each result, and the largest difference."""
    names, images = zip(*candidates, strict=True)
    images = np.stack(images).astype(np.int16)
    gaps = np.array([np.abs(images - result).max((1, 2, 3)) for result in results])
    return [names[i] for i in gaps.argmin(1)], gaps.min(1).max()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@needs_pillow_13
def test_rand_augment_draws_evenly_from_torchvisions_operations(mode):
    results = augmented(count=1400, rand_augment=1, augment_interpolation=mode)
    names, gap = closest(results, [(n, f(as_image(PHOTO))) for n, f in policy(9 / 30, False, mode)])
    assert gap <= (mode == "bilinear")
    assert len(Counter(names)) == 14
    assert all(65 < count < 135 for count in Counter(names).values())


@needs_pillow_13
def test_rand_augment_applies_several_in_a_row():
    pairs = itertools.product(policy(0.5, False), repeat=2)
    candidates = [(a != b, g(f(as_image(PHOTO)))) for (a, f), (b, g) in pairs]
    differ, gap = closest(
        augmented(count=40, rand_augment=2, rand_augment_magnitude=15), candidates
    )
    assert (gap, sum(differ) > 30) == (0, True)


@needs_pillow_13
def test_trivial_augment_draws_the_magnitude_too():
    candidates = [((n, k), f(as_image(PHOTO))) for k in range(31) for n, f in policy(k / 30, True)]
    drawn, gap = closest(augmented(count=250, trivial_augment=True), candidates)
    assert (gap, len({n for n, _ in drawn}), len({k for _, k in drawn})) == (0, 14, 31)


@needs_pillow_13
def test_jitter_takes_its_steps_in_every_order():
    kinds = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    candidates = [
        (number, c(b(a(as_image(PHOTO)).enhance(1.7)).enhance(1.7)).enhance(1.7))
        for number, (a, b, c) in enumerate(itertools.permutations(kinds))
    ]
    pinned = dict.fromkeys(("brightness", "contrast", "saturation"), (1.7, 1.7))
    orders, gap = closest(augmented(count=100, **pinned), candidates)
    assert (gap, len(set(orders))) == (0, 6)


@pytest.mark.parametrize(
    "settings",
    [
        {"mirror": True, "mirror_prob": 0.2}, {"vertical_flip_prob": 0.2}, {"grayscale_prob": 0.2},
        {"hue": (0.2, 0.4), "jitter_prob": 0.2}, {"blur_prob": 0.2, "blur_sigma": 1},
        {"solarize_prob": 0.2}, {"erase_prob": 0.2},
    ],
)  # fmt: skip
def test_probabilities(settings):
    changed = (augmented(count=2000, **settings) != PHOTO).any((1, 2, 3))
    assert changed.mean() == pytest.approx(0.2, abs=0.03)


def test_a_new_operation_disturbs_no_other(jpeg_database):
    plain = recipes.imagenet_train(32, mean=None, std=None)
    before = stream(jpeg_database, 24, plain)[0]
    after = stream(
        jpeg_database, 24, dataclasses.replace(plain, solarize_prob=1, solarize_threshold=0)
    )[0]
    assert np.array_equal(after, 255 - before)


@pytest.mark.parametrize(
    "more", [{}, {"solarize_prob": 1, "solarize_threshold": 256}, {"function": lambda x, _: x}]
)
def test_a_mean_image_turns_with_the_picture(tmp_path, more):
    (tmp_path / "mean").write_bytes(serialise_mean(PHOTO.transpose(2, 0, 1) - np.float32(3)))
    flips = {"mirror": True, "vertical_flip_prob": 0.5, "channel_order": "BGR", "crop_size": 30}
    data, _ = stream(
        PHOTO[None].repeat(20, 0), 20, Transform(mean_file=tmp_path / "mean", **flips, **more)
    )
    assert np.all(data == 3)


def test_a_tall_padded_image_flips_whole():
    tall = np.random.default_rng(0).integers(1, 256, (500, 70, 3), np.uint8)
    assert np.array_equal(
        augmented(tall, pad=3, vertical_flip_prob=1)[0],
        np.pad(tall[::-1], ((3, 3), (3, 3), (0, 0))),
    )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_erasing_follows_torchvisions_rule(layout):
    source, transform = (
        np.ones((3000, 3, 40, 50), np.uint8),
        Transform(scale=9, erase_prob=1, erase_value=[1, 2, 3]),
    )
    data = stream(source, 3000, transform, layout=layout)[0]
    data = data if layout == "NCHW" else data.transpose(0, 3, 1, 2)
    erased = data[:, 0] != 9
    assert np.array_equal(data, np.where(erased[:, None], np.arange(1, 4)[:, None, None], 9))
    sides = np.stack([erased.any(2).sum(1), erased.any(1).sum(1)])
    assert np.array_equal(sides.prod(0), erased.sum((1, 2)))
    rng = np.random.default_rng(0)
    area, ratio = (
        2000 * rng.uniform(0.02, 0.33, 9000),
        np.exp(rng.uniform(*np.log([0.3, 3.3]), 9000)),
    )
    theirs = np.rint(np.sqrt([area * ratio, area / ratio]))
    theirs = theirs[:, (theirs[0] < 40) & (theirs[1] < 50)]
    assert np.allclose(
        np.percentile(sides, [10, 50, 90], 1), np.percentile(theirs, [10, 50, 90], 1), atol=1
    )
    noisy = stream(source, 200, Transform(scale=9, erase_prob=1, erase_noise=True), layout=layout)[
        0
    ]
    assert (noisy[noisy != 9].mean(), noisy[noisy != 9].std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
def test_mixup_and_cutmix_mix_images_and_labels_alike(database, pixels, dtype):
    transform = Transform(
        mixup_alpha=0.8, cutmix_alpha=1, mix_prob=0.8, num_classes=53, label_smoothing=0.1
    )
    kinds, weights = Counter(), []
    with DataLayer(database, 7, transform, dtype=dtype, layout="NHWC", last_batch="pad") as layer:
        for batch in (batch for _ in range(40) for batch in layer):
            index, data = batch.index[batch.valid], batch.data[batch.valid].astype(np.float32)
            own, hot = (
                pixels[index].transpose(0, 2, 3, 1).astype(np.float32),
                np.eye(53)[index] * 0.9 + 0.1 / 53,
            )
            weight = (batch.label[0, index[0]] - 0.1 / 53) / 0.9
            assert np.allclose(
                batch.label[batch.valid], weight * hot + (1 - weight) * hot[::-1], atol=1e-6
            )
            assert not batch.label[~batch.valid].any()
            swapped = (data == own[::-1]).all((0, 3))
            if (
                np.array_equal(data, np.where(swapped[..., None], own[::-1], own))
                and abs(swapped.mean() + weight - 1) < 1e-5
            ):
                kinds["cutmix" if swapped.any() else "none"] += 1
            else:
                assert difference(data, weight * own + (1 - weight) * own[::-1]).max() <= (
                    1e-3 if dtype == "float32" else 0.51
                )
                weights.append(weight)
    assert (kinds["none"], kinds["cutmix"], len(weights)) == pytest.approx((64, 128, 128), abs=25)
    assert np.var(weights) == pytest.approx(1 / (4 * 2.6), abs=0.025)


def test_soft_labels_need_classes_that_fit(database):
    with pytest.raises(ConfigError, match="need num_classes"):
        DataLayer(database, 4, Transform(mixup_alpha=1))
    with pytest.raises(RecordError, match="label is 52, and num_classes is 52"):
        stream(database, 53, Transform(num_classes=52))
    as_floats = open_source(database).zip(np.arange(53.0)[:, None] % 3)
    with pytest.raises(ConfigError, match="need num_classes"):
        DataLayer(as_floats, 4, Transform(mixup_alpha=1))
    with DataLayer(as_floats, 4, Transform(num_classes=3), shuffle=False) as layer:
        assert layer.forward().label.argmax(1).tolist() == [0, 1, 2, 0]
    vectors = open_source(database).zip(np.eye(53, dtype="f4"))
    with DataLayer(vectors, 4, Transform(mixup_alpha=9)) as layer:
        assert np.count_nonzero(layer.forward().label) == 8


def test_a_function_gets_a_seeded_generator_and_may_change_the_shape(jpeg_database):
    def function(image, generator):
        assert (image.dtype, image.shape[2], image.flags.c_contiguous) == (np.uint8, 3, True)
        return cv2.resize(image, (9, 7)) + generator.random()

    runs = [
        stream(jpeg_database, 8, Transform(function=function, mean_value=[1, 2, 3]), 6, threads=n)[
            0
        ]
        for n in (1, 4)
    ]
    assert runs[0].shape == (48, 3, 7, 9)
    assert np.array_equal(*runs)
    assert len(set(np.round(runs[0][:, 0, 0, 0] % 1, 4))) > 45
    floats = np.random.default_rng(0).normal(size=(2, 5, 6, 3)).astype("f4")
    assert np.array_equal(
        stream(floats, 2, Transform(function=lambda x, _: -x), layout="NHWC", phase="TEST")[0],
        -floats,
    )


def test_a_functions_failure_names_the_record(database, pixels):
    def function(image, _generator):
        if np.array_equal(image[..., 0], pixels[5, 0]):
            raise KeyError("smudge")
        return image[1:] if np.array_equal(image[..., 0], pixels[7, 0]) else image

    errors = []
    assert (
        len(
            stream(database, 9, Transform(function=function), phase="TEST", on_error=errors.append)[
                0
            ]
        )
        == 7
    )
    assert (errors[0].key, type(errors[0].__cause__)) == ("00000005", KeyError)
    assert "of shape (20, 23, 3), not uint8 (19, 23, 3)" in errors[1].cause
    with pytest.raises(RecordError, match=r"00000000.*must give an image"):
        DataLayer(database, 2, Transform(function=lambda x, _: {"image": x}))


FULL = {
    "vertical_flip_prob": 0.3, "rotate": 20, "rand_augment": 2, "brightness": 0.4, "hue": 0.1,
    "grayscale_prob": 0.2, "blur_prob": 0.5, "solarize_prob": 0.2, "erase_prob": 0.5,
    "erase_noise": True, "mixup_alpha": 0.2, "cutmix_alpha": 1, "num_classes": 24,
}  # fmt: skip


def test_everything_at_once_is_the_same_for_any_threads_cache_and_resume(jpeg_database):
    transform = recipes.imagenet_train(40, **FULL, size_schedule={1: 24, 2: 56})
    with DataLayer(jpeg_database, 5, transform, threads=1) as layer:
        states, batches = zip(
            *((layer.state_dict(), layer.forward()) for _ in range(14)), strict=True
        )
    assert [batch.data.shape[-1] for batch in batches] == [40] * 5 + [24] * 5 + [56] * 4
    for start in (0, 7):
        with DataLayer(jpeg_database, 5, transform, threads=5, cache=True) as layer:
            layer.load_state_dict(states[start])
            for expected in batches[start:]:
                assert all(map(np.array_equal, layer.forward(), expected))


def test_a_prototxt_has_the_same_fields(tmp_path):
    fields = " ".join(f"{name}: {value}" for name, value in FULL.items())
    text = f"""layer {{ type: "Data" transform_param {{ crop_size: 9 {fields}
        augment_interpolation: BILINEAR size_schedule {{ epoch: 3 size: 12 }} }}
        view_param {{ crop_size: 5 views: 2 }} }}"""
    (tmp_path / "net").write_text(text)
    first = Transform(crop_size=9, **FULL, augment_interpolation="bilinear", size_schedule={3: 12})
    assert read_prototxt(tmp_path / "net")["transform"] == [
        first,
        dataclasses.replace(first, crop_size=5, views=2),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hue": 0.6}, "within -0.5..0.5"),
        ({"brightness": -1}, "range"),
        ({"erase_prob": 2}, "from 0 to 1"),
        ({"mirror_prob": 0.1}, "no effect without mirror"),
        ({"rand_augment": 2, "trivial_augment": True}, "cannot both"),
        ({"size_schedule": {1: 8}}, "needs a crop or a resize"),
        ({"function": "blur"}, "must take an image"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Transform(**settings)
