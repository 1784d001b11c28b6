"""Resizing against Pillow and OpenCV, and the rules that choose boxes and sizes."""

import math

import cv2
import numpy as np
import PIL
import pytest
from PIL import Image

from prefetch import DataLayer, Transform, recipes
from prefetch.sources import Images
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import Planner
from tests.support import Memory, decoded, difference, photo, pillow, save_image, stream

FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
if int(PIL.__version__.split(".")[0]) < 13:  # it may choose another order of passes
    del FILTERS["bicubic"]
NO_NORMALISING = {"mean": None, "std": None}


def plans_for(transform, sizes):
    """The plans that a layer with seed 0 draws in its first epoch for pictures of these sizes."""
    images = Images.blank(len(sizes))
    images.rows["kind"], images.rows["channels"], images.rows["order"] = 1, 3, 1
    images.rows["height"], images.rows["width"] = np.transpose(sizes)
    planner = Planner(transform, Normalisation.of(transform), train=True, seed=0, bytes_only=False)
    return planner.draw(images, np.zeros(len(sizes), np.int64), np.arange(len(sizes))).rows


def training_differences(files, interpolation="bilinear", size=224):
    recipe = recipes.imagenet_train(size, interpolation=interpolation, **NO_NORMALISING)
    pictures = [pillow(data) for data in files]
    data, _ = stream(Memory(files), len(files), recipe, shuffle=False, layout="NHWC", dtype="uint8")
    plans = plans_for(recipe, [picture.size[::-1] for picture in pictures])
    for sample, picture, plan in zip(data, pictures, plans, strict=True):
        top, left, height, width = (
            int(plan[f"box_{n}"]) for n in ("top", "left", "height", "width")
        )
        box = picture.crop((left, top, left + width, top + height))
        expected = np.asarray(box.resize((size, size), FILTERS[interpolation]))
        yield difference(sample, expected[:, :: -1 if plan["flip"] else 1])


def validation_differences(files, interpolation="bilinear"):
    recipe = recipes.imagenet_val(interpolation=interpolation, **NO_NORMALISING)
    data, _ = stream(Memory(files), len(files), recipe, layout="NHWC", dtype="uint8")
    for sample, picture in zip(data, map(pillow, files), strict=True):
        size = [int(256 * side / min(picture.size)) for side in picture.size]
        left, top = (round((side - 224) / 2) for side in size)
        resized = np.asarray(picture.resize(size, FILTERS[interpolation]))
        yield difference(sample, resized[top : top + 224, left : left + 224])


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("differences", [training_differences, validation_differences])
def test_recipes_are_within_two_levels_of_pillow_on_photographs(shared, differences, interpolation):
    files = [path.read_bytes() for path in sorted((shared / "photos").iterdir())]
    assert max(each.max() for each in differences(files, interpolation)) <= 2


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("differences", [training_differences, validation_differences])
def test_recipes_are_within_two_levels_of_pillow(jpegs, differences, interpolation):
    assert max(each.max() for each in differences(jpegs, interpolation)) <= 2


@pytest.mark.parametrize("seed", range(80))
def test_any_size_and_memory_layout_is_within_two_levels_of_pillow(seed):
    rng = np.random.default_rng(seed)
    source, size = rng.choice([1, 2, 15, 16, 31, 32, 33, 70, 400], (2, 2)).tolist()
    image = rng.integers(0, 256, (rng.choice([1, 2, 3, 4]), *source), np.uint8)
    if seed % 2:
        image = np.ascontiguousarray(image.transpose(1, 2, 0)).transpose(2, 0, 1)
    if seed % 5 == 0:
        image = image[:, ::-1, ::-1]
    name = str(rng.choice(list(FILTERS)))
    data, _ = stream(Memory([image]), 1, Transform(resize=size, interpolation=name))
    expected = [
        np.asarray(Image.fromarray(p.copy()).resize(size[::-1], FILTERS[name])) for p in image
    ]
    assert difference(data[0], expected).max() <= 2


@pytest.mark.parametrize("largest", [40, 120, 500])
def test_an_image_is_resized_alike_alone_and_among_others(largest):
    rng = np.random.default_rng(largest)
    sizes = [(3, *rng.integers(1, largest, 2)) if i % 5 else (3, 24, 24) for i in range(90)]
    kinds = [np.uint8 if i % 7 else np.float32 for i in range(90)]
    images = [rng.integers(0, 256, s).astype(k) for s, k in zip(sizes, kinds, strict=True)]
    together, _ = stream(Memory(images), 90, Transform(resize=24), shuffle=False, threads=1)
    alone = [stream(Memory([image]), 1, Transform(resize=24))[0][0] for image in images]
    assert np.array_equal(together, alone)


def test_flat_colours_survive_an_extreme_reduction():
    image = np.broadcast_to(np.uint8([0, 1, 128, 254, 255])[:, None, None], (5, 3000, 700)).copy()
    data, _ = stream(Memory([image]), 1, Transform(resize=4))
    assert difference(data[0], image[:, :4, :4]).max() <= 1
    assert not data[0, 0].any()


def test_a_crop_of_a_resize_equals_that_part_of_the_whole_resize(jpegs):
    whole = decoded(jpegs[0], resize=(101, 90))
    assert np.array_equal(decoded(jpegs[0], resize=(101, 90), crop_size=40), whole[30:70, 25:65])


def test_float_records_are_resized_without_rounding():
    image = np.random.default_rng(0).normal(0, 1, (2, 30, 40)).astype(np.float32)
    data, _ = stream(Memory([image]), 1, Transform(resize=(9, 11)))
    expected = [np.asarray(Image.fromarray(p).resize((11, 9), Image.BILINEAR)) for p in image]
    assert np.array_equal(data[0], expected)


