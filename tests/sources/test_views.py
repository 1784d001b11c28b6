import pickle
from collections import Counter

import numpy as np
import pytest
import webdataset

from prefetch import ConfigError, DataLayer, RecordError, Transform, concat, mix, open_source
from prefetch.sources import Stream, handlers
from tests.sources.writers import example, shard, tar, tfrecord, write
from tests.support import raw_lmdb, save_image


def numbered(start, stop, classes=None):
    """Records whose one pixel is their number, as is their label unless there are classes."""
    numbers = np.arange(start, stop)
    return open_source((numbers.reshape(-1, 1, 1).astype("f4"), numbers % (classes or stop)))


def epochs(source, count=1, **settings):
    with DataLayer(source, 7, **{"last_batch": "partial", **settings}) as layer:
        return [[int(x) for batch in layer for x in batch.data.ravel()] for _ in range(count)]


def labels(samples):
    return [sample["label"] for sample in samples]


@pytest.fixture(scope="module")
def tar_path(tmp_path_factory):
    files = [save_image(np.full((4, 4, 3), n, np.uint8), "PNG") for n in range(11)]
    return write(tmp_path_factory.mktemp("tar") / "a.tar", shard(files, range(11), suffix="png"))


CHAINS = [
    lambda x: x.map(lambda s: None if s["cls"] % 2 else {"n": s["cls"]}),
    lambda x: x.select(lambda s: s["cls"] > 3).slice(1, 6, 2).to_tuple("__key__", "jpg;png"),
    lambda x: x.map_dict(cls=lambda c: -c).rename(image="jpg;png").to_tuple("image cls __key__"),
    lambda x: x.rename(keep=False, y="cls").to_tuple("y"),
    lambda x: x.to_tuple("cls", "png").map_tuple(str, None),
    lambda x: x.to_tuple("cls", "txt", missing_is_error=False),
    lambda x: x.rename_keys(image="png", y="c*").to_tuple("y image"),
    lambda x: x.extract_keys("*.png;*.jpg", "cls"),
    lambda x: x.to_tuple("png cls __key__").batched(4),
    lambda x: x.to_tuple("png cls").batched(4, partial=False).unbatched(),
    lambda x: x.to_tuple("cls").listed(3).unlisted(),
    lambda x: x.to_tuple("cls").repeat(2),
    lambda x: x.to_tuple("cls").with_epoch(25),
    lambda x: x.map(lambda s: 1 // (s["cls"] - 4), handler=handlers.ignore_and_continue),
    lambda x: x.map(lambda s: 1 // (s["cls"] - 4), handler=handlers.warn_and_stop),
]


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_gives_what_it_gives_in_webdataset(tar_path, chain):
    expected = list(chain(webdataset.WebDataset(str(tar_path), shardshuffle=False).decode("rgb8")))
    source = open_source(tar_path).decode("rgb8")
    for start in (source, Stream.of(source)):
        np.testing.assert_equal(list(chain(start)), expected)


def test_views_are_lazy_and_feed_a_layer(tar_path):
    calls = []
    source = open_source(tar_path).select(lambda s: calls.append(1) or int(s["cls"]) % 2)
    view = (
        source.decode("rgb8")
        .map_dict(png=lambda pixels: pixels[:1, :1, :1] * 2)
        .to_tuple("png cls")
    )
    assert not calls
    assert epochs(view, shuffle=False) == [[2, 6, 10, 14, 18]]
    assert len(calls) == 11
    with pytest.raises(ConfigError, match="made sequential"):
        DataLayer(view.batched(2), 1)


def test_a_failure_in_a_step_names_its_record(tar_path):
    view = open_source(tar_path).map(lambda s: s if s["cls"] != b"5" else 1 / 0)
    with pytest.raises(RecordError, match=r"'00005'.*ZeroDivisionError"):
        list(view)
    assert len(list(view.catch(handlers.ignore_and_continue))) == 10
    with DataLayer(view, 11, phase="TEST", on_error="skip") as layer:
        assert layer.forward().label.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]


def test_shuffles_are_seeded_and_differ_from_pass_to_pass():
    for make in (lambda: numbered(0, 50).shuffle(), lambda: Stream.of(numbered(0, 50)).shuffle(20)):
        view = make().map(dict)
        first, second = labels(view), labels(view)
        assert sorted(first) == sorted(second) == list(range(50)) != first != second
        assert labels(make()) == first
    first, second = epochs(numbered(0, 50).shuffle().map(dict), 2, phase="TEST")
    assert sorted(first) == list(range(50)) != first != second


def test_subsets_and_splits():
    source = numbered(0, 200, classes=4)
    assert epochs(source[190::3], shuffle=False) == [[190, 193, 196, 199]]
    assert epochs(source.subset([5, 2, 5]), shuffle=False) == [[5, 2, 5]]
    assert set(labels(source.select(labels=[1, 3]))) == {1, 3}
    train, validation = source.split_off(0.1, by_class=True)
    assert Counter(labels(validation)) == dict.fromkeys(range(4), 5)
    assert sorted(epochs(train)[0] + epochs(validation)[0]) == list(range(200))
    assert epochs(source.split_off(20, seed=1)[1]) != epochs(source.split_off(20)[1])
    with pytest.raises(ConfigError, match=r"0\.\.199"):
        source.subset([200])


def test_concat_joins_formats_and_refuses_clashes(tmp_path, tar_path):
    database = raw_lmdb(tmp_path / "db", np.full((2, 3, 4, 4), 99, np.uint8))
    with DataLayer(pickle.loads(pickle.dumps(concat(tar_path, database))), 13) as layer:
        batch = layer.forward()
    assert batch.data[:, 0, 0, 0].tolist() == [i if i < 11 else 99 for i in batch.index]
    assert batch.label.tolist() == (batch.index % 11).tolist()
    with pytest.raises(ConfigError, match="shape of labels"):
        concat(tar_path, np.zeros((2, 4, 4)))
    for name in ("x/cat", "y/dog"):
        write(tmp_path / name / "1.png", b"")
    with pytest.raises(ConfigError, match="labels would clash"):
        concat(tmp_path / "x", tmp_path / "y")


def test_zip_takes_vector_labels_from_a_second_database(tmp_path, database, pixels):
    vectors = np.random.default_rng(0).normal(size=(53, 5, 1, 1)).astype("f4")
    source = open_source(database).zip(
        raw_lmdb(tmp_path / "labels", vectors), weight=np.arange(53) / 2
    )
    with DataLayer(source, 9, Transform()) as layer:
        batch = layer.forward()
    assert np.array_equal(batch.data, pixels[batch.index])
    assert np.array_equal(batch.label, vectors[batch.index, :, 0, 0])
    assert np.array_equal(batch.weight, batch.index / 2)
    assert np.array_equal(source[4]["label"], vectors[4].ravel())
    with pytest.raises(ConfigError, match="53 records, and its label has 2"):
        source.zip([1, 2])


def test_a_mix_keeps_its_proportions_in_every_batch_and_sees_every_record():
    mixed = mix([numbered(0, 10), numbered(100, 400)], weights=[1, 3], length=200)
    first, second = epochs(mixed, 2)
    assert all(sum(x < 100 for x in first[at : at + 20]) == 5 for at in range(0, 200, 20))
    assert Counter(first + second) == {
        **dict.fromkeys(range(10), 10),
        **dict.fromkeys(range(100, 400), 1),
    }
    assert len(mixed) == 200
    with pytest.raises(ConfigError, match="weights must be 2 numbers"):
        mix([mixed, mixed], [1, -1])


def test_a_fixed_epoch_goes_on_from_where_the_last_ended():
    assert epochs(numbered(0, 5).with_epoch(3), 3, shuffle=False) == [
        [0, 1, 2],
        [3, 4, 0],
        [1, 2, 3],
    ]
    view = Stream.of(range(5)).with_epoch(3)
    assert [list(view), list(view)] == [[0, 1, 2], [3, 4, 0]]


def test_weights_and_class_balance():
    first, second = epochs(numbered(0, 4).resample(4000, weights=[0, 1, 3, 0]), 2)
    assert first != second
    assert set(first) == {1, 2}
    assert first.count(2) == pytest.approx(3000, abs=110)
    skewed = open_source((np.zeros((100, 1, 1)), [0] * 95 + [7] * 5))
    assert labels(skewed.balance(2000)).count(7) == pytest.approx(1000, abs=90)


def test_a_yaml_spec(tmp_path, monkeypatch):
    png = save_image(np.zeros((2, 2), np.uint8), "PNG")
    for name in ("a0", "a1", "a2", "a3", "b0"):
        write(tmp_path / f"data/{name}.tar", shard([png] * 5, [name[0] == "b"] * 5))
    monkeypatch.setenv("BUCKET", "data")
    spec = "buckets: [$BUCKET]\ndatasets:\n- {name: A, shards: 'a{0..3}.tar', %s}\n"
    spec += "- {shards: [b0.tar], label_offset: 4, %s}"
    for first, second, expected in [
        ("", "", {0: 20, 5: 5}),
        ("choose: 2", "resample: 3", {0: 10, 5: 15}),
        ("weight: 1", "weight: 4", {0: 5, 5: 20}),
    ]:
        with DataLayer(
            write(tmp_path / "mix.yaml", (spec % (first, second)).encode()), 25
        ) as layer:
            assert Counter(layer.forward().label.tolist()) == expected
    for first, message in [
        ("wieght: 1", "nearest setting is weight"),
        ("allow_pipe: true", "unknown"),
        ("]", "not YAML"),
    ]:
        with pytest.raises(ConfigError, match=message):
            open_source(write(tmp_path / "mix.yaml", (spec % (first, "")).encode()))


def first_batch(source, transform=None, **settings):
    with DataLayer(source, 99, transform, **{"phase": "TEST", **settings}) as layer:
        return next(iter(layer))


def test_a_step_keeps_the_sources_choice_of_image_label_and_fields(tmp_path):
    png = [save_image(np.full((2, 2, 3), (n, 0, 9), np.uint8), "PNG") for n in range(8)]
    members = [
        (f"{n}.{k}", v)
        for n in range(4)
        for k, v in (("a.png", png[n]), ("b.png", png[n + 4]), ("cls", b"%d" % n), ("txt", b"t"))
    ]
    path = write(tmp_path / "a.tar", tar(members))
    bare = {"height": 2, "width": 2, "label": 5, "image_raw": bytes(range(12))}
    records = write(
        tmp_path / "tf", tfrecord(example({"image/class/label": n + 1, **bare}) for n in range(4))
    )
    pairs = [(np.full((2, 2, 3), n, np.uint8), n, n / 2) for n in range(4)]
    database = open_source(
        raw_lmdb(tmp_path / "db", np.arange(24, dtype="u1").reshape(2, 3, 2, 2)), stored_order="BGR"
    )
    for source in [
        open_source(path, image="b.png", label_offset=3, fields=["txt"]),
        open_source(path, label=False),
        open_source(path, label=lambda sample: -int(sample["cls"])).zip(w=np.eye(4)),
        open_source(records, label_offset=-1),
        open_source(records, label="label").zip([9, 8, 7, 6]),
        open_source(pairs, label_offset=1),
        open_source(pairs, label=2),
        open_source(pairs).to_tuple("image label").zip(w=[1, 2, 3, 4]),
        concat(path, database, records),
        open_source((np.eye(4), np.arange(4))),
    ]:
        transform = None if source.sample_shape else Transform(channel_order="RGB")
        expected = first_batch(source, transform)
        for view in (source.map(dict), source.decode("rgb8").map(dict)):
            batch = first_batch(view, transform)
            np.testing.assert_equal([*batch, batch.fields], [*expected, expected.fields])
    shifted = open_source(path, label_offset=3).decode()
    assert first_batch(shifted.map_dict(cls=lambda label: -label)).label.tolist() == [
        -3,
        -4,
        -5,
        -6,
    ]
    assert first_batch(shifted.map(lambda sample: {**sample, "label": 7})).label.tolist() == [7] * 4
    assert len(open_source(path).select(lambda sample: "a.png" in list(sample))) == 4
    with pytest.raises(RecordError, match=r"'0'.*KeyError"):
        len(open_source(path).select(lambda sample: sample["typo"]))


def test_classes_renumber_an_open_source_and_name_text_labels(tmp_path):
    png = save_image(np.zeros((2, 2), np.uint8), "PNG")
    for name in ("set/train/a/1.png", "set/train/c/1.png"):
        write(tmp_path / name, png)
    assert first_batch(open_source(tmp_path / "set"), classes=["c", "b", "a"]).label.tolist() == [
        2,
        0,
    ]
    words = write(tmp_path / "a.tar", tar([("0.cls", b"dog\n"), ("0.png", png)]))
    assert first_batch(words, classes=["cat", "dog"]).label.tolist() == [1]
    with pytest.raises(ConfigError, match="pass classes="):
        open_source(words)
    assert (
        first_batch(write(tmp_path / "b.tar", tar([("0.label", b"3"), ("0.png", png)]))).label == 3
    )


def test_a_record_without_a_label_is_no_class(tmp_path):
    members = [
        (f"{n}.{k}", v) for n in range(9) for k, v in (("cls", b"%d" % (n % 2)), ("png", b"x"))
    ]
    source = open_source(write(tmp_path / "a.tar", tar(members[1:])))
    assert "0" not in {sample["__key__"] for sample in source.balance(200)}
    assert len(source.select(labels=0)) == 4


def test_views_go_below_a_shuffle_and_warn_if_they_fix_a_draw(caplog):
    source = (
        numbered(0, 20).shuffle().zip(np.arange(20) * 2).select(lambda sample: sample["label"] < 30)
    )
    assert all(sample["label"] == 2 * sample["image"].item() for sample in source)
    assert labels(source) != labels(source)
    assert list(source.select(lambda _: False).shuffle()) == []
    assert not caplog.messages
    concat(source.with_epoch(3), source)
    assert "fixes the first epoch's draw" in caplog.text


def test_a_shuffled_partner_cannot_be_zipped():
    with pytest.raises(ConfigError, match="zip first"):
        numbered(0, 9).shuffle().zip(numbered(0, 9).shuffle())


def test_a_mix_follows_the_seeds_of_its_shuffles():
    orders = [labels(mix([numbered(0, 9).shuffle(seed=n), numbered(9, 20)])) for n in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_a_select_on_tuples_blames_only_the_sample_that_was_dropped():
    samples = [{"image": np.zeros((1, 1)), **({} if n == 4 else {"cls": n})} for n in range(6)]
    pairs = open_source(samples).to_tuple("image", "cls", handler=handlers.warn_and_continue)
    assert [label for _, label in pairs.select(lambda pair: pair[1] > 0)] == [1, 2, 3, 5]


def test_rsample_mcached_and_with_length():
    assert len(numbered(0, 100).rsample(0.3)) == 30
    assert 200 < len(list(Stream.of(range(1000)).rsample(0.3))) < 400
    calls = []
    kept = Stream.of(range(5)).map(lambda n: calls.append(n) or n + 1).mcached()
    assert list(kept) == list(kept) == [1, 2, 3, 4, 5]
    assert len(calls) == len(kept.with_length(5)) == 5


@pytest.mark.parametrize(("handler", "left"), [("ignore_and_stop", 2), ("warn_and_continue", 4)])
def test_a_handler_decides_whether_a_pass_goes_on(handler, left):
    source = numbered(0, 5).map(lambda s: 1 // (s["label"] - 2), getattr(handlers, handler))
    assert len(list(source)) == left
