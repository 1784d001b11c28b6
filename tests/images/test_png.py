import struct
import zlib

import numpy as np
import pytest

from prefetch import RecordError, Transform
from prefetch.images import other_formats
from tests.support import Memory, pillow, stream


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def random_png(rng, alter=bytes):
    """Any bytes are valid under any filter, and small ones make the predictor's choice close."""
    (height, width), (colours, samples) = (
        rng.integers(9, 40, 2),
        [(0, 1), (2, 3), (6, 4)][rng.integers(3)],
    )
    rows = rng.integers(
        *[(0, 256), (-2, 3)][rng.integers(2)], (height, 1 + width * samples)
    ).astype("u1")
    rows[:, 0] = rng.integers(0, 5, height)
    packed, cut = zlib.compress(alter(rows.tobytes())), rng.integers(200)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colours, 0, 0, 0))
    chunks = [
        header,
        chunk(b"tEXt", b"a\0b"),
        chunk(b"IDAT", packed[:cut]),
        chunk(b"IDAT", packed[cut:]),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks) + chunk(b"IEND", b"")


def test_every_filter_and_window_gives_pillows_pixels(monkeypatch):
    monkeypatch.delattr(other_formats, "decode")
    rng = np.random.default_rng(0)
    files = [random_png(rng) for _ in range(300)]
    arrays = [np.asarray(pillow(data)).transpose(2, 0, 1)[::-1].copy() for data in files]
    for transform in (
        Transform(crop_size=9, force_color=True),
        Transform(resize=33, force_color=True),
    ):
        assert np.array_equal(
            stream(Memory(files), 300, transform)[0], stream(Memory(arrays), 300, transform)[0]
        )


@pytest.mark.parametrize(
    "alter", [lambda rows: rows[:-1], lambda rows: rows[: len(rows) // 2].ljust(len(rows), b"\x09")]
)
def test_damage_below_the_window_is_still_an_error(alter):
    rng = np.random.default_rng(1)
    with pytest.raises(RecordError, match="damaged"):
        stream(
            Memory([random_png(rng), random_png(rng, alter)]),
            2,
            Transform(crop_size=1, force_color=True),
            phase="TEST",
        )