@pytest.fixture(scope="module")
def camera_files():
    rng = np.random.default_rng(0)
    sizes = [(1803, 2405), (3001, 4003)]
    return [
        save_image(photo(rng, *size), quality=90, subsampling=2 * i) for i, size in enumerate(sizes)
    ]


def test_decoder_scaling_stays_within_half_a_level_on_average(camera_files):
    for differences in (
        validation_differences(camera_files),
        training_differences(camera_files * 3, size=96),
    ):
        assert all(0.05 < each.mean() < 0.5 for each in differences)


def test_decoder_scaling_can_be_turned_off(camera_files):
    lossless, size = save_image(pillow(camera_files[0]), "BMP"), (70, 90)
    unscaled = decoded(lossless, resize=size)
    assert np.array_equal(decoded(camera_files[0], resize=size, decoder_scaling=False), unscaled)
    assert not np.array_equal(decoded(camera_files[0], resize=size), unscaled)


def torchvisions_box(rng, height, width):
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return rng.integers(height - h + 1), rng.integers(width - w + 1), h, w
    h, w = min(height, round(width / 0.75)), min(width, round(height * 4 / 3))
    return (height - h) // 2, (width - w) // 2, h, w


@pytest.mark.parametrize("size", [(375, 500), (500, 60), (9, 300), (7, 5)])
def test_crop_statistics_match_torchvisions_rule(size):
    rng, count = np.random.default_rng(0), 20_000
    plans = plans_for(recipes.imagenet_train(), [size] * count)
    ours = np.stack([plans[f"box_{name}"] for name in ("top", "left", "height", "width")])
    theirs = np.transpose([torchvisions_box(rng, *size) for _ in range(count)])
    derived = [
        np.vstack([box, box[2] * box[3], box[2] / box[3], box[0] + box[2]])
        for box in (ours, theirs)
    ]
    for a, b in zip(*map(np.sort, derived), strict=True):
        kolmogorov_smirnov = (
            np.abs(np.searchsorted(a, a, "right") - np.searchsorted(b, a, "right")).max() / count
        )
        assert kolmogorov_smirnov < 0.025
    assert plans["flip"].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("mode", ["INTER_NEAREST", "INTER_LINEAR", "INTER_CUBIC", "INTER_AREA"])
@pytest.mark.parametrize("short_side", [37, 90, 333])
def test_nvcaffes_resize_keeps_opencvs_pixels(jpegs, mode, short_side):
    picture = np.asarray(pillow(jpegs[1]))
    size = [
        math.floor(side * short_side / min(picture.shape[:2]) + 0.5)
        for side in picture.shape[1::-1]
    ]
    left, top = ((side - 32) // 2 for side in size)
    transform = Transform(
        img_rand_resize_lower=short_side, img_rand_resize_upper=short_side, allow_upscale=True,
        interpolation_algo_down=mode, interpolation_algo_up=mode, crop_size=32,
    )  # fmt: skip
    bgr = np.ascontiguousarray(picture[..., ::-1])
    for item, resized_as in ((jpegs[1], np.uint8), (bgr.transpose(2, 0, 1), np.float32)):
        expected = cv2.resize(bgr.astype(resized_as), size, interpolation=getattr(cv2, mode))
        data, _ = stream(Memory([item]), 1, transform, phase="TEST", layout="NHWC")
        assert np.array_equal(data[0], expected[top : top + 32, left : left + 32])


def test_without_antialiasing_a_resize_is_opencvs(jpegs):
    expected = cv2.resize(np.asarray(pillow(jpegs[0])), (31, 40))
    assert np.array_equal(decoded(jpegs[0], resize=(40, 31), antialias=False), expected)


def test_nvcaffes_sizes():
    def sizes(size=(300, 400), **settings):
        plans = plans_for(Transform(crop_size=100, **settings), [size] * 4000)
        return plans["resized_height"], plans["resized_width"]

    heights, widths = sizes(img_rand_resize_lower=120, img_rand_resize_upper=125)
    assert set(heights) == set(range(120, 126))
    assert np.array_equal(widths, np.floor(heights * 4 / 3 + 0.5))
    heights, widths = sizes(rand_resize_ratio_lower=1.0, rand_resize_ratio_upper=2.0)
    assert (set(heights), widths.min(), widths.max()) == ({300}, 300, 400)  # capped: no upscaling
    heights, widths = sizes(
        (200, 200), rand_resize_ratio_lower=2, rand_resize_ratio_upper=2, allow_upscale=True
    )
    assert set(zip(heights, widths, strict=True)) == {(200, 400), (400, 200)}
    heights, widths = sizes(vertical_stretch_lower=0.1, vertical_stretch_upper=0.5)
    assert (heights.min(), heights.max(), set(widths)) == (100, 150, {400})  # raised to the crop
    _, widths = sizes(
        horizontal_stretch_lower=1.5, horizontal_stretch_upper=1.5, allow_upscale=True
    )
    assert set(widths) == {600}


def test_random_seed_replaces_the_layers_seed_for_the_transform(database):
    transform = Transform(crop_size=8, random_seed=5)
    first, second = (
        stream(database, 20, transform, shuffle=False, seed=seed)[0] for seed in (0, 1)
    )
    assert np.array_equal(first, second)


def test_recipes_take_a_size(jpeg_database):
    with DataLayer(jpeg_database, 2, recipes.imagenet_val(112)) as layer:
        assert (layer.shape, layer.transform.resize_shorter) == ((2, 3, 112, 112), 128)
