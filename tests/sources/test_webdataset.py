import bz2
import gzip
import json
import lzma
import os
import resource
import tarfile

import numpy as np
import pytest
import webdataset

from prefetch import ConfigError, DataLayer, SourceError, open_source
from tests.sources.writers import npy, shard, tar, write
from tests.support import save_image

PNG = save_image(np.zeros((4, 4, 3), np.uint8), "PNG")


def plain(samples):
    dropped = ("__url__", "__local_path__")
    return [{name: value for name, value in s.items() if name not in dropped} for s in samples]


def theirs(path, **options):
    return webdataset.WebDataset(str(path), shardshuffle=False, **options)


def everything(source, **settings):
    with DataLayer(source, 64, phase="TEST", **settings) as layer:
        return next(iter(layer))


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
@pytest.mark.parametrize("seed", range(5))
def test_members_are_grouped_as_webdataset_groups_them(tmp_path, tar_format, seed):
    rng, members = np.random.default_rng(seed), []
    folders = ["", "./", "v1.0/", "é ü/", "long/" * 28, "__meta__/"]
    for number in range(40):
        key = f"{rng.choice(folders)}{number}"
        for suffix in rng.choice(
            [".cls", ".JPG", ".a.b", ".txt", ""], rng.integers(1, 5), replace=False
        ):
            members.append((key + suffix, rng.bytes(rng.choice([0, 1, 511, 512, 700]))))
        special = tarfile.TarInfo(f"{key}.link")
        special.type, special.linkname = rng.choice([tarfile.DIRTYPE, tarfile.SYMTYPE]).item(), "x"
        members.append((special, b""))
    path = write(tmp_path / "a.tar", tar(members, tar_format))
    assert plain(open_source(path, label=False)) == plain(theirs(path))


def test_hidden_members_split_no_sample_and_a_doubled_one_is_a_bad_record(tmp_path):
    names = [
        "d/a.cls",
        "d/._a.png",
        "d/a.png",
        "b.cls",
        "b.png",
        "b.png",
        "c.png",
        "e.cls",
        "e.png",
    ]
    path = write(tmp_path / "a.tar", tar((n, b"3" if n.endswith("cls") else PNG) for n in names))
    errors = []
    assert everything(path, on_error=errors.append).keys == ["d/a", "e"]
    assert [error.index for error in errors] == [1, 2]
    assert "b.png twice" in errors[0].cause
    assert "no member .cls" in errors[1].cause


def test_every_way_to_name_shards_and_to_compress_them(tmp_path):
    for n, pack in enumerate([bytes, gzip.compress, bz2.compress, lzma.compress]):
        write(tmp_path / f"s-{n:03d}.tar", pack(shard([PNG] * 2, [2 * n, 2 * n + 1], 2 * n, "png")))
    write(tmp_path / "s-000.json", b"{}")
    write(tmp_path / "._s-000.tar", b"junk")
    for source in (
        f"{tmp_path}/s-{{000..003}}.tar",
        f"{tmp_path}/s-000.tar::{tmp_path}/s-00{{1,2,3}}.tar",
        f"file://{tmp_path}/s-*",
        sorted(tmp_path.glob("s-*.tar")),
        tmp_path,
    ):
        assert everything(source).label.tolist() == list(range(8))
    with pytest.raises(SourceError, match=r"s-004\.tar: no such file"):
        open_source(f"{tmp_path}/s-{{000..004}}.tar")
    with pytest.raises(SourceError, match="nothing matches"):
        open_source(f"{tmp_path}/t-*.tar")


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    assert (
        len(open_source(write(tmp_path / "a.tar", shard([PNG], [0]) + shard([PNG], [1], 1)))) == 2
    )


