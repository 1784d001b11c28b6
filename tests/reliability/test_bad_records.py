import json

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, RecordError, SourceError, open_source, recipes, tools
from prefetch.cli.main import main
from tests.sources import writers
from tests.sources.test_every_format import ENCODED, LABELS
from tests.support import Memory

BAD = [3, 11, 12]


@pytest.fixture(scope="module")
def damaged(tmp_path_factory, jpegs):
    files = list(jpegs)
    files[3], files[11], files[12] = jpegs[3][:-900], b"<html>not found</html>", jpegs[12][:40]
    return writers.encoded_sources(tmp_path_factory.mktemp("damaged"), files, LABELS)


def epochs(source, transform, **settings):
    runs = []
    for rank in range(2):
        with DataLayer(
            source, 4, transform, rank=rank, world_size=2, on_error="skip", **settings
        ) as layer:
            runs.append([(b.index.tolist(), b.label.tolist(), b.data.tobytes()) for b in layer])
            assert set(layer.stats()["skipped_keys"]) <= set(map(layer.source.key, BAD))
    return runs


@pytest.mark.parametrize("name", ENCODED)
def test_skipping_works_alike_in_every_format(damaged, name):
    train = epochs(damaged[name], recipes.imagenet_train(16), threads=3)
    assert train == epochs(damaged["lmdb"], recipes.imagenet_train(16), threads=1)
    assert [len(index) for run in train for index, _, _ in run] == [4] * 6
    first, second = epochs(damaged[name], recipes.imagenet_val(16))
    assert len(first) == len(second)
    assert sorted(i for index, _, _ in first + second for i in index) == sorted(
        {*range(24)} - {*BAD}
    )
    assert [error.index for error in tools.check(damaged[name]).errors] == BAD


@pytest.mark.parametrize("name", ["tfrecord", "recordio", "tar"])
def test_damaged_framing_costs_only_the_records_in_it(tmp_path, jpegs, name):
    record = {
        "tfrecord": lambda x, y: writers.tfrecord([writers.example({"image": x, "label": y})]),
        "recordio": writers.ir_record,
        "tar": lambda x, y: writers.shard([x], [y], y)[: 1536 + len(x) + -len(x) % 512],
    }[name]
    parts = [record(data, number) for number, data in enumerate(jpegs[:9])]
    parts[4], parts[8] = b"?" * 160 + parts[4][160:], parts[8][:-2000]
    path = writers.write(tmp_path / "a", b"".join(parts))
    with pytest.raises(SourceError, match=r"damaged.*salvage=True"):
        open_source(path)
    errors = []
    with DataLayer(path, 20, recipes.imagenet_val(16), on_error=errors.append) as layer:
        labels = {*next(iter(layer)).label.tolist()}
    assert {0, 1, 2, 5, 6, 7} <= labels <= {0, 1, 2, 3, 5, 6, 7}
    assert f"damaged at byte {sum(map(len, parts[:4])):,}" in errors[0].cause
    with pytest.raises(RecordError, match="records are lost"):
        list(open_source(path, salvage=True))


def test_each_bad_record_is_logged_once_and_too_many_stop_the_run(pixels, caplog):
    source = Memory([b"bad" if number % 10 == 9 else image for number, image in enumerate(pixels)])
    with DataLayer(source, 53, on_error="skip") as layer:
        for _ in range(30):
            layer.forward()
        assert (len(caplog.messages), len(layer.stats()["skipped_keys"])) == (5, 5)
        assert layer.stats()["skipped"] >= 150
    for handler in ("skip", bool):
        layer = DataLayer(source, 53, on_error=handler, skip_limit=0.05)
        with layer, pytest.raises(SourceError, match=r"skip_limit is 0\.05"):
            [layer.forward() for _ in range(30)]
    with pytest.raises(ConfigError, match="skip_limit"):
        DataLayer(source, 53, skip_limit=0.05)


def test_the_check_command(damaged, jpeg_database, tmp_path, capsys):
    assert main(["check", str(damaged["folder"])]) == 1
    out = capsys.readouterr().out
    assert "'class0/0003.jpg'): " in out
    assert "errors:      3" in out
    assert main(["check", damaged["tar"], "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(each["index"], each["key"]) for each in report["errors"]] == [
        (n, f"{n:05d}") for n in BAD
    ]
    assert (report["labels"]["2"], report["channels"]) == (3, {"3": 20, "1": 1})
    assert main(["check", str(jpeg_database), "--json"]) == 0
    heights = json.loads(capsys.readouterr().out)["heights"]
    assert 120 <= heights["least"] < heights["median"] < heights["most"] < 300
    text = f'layer {{ type: "Data" data_param {{ source: "{jpeg_database}" }}'
    text += " transform_param { crop_size: 200 } }"
    assert main(["check", str(writers.write(tmp_path / "a.prototxt", text.encode()))]) == 1
    assert "larger than the image" in capsys.readouterr().out
    assert tools.check((np.zeros((5, 4, 4)), np.ones((5, 2)))).labels == {
        "float64 of shape (2,)": 5
    }
