import numpy as np
import pytest
import simplejpeg

from prefetch import DataLayer, RecordError, Transform, recipes
from tests.support import Memory, pillow, run_python, save_image, stream

TRANSFORMS = {
    "cubic": Transform(
        random_resized_crop=224, antialias=False, interpolation="bicubic", force_color=True
    ),
    "train": recipes.imagenet_train(48),
    "val": recipes.imagenet_val(48, interpolation="bicubic"),
    "crop": Transform(crop_size=64, mirror=True, force_color=True),
    "centre": Transform(crop_size=64, force_gray=True, phase="TEST"),
    "resize and pad": Transform(resize_shorter=50, pad=9, crop_size=48, force_color=True),
    "warp": Transform(resize=(50, 60), antialias=False, crop_size=48, force_color=True),
    "nvcaffe": Transform(
        img_rand_resize_lower=60, img_rand_resize_upper=80, crop_size=48, force_color=True
    ),
}


@pytest.fixture
def decodes(monkeypatch):
    calls, real = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_cache_of_any_size_changes_no_byte(jpegs, name):
    source = Memory([*jpegs, save_image(pillow(jpegs[0]), "PNG")])
    expected = stream(source, 10, TRANSFORMS[name], steps=8)[0].tobytes()
    for settings in ({"cache": True}, {"cache": 60_000}, {"cache": 1}, {"precache": True}):
        assert stream(source, 10, TRANSFORMS[name], steps=8, **settings)[0].tobytes() == expected


def test_raw_records_are_kept_after_a_fixed_resize(database):
    with DataLayer(database, 53, Transform(resize=9, crop_size=8), precache=True) as layer:
        assert layer.stats()["cached_bytes"] == 53 * 3 * 9 * 9
        assert np.array_equal(layer.forward().data, stream(database, 53, layer.transform)[0])


def test_with_precache_each_image_is_decoded_once_before_the_first_batch(jpeg_database, decodes):
    with DataLayer(jpeg_database, 8, TRANSFORMS["val"], precache=True) as layer:
        assert (layer.stats()["cached_records"], layer.stats()["cached_bytes"]) == (
            24,
            24 * 3 * 48 * 48,
        )
        for _ in range(3):
            list(layer)
    assert len(decodes) == 24


def test_the_budget_is_kept(jpeg_database):
    with DataLayer(jpeg_database, 8, TRANSFORMS["val"], cache=5 * 3 * 48 * 48 + 100) as layer:
        list(layer)
        assert layer.stats()["cached_records"] == 5


def test_a_bad_record_fails_in_every_epoch(jpegs):
    with DataLayer(
        Memory([jpegs[0], jpegs[1][:-900]]), 2, TRANSFORMS["train"], precache=True
    ) as layer:
        for _ in range(3):
            with pytest.raises(RecordError, match="truncated"):
                layer.forward()


def test_ranks_on_one_machine_share_one_cache(jpeg_database):
    code = """if True:
        import sys, simplejpeg, prefetch
        simplejpeg.decode_jpeg = None
        recipe = prefetch.recipes.imagenet_train(48)
        layer = prefetch.DataLayer(sys.argv[1], 8, recipe, cache=True, rank=1, world_size=2)
        print(layer.forward().data.tobytes().hex())
    """
    ranks = {"rank": 0, "world_size": 2}
    stream(jpeg_database, 8, TRANSFORMS["train"], cache=True, **ranks)  # leaves a dead link behind
    with DataLayer(jpeg_database, 8, TRANSFORMS["train"], precache=True, **ranks):
        result = run_python(code, jpeg_database)
    expected = stream(jpeg_database, 16, TRANSFORMS["train"])[0][8:]
    assert result.stdout.strip() == expected.tobytes().hex(), result.stderr


def test_pixels_that_the_decoder_shrank_are_not_used_at_a_larger_size():
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    source, transform = (
        Memory([save_image(noise)]),
        recipes.imagenet_train(size_schedule={0: 16, 2: 96}),
    )
    results = []
    for cache in (False, True):
        with DataLayer(source, 1, transform, cache=cache, threads=1, parser_threads=1) as layer:
            results.append([batch.data.tobytes() for _ in range(4) for batch in layer])
    assert results[0] == results[1]
