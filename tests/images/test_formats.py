import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from prefetch import DataLayer, RecordError, SourceError, Transform
from tests.support import Memory, decoded, difference, photo, pillow, save_image, stream

PICTURE = Image.fromarray(photo(np.random.default_rng(0), 70, 90))
CASES = [
    ("JPEG", "L", {}), ("JPEG", "CMYK", {}), ("JPEG", "RGB", {"progressive": True}),
    ("JPEG", "RGB", {"keep_rgb": True}), ("PNG", "1", {}), ("PNG", "L", {}), ("PNG", "LA", {}),
    ("PNG", "P", {}), ("PNG", "P", {"transparency": 3}), ("PNG", "RGBA", {}), ("WEBP", "RGB", {}),
    ("WEBP", "RGBA", {"lossless": True}), ("BMP", "RGB", {}), ("BMP", "P", {}), ("PPM", "RGB", {}),
    ("TIFF", "RGB", {}), ("TIFF", "L", {"compression": "tiff_lzw"}), ("TIFF", "CMYK", {}),
    ("TIFF", "RGBA", {}), ("GIF", "P", {}),
]  # fmt: skip


def saved(kind, mode, options):
    picture = PICTURE.convert(mode)
    if "A" in mode:
        picture.putalpha(128)
    return save_image(picture, kind, **options)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_ordinary_image_gives_the_channels_asked_for(case):
    data = saved(*case)
    assert difference(decoded(data), pillow(data)).max() <= 2
    assert difference(decoded(data, force_gray=True)[..., 0], pillow(data, "L")).mean() < 1.5


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_truncated_image_is_an_error(case):
    data = saved(*case)
    for size in (20, len(data) // 2, len(data) * 9 // 10):
        with DataLayer(Memory([data, data[:size]]), 2, Transform(force_color=True)) as layer:
            with pytest.raises(RecordError) as caught:
                layer.forward()
            assert caught.value.index == 1


@pytest.mark.parametrize(
    "case", [("PNG", "RGB", {}), ("TIFF", "RGB", {"compression": "tiff_lzw"})], ids=str
)
def test_damage_in_the_middle_is_an_error(case):
    data = saved(*case)
    with pytest.raises(RecordError):
        decoded(data[:3000] + bytes(200) + data[3200:])


def test_real_files(shared):
    for path in sorted((shared / "formats/images").iterdir()):
        picture = Image.open(path)
        if picture.mode.startswith("I"):  # Pillow clips 16 bits, where we keep the high byte
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        assert difference(decoded(path.read_bytes()), picture.convert("RGB")).max() <= 2, path.name


def test_sixteen_bits_keep_their_high_byte():
    assert (
        decoded(save_image(np.full((4, 4), 40000, np.uint16), "PNG")).tolist()
        == [[[156] * 3] * 4] * 4
    )


@pytest.mark.parametrize(
    ("kind", "mode", "channels"),
    [
        ("JPEG", "L", 1),
        ("JPEG", "CMYK", 3),
        ("PNG", "L", 1),
        ("PNG", "P", 3),
        ("PNG", "RGBA", 4),
        ("WEBP", "RGBA", 4),
        ("BMP", "L", 1),
    ],
)
def test_a_bare_transform_gives_the_stored_channels_in_bgr(kind, mode, channels):
    data = saved(kind, mode, {})
    sample = stream(Memory([data]), 1)[0][0]
    assert len(sample) == channels
    assert difference(sample[0], np.asarray(pillow(data))[..., 2]).max() <= 2


def test_grey_among_colour_needs_colour_to_be_asked_for(jpegs):
    with pytest.raises(RecordError, match=r"record 23.*force_color"):
        stream(Memory(jpegs), 24, Transform(crop_size=8))
    assert stream(Memory(jpegs), 24, Transform(crop_size=8, mean_value=[1, 2, 3]))[0].shape[1] == 3


def oriented(picture, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return save_image(picture, kind, exif=exif, **({"lossless": True} if kind == "WEBP" else {}))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_is_ignored_unless_asked_for_on_every_path(kind, orientation):
    picture = Image.fromarray(photo(np.random.default_rng(0), 150, 202))
    data = oriented(picture, kind, orientation)
    if kind != "TIFF":  # where orientation is part of the format, and always applies
        assert np.array_equal(decoded(data), pillow(oriented(picture, kind, 1)))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(decoded(data, apply_exif=True), upright)
    transform = Transform(random_resized_crop=20, apply_exif=True)
    expected = stream(Memory([save_image(upright, "PNG")]), 1, transform, steps=9)[0]
    for cache in (False, True):
        assert np.array_equal(
            stream(Memory([data]), 1, transform, steps=9, cache=cache)[0], expected
        )


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_with_decoder_scaling_on_an_odd_size(orientation):
    data = oriented(
        Image.fromarray(photo(np.random.default_rng(0), 1401, 1601)), "JPEG", orientation
    )
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).resize(
        (96, 96), Image.BILINEAR
    )
    assert 0.05 < difference(decoded(data, apply_exif=True, resize=96), expected).mean() < 0.5


def test_real_exif_files(shared):
    for path in sorted((shared / "formats/exif").iterdir()):
        upright = ImageOps.exif_transpose(Image.open(path))
        assert np.array_equal(decoded(path.read_bytes(), apply_exif=True), upright)


def test_a_header_that_claims_gigapixels_is_refused_unread(jpegs):
    header = b"IHDR" + struct.pack(">IIBBBBB", 90_000, 90_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header))
    at = jpegs[0].index(b"\xff\xc0") + 5
    for data in (png, jpegs[0][:at] + b"\xff\x00\xff\x00" + jpegs[0][at + 4 :]):
        with pytest.raises(SourceError, match="limit"):
            decoded(data)