def test_selecting_and_renaming_members(tmp_path):
    names = [f"{n}{end}" for n in range(3) for end in ("_in.png", "_label.txt", "_junk.bin")]
    path = write(
        tmp_path / "a.tar", tar((n, n[:1].encode() if "label" in n else PNG) for n in names)
    )
    ours = {
        "rename_files": {"_in.png": ".png", "_label.txt": ".cls"},
        "select_files": "*.png;*.cls",
    }
    hooks = {
        "rename_files": lambda name: name.replace("_in", "").replace("_label.txt", ".cls"),
        "select_files": lambda name: not name.endswith("bin"),
    }
    for options in (ours, hooks):
        assert plain(open_source(path, **options)) == plain(theirs(path, **hooks))
        assert everything(path, **options).label.tolist() == [0, 1, 2]


def test_any_member_can_be_the_image_the_label_or_a_field(tmp_path):
    members = []
    for n in range(3):
        meta = json.dumps({"label": n, "kind": "ab"[n % 2], "size": {"w": n / 2}}).encode()
        mask = gzip.compress(save_image(np.full((2, 2), n, np.uint8), "PNG"))
        parts = {
            "png": PNG,
            "json": meta,
            "seg.png.gz": mask,
            "v.npy": npy(np.ones(2) * n),
            "txt": "é".encode(),
        }
        members += [(f"{n}.{name}", data) for name, data in parts.items()]
    path = write(tmp_path / "a.tar", tar(members))
    assert everything(path).label.tolist() == [0, 1, 2]
    batch = everything(path, image="seg.png.gz", label="v.npy", fields=["txt", "json.size.w"])
    assert (batch.data[:, 0, 0, 0].tolist(), batch.label[:, 1].tolist()) == ([0, 1, 2], [0, 1, 2])
    assert (batch.txt, batch["json.size.w"].tolist()) == (["é"] * 3, [0, 0.5, 1])
    assert everything(path, label="json.kind", classes=["b", "a"]).label.tolist() == [1, 0, 1]
    assert everything(path, label=lambda sample: int(sample["__key__"]) * 2).label.tolist() == [
        0,
        2,
        4,
    ]
    with pytest.raises(ConfigError, match="labels must be numbers"):
        open_source(path, label="json.kind")


def test_selecting_by_metadata_reads_no_image(tmp_path, monkeypatch):
    members = [
        (f"{n}.{k}", v) for n in range(6) for k, v in (("jpg", bytes(9000)), ("json", b"%d" % n))
    ]
    source = open_source(write(tmp_path / "a.tar", tar(members)))
    monkeypatch.setenv("PREFETCH_MAX_RECORD_BYTES", "5000")
    assert source.decode().select(lambda sample: sample["json"] % 2).indices.tolist() == [1, 3, 5]


def test_real_files_decode_as_in_webdataset(shared):
    for name in ("formats/webdataset/compressed.tar", "formats/webdataset/mpdata.tar"):
        assert plain(open_source(shared / name).decode()) == plain(theirs(shared / name).decode())
    path = shared / "formats/webdataset/sample.tgz"
    for form in ("l8", "rgb8", "rgba8", "rgb", "pil"):
        ours, other = (
            x.decode(form).to_tuple("png;jpg cls") for x in (open_source(path), theirs(path))
        )
        for (image, label), (expected, wanted) in zip(ours, other, strict=True):
            assert (type(image), label) == (type(expected), wanted)
            assert np.array_equal(image, expected)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_more_shards_than_descriptors(tmp_path, pack):
    for n in range(600):
        write(tmp_path / f"{n:04d}.tar", pack(shard([PNG] * 2, [2 * n, 2 * n + 1], 2 * n, "png")))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 150, limits[1]))  # noqa: PTH208
    try:
        with DataLayer(tmp_path, 600) as layer:
            assert sorted(label for batch in layer for label in batch.label) == list(range(1200))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_index_is_made_once_and_again_after_a_change(tmp_path, monkeypatch):
    path = write(tmp_path / "a.tar", shard([PNG] * 1000, [1] * 1000))
    old = open_source(path)
    with monkeypatch.context() as patch:
        patch.delattr("prefetch.sources.formats.tar.members")
        assert len(open_source(path)) == 1000
    write(path, shard([PNG] * 1000, [2] * 1000))
    os.utime(path, (1, 1))
    assert everything(path).label[0] == 2
    with pytest.raises(SourceError, match="changed since it was opened"):
        old[0]
