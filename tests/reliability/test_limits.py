import bz2
import gzip
import json
import struct
import zlib

import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, PrefetchError, open_source
from tests.sources import writers
from tests.sources.writers import write
from tests.support import photo, run_python, save_image

UNDER_A_CAP = """
import json, resource, sys, time, numpy, psutil, prefetch
from prefetch import DataLayer
def attempt(source):
    try:
        if source.endswith(".prototxt"):
            DataLayer.from_prototxt(source)
        DataLayer(source, 1, labels=False).forward()
    except prefetch.PrefetchError as error:
        return str(error)
found = []
for source in json.loads(sys.argv[1]):
    cap = psutil.Process().memory_info().data + (700 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, -1))
    found.append(attempt(source))
print(json.dumps(found))
"""


def claiming(kind, side):
    data = bytearray(save_image(photo(np.random.default_rng(0), 16, 16), kind))
    if kind == "JPEG":
        at = data.index(b"\xff\xc0") + 5
        data[at : at + 4] = struct.pack(">HH", side, side)
    elif kind == "PNG":
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    else:
        data[18:26] = struct.pack("<ii", side, side)
    return bytes(data)


def sparse(path, start, size, end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.seek(len(start) + size)
        file.write(end)
    return path


def test_each_claim_is_refused_by_name_under_a_memory_cap(tmp_path):
    length, zeros = struct.pack("<Q", 3 << 30), bz2.compress(bytes(16 << 20))
    aliases = "a0: &a0 [x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)
    )
    cases = {
        **{
            write(tmp_path / f"{kind}/a.jpg", claiming(kind, 65000)).parent: "PREFETCH_MAX_PIXELS"
            for kind in ("JPEG", "PNG", "BMP")
        },
        write(tmp_path / "lying", length + writers.masked(length) + bytes(99)): "cut short",
        sparse(
            tmp_path / "huge", length + writers.masked(length), 3 << 30, bytes(4)
        ): "MAX_RECORD_BYTES",
        write(
            tmp_path / "bomb.tar.bz2", bz2.compress(writers.shard([b"x"], [1])) + zeros * 999
        ): "MAX_EXPANSION",
        write(
            tmp_path / "member.tar",
            writers.tar([("a.png.gz", gzip.compress(bytes(16 << 20)) * 99)]),
        ): "MAX_EXPANSION",
        write(
            tmp_path / "a.npy",
            writers.npy(np.zeros((9, 9, 9))).replace(b"9, 9, 9), }  ", b"9999999999,),}"[:13]),
        ): "header",
        "s-{0..9999999999}.tar": "PREFETCH_MAX_SHARDS",
        "{a,b}" * 40: "PREFETCH_MAX_SHARDS",
        "{0..999}{0..999}{0..999}": "PREFETCH_MAX_SHARDS",
        write(tmp_path / "deep.prototxt", b"a {" * 1_000_000): "PREFETCH_MAX_NESTING",
        write(tmp_path / "laughs.yaml", aliases.encode()): "aliases",
        write(tmp_path / "deep.json", b"[" * 1_000_000): "not JSON",
    }
    result = run_python(UNDER_A_CAP, json.dumps(list(map(str, cases))))
    assert result.returncode == 0, result.stderr
    for expected, message in zip(cases.values(), json.loads(result.stdout), strict=True):
        assert expected in message


def test_limits_can_be_changed(tmp_path, monkeypatch, jpegs):
    write(tmp_path / "a/1.jpg", jpegs[0])
    for variable, source in [
        ("PIXELS", tmp_path),
        ("RECORD_BYTES", tmp_path),
        ("SHARDS", f"{tmp_path}{{,,}}"),
    ]:
        monkeypatch.setenv(f"PREFETCH_MAX_{variable}", "2")
        with pytest.raises(PrefetchError, match=f"limit of 2 .*{variable}"):
            DataLayer(source, 1)
        monkeypatch.setenv(f"PREFETCH_MAX_{variable}", "1000000000")
        DataLayer(source, 1).close()
    monkeypatch.setenv("PREFETCH_MAX_SHARDS", "many")
    with pytest.raises(ConfigError, match="must be a number of shards"):
        open_source("{1..2}")
