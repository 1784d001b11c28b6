import json

import numpy as np
import pytest

from prefetch import (
    ConfigError,
    DataLayer,
    PrefetchError,
    RecordError,
    SourceError,
    Transform,
    recipes,
)
from tests.support import Memory, raw_datum, raw_lmdb, stream, write_lmdb

AUGMENT = Transform(crop_size=16, mirror=True)


def records(batches):
    return [number for batch in batches for number in batch.index.tolist()]


def test_forward_straddles_epochs_and_drops_nothing(database, pixels):
    data, index = stream(database, 10, steps=16)
    assert np.array_equal(data, pixels[index])
    epochs = index[:159].reshape(3, 53)
    assert np.array_equal(np.sort(epochs), [np.arange(53)] * 3)
    assert len({epoch.tobytes() for epoch in epochs}) == 3


def test_an_unshuffled_batch_may_be_larger_than_the_data_as_in_caffe(database):
    assert stream(database, 120, shuffle=False)[1].tolist() == [n % 53 for n in range(120)]


def test_a_batch_has_labels_numbers_and_keys(database):
    with DataLayer(database, 4, phase="TEST") as layer:
        batch = layer.forward()
        assert layer.shape == batch.data.shape == (4, 3, 20, 23)
    data, label = batch
    assert data is batch[0]
    assert label.dtype == np.int64
    assert label.tolist() == batch.index.tolist() == [0, 1, 2, 3]
    assert batch.keys == ["00000000", "00000001", "00000002", "00000003"]
    assert batch.valid.all()


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [10] * 5),
        ({"shuffle": False}, [10] * 5 + [3]),
        ({"phase": "TEST"}, [10] * 5 + [3]),
        ({"last_batch": "partial"}, [10] * 5 + [3]),
        ({"last_batch": "pad"}, [10] * 6),
    ],
)
def test_the_last_batch(database, settings, sizes):
    with DataLayer(database, 10, **settings) as layer:
        assert len(layer) == len(sizes)
        for _ in range(2):
            assert [len(data) for data, _ in layer] == sizes


def test_padding_is_blank_and_marked(database, pixels):
    with DataLayer(database, 10, phase="TEST", last_batch="pad") as layer:
        for _ in range(3):  # so that the blob has been used before
            *_, last = layer
    assert last.valid.tolist() == [True] * 3 + [False] * 7
    assert last.label.tolist() == [50, 51, 52] + [-100] * 7
    assert last.keys[3] is None
    assert np.array_equal(last.data[:3], pixels[50:])
    assert not last.data[3:].any()


def test_iteration_and_forward_give_each_epoch_the_same_samples(database):
    data, index = stream(database, 53, AUGMENT, steps=3)
    with DataLayer(database, 7, AUGMENT, last_batch="partial") as layer:
        batches = [batch for _ in range(3) for batch in layer]
    assert records(batches) == index.tolist()
    assert np.array_equal(np.concatenate([batch.data for batch in batches]), data)


def test_after_a_break_a_new_epoch_starts_from_its_beginning(database):
    index = stream(database, 53, steps=3)[1].tolist()
    with DataLayer(database, 10) as layer:
        abandoned = iter(layer)
        assert next(abandoned).index.tolist() == index[:10]
        assert records(layer) == index[53:103]
        with pytest.raises(PrefetchError, match="stale"):
            next(abandoned)
        assert layer.forward().index.tolist() == index[106:116]
        layer.set_epoch(0)
        assert records(layer) == index[:50]


def test_four_ranks_see_what_one_rank_of_four_times_the_batch_sees(database):
    whole = stream(database, 12, AUGMENT, steps=10)[0].reshape(10, 4, 3, -1)
    for rank in range(4):
        part = stream(database, 3, AUGMENT, steps=10, rank=rank, world_size=4)[0]
        assert np.array_equal(part.reshape(10, 3, -1), whole[:, rank])


@pytest.mark.parametrize(
    ("batch_size", "world_size", "tails"),
    [(8, 3, [2, 2, 1]), (13, 4, [1, 0, 0, 0]), (60, 2, [27, 26])],
)
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_ranks_share_the_tail_evenly(database, batch_size, world_size, tails, last_batch):
    seen, lengths = [], set()
    for rank, tail in enumerate(tails):
        settings = {"rank": rank, "world_size": world_size, "last_batch": last_batch}
        with DataLayer(database, batch_size, phase="TEST", **settings) as layer:
            batches = list(layer)
            lengths |= {len(layer), len(batches)}
        assert batches[-1].valid.sum() == tail
        assert (
            len(batches[-1].data)
            == len(batches[-1].label)
            == (batch_size if last_batch == "pad" else tail)
        )
        seen += [number for number in records(batches) if number >= 0]
    assert sorted(seen) == list(range(53))
    assert len(lengths) == 1


