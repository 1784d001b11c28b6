import json

import numpy as np
import pytest
from PIL import Image

from prefetch import open_source
from prefetch.cli.main import main
from prefetch.config import read_prototxt
from prefetch.transform.mean import read_mean
from tests.sources.writers import shard, write
from tests.support import ROOT, encoded_datum, run_python, save_image, write_lmdb


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        assert main([str(word) for word in words]) == status
        output = capsys.readouterr()
        return output.out + output.err

    return run


def test_demo(command, tmp_path):
    assert "images/s" in command("demo", "--seconds", 0.1)
    assert [path.name for path in tmp_path.iterdir()] == ["prefetch-demo.png"]
    assert np.asarray(Image.open("prefetch-demo.png")).std() > 20


def test_run_names_the_limiting_stage(command, jpeg_database):
    config = ROOT / "configs/resnet50.prototxt"
    text = command("run", config, "--source", jpeg_database, "--batch_size=8", "--seconds", 0.1)
    assert "(8, 3, 224, 224)" in text
    assert "Limited by" in text
    text = command("run", jpeg_database, "--recipe", "imagenet_val", "--seconds", 0.1, "--json")
    assert json.loads(text)["images"] > 0


def test_convert_takes_caffes_spelling_of_flags(command, tmp_path):
    (tmp_path / "a.png").write_bytes(save_image(np.zeros((5, 5, 3), np.uint8), "PNG"))
    (tmp_path / "list").write_text("a.png 3\n")
    flags = [
        "-gray",
        "--encoded=false",
        "-noshuffle",
        "-resize_width=7",
        "--resize_height",
        6,
        "-backend",
        "lmdb",
    ]
    assert "Wrote 1 records" in command("convert", *flags, "./", "list", "db")
    assert open_source("db").read(np.arange(1)).images.pixels(0).shape == (1, 6, 7)


def test_mean_replaces_only_a_mean(command, database, pixels, tmp_path):
    for _ in range(2):
        assert f"mean_value: {pixels[:, 2].mean():.4f}" in command("mean", database, "mean")
    assert np.allclose(read_mean("mean"), pixels.mean(0))
    (tmp_path / "notes").write_text("keep me")
    assert "left as it is" in command("mean", database, "notes", status=1)
    assert (tmp_path / "notes").read_text() == "keep me"


def test_info(command, database, tmp_path):
    facts = json.loads(command("info", database, "--json"))
    assert (facts["records"], facts["shapes"], len(facts["labels"])) == (53, {"3x20x23": 53}, 53)
    (tmp_path / "net.prototxt").write_text(
        f'type: "Data" data_param {{ source: "{database}" batch_size: 5 }}'
    )
    text = command("info", "net.prototxt")
    assert "batch_size:  5" in text
    assert "raw uint8 (53)" in text


def test_preview_undoes_normalisation_and_shows_true_colours(command, tmp_path):
    red = save_image(np.full((40, 40, 3), (200, 30, 10), np.uint8), "PNG")
    write_lmdb(tmp_path / "db", [encoded_datum(red)])
    for recipe in ([], ["--recipe", "cifar_val", "--layout", "nhwc"]):
        command("preview", "db", "--count", 3, *recipe)
        assert Image.open("preview.png").getpixel((20, 20)) == (200, 30, 10)


def test_index_reports_damage(command, tmp_path, jpegs):
    write_lmdb(tmp_path / "db", map(encoded_datum, [jpegs[0], jpegs[1][:-500]]))
    text = command("index", "db", status=1)
    assert "record 1 (key '00000001'): truncated" in text
    assert "Indexed 2 JPEGs" in text


@pytest.mark.parametrize("name", ["run", "preview", "mean", "info", "index"])
def test_an_error_is_one_line(command, name):
    assert command(name, "nowhere", status=1).startswith("prefetch: error: nowhere: no such file")


def test_the_process_exits_non_zero_without_a_traceback():
    result = run_python("import prefetch.__main__", "run", "missing.prototxt")
    assert result.returncode == 1
    assert result.stderr == "prefetch: error: missing.prototxt: No such file or directory\n"


def test_tune_prints_lines_that_a_prototxt_accepts(command, jpeg_database, tmp_path):
    text = command("tune", jpeg_database, "--recipe", "imagenet_train", "--seconds", 0.05)
    table, lines = text.split("For data_param:")
    assert len(table.splitlines()) >= 6
    assert "Limited by" in table
    (tmp_path / "net.prototxt").write_text(f'type: "Data" data_param {{ {lines} }}')
    assert {"threads", "parser_threads", "prefetch"} <= set(read_prototxt("net.prototxt"))


def test_commands_open_a_source_as_its_layer_would(command, tmp_path, jpegs):
    write(tmp_path / "cut.tar", shard(jpegs, range(24))[:-30_000])
    flags = "--on-error", "skip", "--recipe", "imagenet_train", "--seconds", 0.1
    assert "images/s" in command("run", "cut.tar", *flags)
    write(tmp_path / "a.jpg", jpegs[0])
    write(tmp_path / "names.txt", b"a.jpg\n")
    layer = b'type: "ImageData" top: "data" image_data_param { source: "names.txt" }'
    assert "records:     1" in command("check", write(tmp_path / "a.prototxt", layer))
