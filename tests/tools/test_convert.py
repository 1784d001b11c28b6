import cv2
import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, SourceError, Transform, open_source, tools
from prefetch.sources.formats.listing import read_list
from tests.support import photo, pillow, raw_lmdb, save_image, stream

NAMES = ["cat/a 1.png", "cat/b.JPEG", "cat/deeper/é.png", "dog/c.png"]


@pytest.fixture
def root(tmp_path):
    rng = np.random.default_rng(0)
    for name in [*NAMES, "cat/._a.png", ".hidden/x.png", "dog/notes.txt"]:
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        data = save_image(photo(rng, 30, 40), "JPEG" if name.endswith("JPEG") else "PNG")
        (tmp_path / "images" / name).write_bytes(data)
    return tmp_path / "images"


def bgr(path):
    return np.ascontiguousarray(np.asarray(pillow(path.read_bytes()))[..., ::-1])


@pytest.mark.parametrize("flags", [{}, {"encoded": True}, {"encode_type": "png"}])
def test_a_folder_of_classes(root, tmp_path, flags):
    (root / "dog/loop").symlink_to(root / "dog")
    assert tools.convert(root, tmp_path / "db", **flags) == (4, [], ["cat", "dog"])
    with DataLayer(tmp_path / "db", 4, phase="TEST", layout="NHWC") as layer:
        batch = layer.forward()
    assert batch.keys == [f"{number:08d}_{name}" for number, name in enumerate(NAMES)]
    assert batch.label.tolist() == [0, 0, 0, 1]
    assert np.array_equal(batch.data, [bgr(root / name) for name in NAMES])


def test_encoded_files_are_stored_untouched(root, tmp_path):
    tools.convert(root, tmp_path / "db", encode_type="jpg", apply_exif=True)
    images, _, _ = open_source(tmp_path / "db").read(np.arange(2))
    assert images.file(0)[:2].tobytes() == b"\xff\xd8"
    assert images.file(1).tobytes() == (root / NAMES[1]).read_bytes()


def test_resizing_is_caffes_warp_and_shuffling_is_seeded(root, tmp_path):
    results = []
    for threads in (1, 3):
        path = tmp_path / f"db{threads}"
        tools.convert(
            root, path, shuffle=True, seed=1, resize_height=9, resize_width=11, threads=threads
        )
        results.append([open_source(path).key(i)[9:] for i in range(4)])
    assert results[0] == results[1] != NAMES
    expected = [cv2.resize(bgr(root / name), (11, 9)) for name in results[0]]
    assert np.array_equal(stream(path, 4, phase="TEST", layout="NHWC")[0], expected)


def test_unreadable_images_are_reported_and_left_out(root, tmp_path, caplog):
    (root / NAMES[1]).write_bytes((root / NAMES[1]).read_bytes()[:-200])
    (listing := tmp_path / "list").write_text(
        "".join(f"{name} 7\n" for name in ["gone.png", *NAMES])
    )
    result = tools.convert(root, tmp_path / "db", listing, encoded=True)
    assert (result.written, len(result.skipped)) == (3, 2)
    assert "gone.png: No such file" in caplog.text
    assert "b.JPEG: truncated" in caplog.text
    assert open_source(tmp_path / "db").key(1) == "00000003_cat/deeper/é.png"


def test_a_failed_conversion_leaves_nothing_and_an_existing_name_is_kept(root, tmp_path):
    (root / "dog/z.png").write_bytes(save_image(np.zeros((5, 5), np.uint8), "PNG"))
    with pytest.raises(SourceError, match=r"dog/z.png is 3x5x5, but the first image is 3x30x40"):
        tools.convert(root, tmp_path / "db", check_size=True)
    (listing := root / "list").write_text("gone.png 1")
    with pytest.raises(SourceError, match="are not there"):
        tools.convert(root, tmp_path / "db", listing)
    assert list(tmp_path.iterdir()) == [root]
    with pytest.raises(SourceError, match="already exists"):
        tools.convert(root, listing)
    assert listing.read_text() == "gone.png 1"


def test_a_format_that_cannot_hold_the_images_is_refused(root, tmp_path):
    with pytest.raises(ConfigError, match="not one of"):
        tools.convert(root, tmp_path / "db", encode_type="ras")
    with pytest.raises(SourceError, match="cannot be stored as pgm"):
        tools.convert(root, tmp_path / "db", encode_type="pgm")


def test_list_files_as_people_save_them(tmp_path):
    path = tmp_path / "list"
    path.write_bytes("\ufeffa b.jpg 1\r\n\r\né.jpg\t-2 \r\n  c 3.jpg   4".encode())
    names, labels, _ = read_list(path)
    assert (names, labels.tolist()) == (["a b.jpg", "é.jpg", "c 3.jpg"], [1, -2, 4])
    for line in ("b.jpg", "b.jpg cat", "b.jpg 1.5", "b.jpg 9999999999"):
        path.write_text(f"a.jpg 1\n\n{line}\n")
        with pytest.raises(SourceError, match="list:3: "):
            read_list(path)


def test_the_mean_of_floats_and_of_mixed_sizes(tmp_path, jpeg_database):
    images = np.random.default_rng(0).normal(0, 1, (9, 2, 3, 4)).astype(np.float32)
    assert np.allclose(tools.compute_mean(raw_lmdb(tmp_path, images)), images.mean(0), atol=1e-6)
    transform = Transform(resize=8, force_color=True)
    expected = stream(jpeg_database, 24, transform)[0].mean(0)
    assert np.allclose(tools.compute_mean(jpeg_database, transform), expected)
