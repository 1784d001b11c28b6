import dataclasses

import numpy as np
import pytest
import simplejpeg

from prefetch import ConfigError, DataLayer, Transform, recipes
from prefetch.native.draws import derived_seed
from tests.support import encoded_datum, stream, write_lmdb


@pytest.mark.parametrize("cache", [False, True])
def test_each_view_is_what_it_would_be_alone_from_one_decode(jpeg_database, monkeypatch, cache):
    large = recipes.imagenet_train(48, views=2, hue=0.2, erase_prob=0.5)
    transforms = [large, Transform(resize_shorter=30, crop_size=16, force_color=True)]
    decodes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *a: decodes.append(1) or decode(*a))
    with DataLayer(jpeg_database, 24, transforms, cache=cache, prefetch=1) as layer:
        assert layer.shape == ((24, 3, 48, 48), (24, 3, 48, 48), (24, 3, 16, 16))
        views, label = layer.forward()
    assert 24 <= len(decodes) <= 48  # this batch, and perhaps the next
    assert not np.array_equal(views[0], views[1])
    for number, (view, transform) in enumerate(zip(views, [large, *transforms], strict=True)):
        alone = dataclasses.replace(transform, views=1)
        seed = derived_seed(0, number) % 2**64
        with DataLayer(
            DataLayer(jpeg_database, 1).source.subset(label), 24, alone, seed=seed, shuffle=False
        ) as layer:
            assert np.array_equal(layer.forward().data, view)


def test_a_bad_record_is_replaced_or_left_out_in_every_view(tmp_path, jpegs):
    records = [encoded_datum(data[:900] if n == 2 else data, n) for n, data in enumerate(jpegs[:6])]
    database, transform = write_lmdb(tmp_path / "db", records), Transform(resize=8, views=2)
    for phase, count in (("TRAIN", 6), ("TEST", 5)):
        with DataLayer(database, 6, transform, phase=phase, on_error="skip") as layer:
            (first, second), label = layer.forward()
        assert (len(first), 2 in label) == (count, False)
        assert np.array_equal(first, second)


def test_views_that_cannot_share_a_decode_or_labels_are_refused(database):
    with pytest.raises(ConfigError, match="apply_exif holds for all views"):
        DataLayer(database, 2, [Transform(), Transform(apply_exif=True)])
    with pytest.raises(ConfigError, match="cannot be mixed"):
        DataLayer(database, 2, Transform(views=2, mixup_alpha=1, num_classes=53))


@pytest.mark.parametrize("recipe", [recipes.imagenet_train, recipes.imagenet_val])
def test_a_new_size_gives_what_a_layer_of_that_size_gives_and_is_saved(jpeg_database, recipe):
    with DataLayer(jpeg_database, 24, recipe(56), cache=True) as layer:
        layer.forward()
        layer.set_size(28)
        state = layer.state_dict()
        assert layer.shape == (24, 3, 28, 28)
        expected = stream(jpeg_database, 24, recipe(28), steps=2)[0][24:]
        assert np.array_equal(layer.forward().data, expected)
        with pytest.raises(ConfigError):
            layer.set_size(0)
        layer.set_size(None)
        assert layer.forward().data.shape == (24, 3, 56, 56)
        layer.load_state_dict(state)
        assert np.array_equal(layer.forward().data, expected)
