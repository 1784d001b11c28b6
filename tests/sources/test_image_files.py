import os

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, RecordError, SourceError, open_source, recipes
from tests.sources.writers import ir_record, write
from tests.support import save_image

PNG = save_image(np.zeros((32, 32, 3), np.uint8), "PNG")


def fill(root, *names):
    for name in names:
        write(root / name, PNG)
    return root


def listed(source):
    return [(sample["__key__"], sample["label"]) for sample in source]


def test_torchvisions_order_and_one_line_for_what_is_passed_over(tmp_path, caplog):
    fill(tmp_path, "a/z.JPEG", "a/b/c.png", "a/a-b/c.png", "B/1.webp", "2/é x.png", "10/1.png")
    fill(tmp_path, ".ipynb_checkpoints/x.png", "a/._z.jpg", "a/notes.txt", "loose.png")
    (tmp_path / "3").mkdir()
    (tmp_path / "a/b/loop").symlink_to(tmp_path / "a")
    source = open_source(tmp_path)
    assert source.classes == ["10", "2", "3", "B", "a"]
    assert listed(source) == [
        ("10/1.png", 0), ("2/é x.png", 1), ("B/1.webp", 3), ("a/z.JPEG", 4), ("a/a-b/c.png", 4),
        ("a/b/c.png", 4),
    ]  # fmt: skip
    (line,) = caplog.messages
    assert all(part in line for part in ("2 hidden", "1 without", "1 images outside", "1 classes"))


def test_a_mount_that_reports_no_entry_types(tmp_path):
    """`DirEntry.is_dir` falls back on `stat` there, as it does for these links."""
    fill(tmp_path / "real", "cat/1.png", "dog/1.png")
    (tmp_path / "mount").mkdir()
    for name in ("cat", "dog"):
        (tmp_path / "mount" / name).symlink_to(tmp_path / "real" / name)
    assert listed(open_source(tmp_path / "mount")) == [("cat/1.png", 0), ("dog/1.png", 1)]


def test_a_validation_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    fill(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png")
    classes = open_source(tmp_path / "train").classes
    assert open_source(tmp_path / "val", classes=classes).read_labels().tolist() == [0, 2]
    with pytest.raises(ConfigError, match="lacks: b"):
        open_source(tmp_path / "train", classes=["a", "c"])
    with pytest.raises(ConfigError, match="splits train, val"):
        open_source(tmp_path)
    with DataLayer(tmp_path, 9, recipes.cifar_val()) as layer:  # the phase chooses the split
        assert next(iter(layer)).label.tolist() == [0, 2]


def test_wrong_guesses_get_their_cause(tmp_path):
    fill(tmp_path, "flat/cat.1.png", "flat/dog.1.png", "both/a/1.png")
    write(tmp_path / "both/train.rec", ir_record(PNG, 0))
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("flat", "only 2 without a label"),
        ("empty", "no images in class folders"),
        ("flat/cat.1.png", "this is one image"),
        ("both", r"holds recordio \(train.rec\) and folder"),
    ]:
        with pytest.raises(SourceError, match=message):
            open_source(tmp_path / name)
    assert len(open_source(tmp_path / "both", format="folder")) == 1
    with DataLayer(tmp_path / "flat", 2, labels=False) as layer:
        assert layer.forward().label is None
    by_name = open_source(
        tmp_path / "flat", label=lambda s: s["__key__"][:3], classes=["dog", "cat"]
    )
    assert by_name.read_labels().tolist() == [1, 0]


def test_lists_as_people_save_them(tmp_path):
    fill(tmp_path / "images", "a b.png", "é.png")
    expected = [("a b.png", 3), ("é.png", 1)]
    for text in (
        "a b.png 3\né.png 1",
        "\ufeffa b.png\t3 \r\n\r\n  é.png   1\r\n",
        "a b.png 3\ré.png 1\r",
    ):
        assert listed(open_source(write(tmp_path / "images/list", text.encode()))) == expected
        assert (
            listed(open_source(write(tmp_path / "l.txt", text.encode()), root=tmp_path / "images"))
            == expected
        )
    with pytest.raises(SourceError, match="say where they are with root="):
        open_source(tmp_path / "l.txt")
    with pytest.raises(SourceError, match=r"l\.txt:3: expected a file name"):
        open_source(write(tmp_path / "l.txt", b"a.png 1\n\nb.png\n"))
    mxnet = write(tmp_path / "images/a.lst", "7\t1.0\t2.5\ta b.png\n8\t0\té.png\n".encode())
    assert open_source(mxnet).read_labels().tolist() == [[1, 2.5], [0, -1]]


def test_a_missing_file_is_a_bad_record_and_a_missing_folder_is_not(tmp_path):
    source = open_source(fill(tmp_path / "set", "a/1.png", "a/2.png", "a/3.png"))
    (tmp_path / "set/a/2.png").unlink()
    (tmp_path / "set/a/3.png").unlink()
    os.mkfifo(tmp_path / "set/a/3.png")
    errors = []
    with DataLayer(source, 3, phase="TEST", on_error=errors.append) as layer:
        assert next(iter(layer)).keys == ["a/1.png"]
    assert "No such file" in errors[0].cause
    with pytest.raises(RecordError):
        source[1]
    (tmp_path / "set").rename(tmp_path / "gone")
    with pytest.raises(SourceError, match="No such file"):
        source[0]


def test_a_real_folder(shared):
    assert open_source(shared / "formats/imagefolder").read_labels().tolist() == [0] * 3 + [1] * 4


def test_a_split_in_several_folders_is_not_cut_to_its_first(tmp_path, jpegs):
    for folder in ("train.X1/a", "train.X2/b", "val.X/a"):
        write(tmp_path / folder / "1.jpg", jpegs[0])
    with pytest.raises(SourceError, match=r"several folders \(train.X1, train.X2\)"):
        DataLayer(tmp_path, 1)