def test_under_a_launcher_training_is_split_and_testing_is_not(database, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert stream(database, 2, shuffle=False)[1].tolist() == [2, 3]
    assert stream(database, 2, phase="TEST")[1].tolist() == [0, 1]
    assert stream(database, 2, phase="TEST", shard=True)[1].tolist() == [2, 3]


def test_a_saved_state_resumes_exactly_at_another_world_size(database):
    with DataLayer(database, 10, AUGMENT) as layer:
        list(layer)
        epoch = iter(layer)
        next(epoch)
        state = json.loads(json.dumps(layer.state_dict()))
        rest = [batch.data[5:] for batch in (*epoch, *layer)]
    with DataLayer(database, 5, AUGMENT, rank=1, world_size=2, threads=3) as layer:
        layer.load_state_dict(state)
        layer.set_epoch(1)
        assert np.array_equal([batch.data for _ in range(2) for batch in layer], rest)
    with DataLayer(database, 5, seed=1) as layer, pytest.raises(ConfigError, match="seed"):
        layer.load_state_dict(state)


def test_each_batch_takes_its_shape_from_its_records(tmp_path):
    shapes = [(1, 4, 5)] * 2 + [(3, 40, 2)] * 2 + [(2, 1, 1)] * 2
    images = [np.full(shape, number, np.uint8) for number, shape in enumerate(shapes)]
    path = raw_lmdb(tmp_path, images)
    with DataLayer(path, 2, shuffle=False) as layer:
        for step in range(9):
            assert np.array_equal(layer.forward().data, images[step % 3 * 2 :][:2])
    with DataLayer(path, 3, shuffle=False) as layer, pytest.raises(RecordError) as caught:
        layer.forward()
    assert caught.value.index == 2
    assert "3x40x2 in a batch of 1x4x5" in str(caught.value)


@pytest.fixture
def with_bad_records(tmp_path, pixels):
    values = [raw_datum(image, label) for label, image in enumerate(pixels)]
    return write_lmdb(tmp_path, [b"\xff" if n in (0, 17) else v for n, v in enumerate(values)])


def test_skipping_in_training_substitutes_reproducibly(with_bad_records, pixels, caplog):
    data, index = stream(with_bad_records, 10, steps=11, on_error="skip", threads=1)
    assert np.array_equal(data, pixels[index])
    assert len(index) == 110
    assert "00000017" in caplog.text
    assert np.array_equal(
        stream(with_bad_records, 55, steps=2, on_error="skip", threads=5, last_batch="pad")[1],
        index,
    )


def test_skipping_in_testing_shortens_the_batch(with_bad_records, pixels):
    errors = []
    with DataLayer(with_bad_records, 10, phase="TEST", on_error=errors.append) as layer:
        batches = list(layer)
        assert layer.stats()["skipped"] == 2
    assert records(batches) == [n for n in range(53) if n not in (0, 17)]
    assert all(np.array_equal(data, pixels[label]) for data, label in batches)
    assert [error.index for error in errors] == [0, 17]


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_skipping_stops_when_most_records_are_bad(pixels, phase):
    with DataLayer(Memory([pixels[0], *[b"bad"] * 400]), 8, phase=phase, on_error="skip") as layer:
        with pytest.raises(SourceError, match="bad"):
            list(layer)
        assert layer.stats()["skipped"] <= 101


def test_stats_count_what_was_delivered(database):
    with DataLayer(database, 10, threads=3, parser_threads=2) as layer:
        list(layer)
    stats = layer.stats()
    assert (stats["batches"], stats["images"]) == (5, 50)
    assert (stats["threads"], stats["parser_threads"]) == (3, 2)
    assert stats["read_seconds"] > 0 < stats["transform_seconds"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": 54}, "too few to fill"),
        ({"rank": 0, "world_size": 54, "phase": "TEST"}, "too few for 54 ranks"),
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"rank": 1}, "together"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"shuffle": "false"}, "True or False"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"layout": "CHW"}, "layout"),
        ({"device": "tpu"}, "device"),
        ({"last_batch": "wrap"}, "last_batch"),
        ({"on_error": "ignore"}, "on_error"),
        ({"cache": -1}, "cache"),
        ({"transform": recipes.cifar_train}, "call the recipe"),
        ({"transform": recipes.cifar_val(), "phase": "TRAIN"}, "meant for TEST"),
        ({"transform": recipes.cifar_val()}, "stored_order"),
        ({"transform": Transform(scale=2), "dtype": "uint8"}, "uint8"),
        (
            {"transform": Transform(crop_size=21)},
            "crop of 21x21 is larger than the image, which is 20x23",
        ),
        ({"transform": Transform(mean_value=[1, 2])}, "3 channel"),
        ({"transform": Transform(mean_file="nowhere")}, "nowhere: No such file"),
    ],
)
def test_bad_settings_are_refused_at_construction(database, settings, message):
    with pytest.raises(ConfigError, match=message):
        DataLayer(database, **{"batch_size": 4, **settings})
