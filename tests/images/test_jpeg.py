"""Windowed decoding against libjpeg-turbo's whole decode, and what counts as damage."""

import cv2
import numpy as np
import pytest
import simplejpeg

from prefetch import DataLayer, RecordError, recipes
from prefetch.images.decode import Decoder, whole_windows
from prefetch.images.probe import probe
from prefetch.sources import Images
from tests.support import Memory, decoded, photo, pillow, save_image

SAMPLINGS = {"444": 0x111111, "422": 0x211111, "420": 0x221111, "440": 0x121111, "411": 0x411111}


def encode(pixels, sampling="420", quality=90, optimise=False, restart=0):
    settings = {
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: SAMPLINGS[sampling],
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_OPTIMIZE: optimise,
        cv2.IMWRITE_JPEG_RST_INTERVAL: restart,
    }
    return cv2.imencode(".jpg", pixels, [int(n) for pair in settings.items() for n in pair])[
        1
    ].tobytes()


def random_jpeg(rng):
    pixels = photo(rng, *rng.integers(1, rng.choice([40, 330, 330]), 2))
    if rng.random() < 0.2:  # noise gives long codes, and a flat picture tables with few of them
        pixels = (
            rng.integers(0, 256, pixels.shape, np.uint8)
            if rng.random() < 0.5
            else pixels // 64 + 99
        )
    if rng.random() < 0.15:
        pixels = pixels[..., 0]
    quality, restart = rng.choice([5, 50, 75, 96, 100]), rng.choice([0, 0, 0, 1, 3, 17])
    return encode(pixels, rng.choice(list(SAMPLINGS)), quality, rng.integers(2), restart)


def check_windows(data, rng, count):
    """Compare random windows with the whole decode, and return how many were served by a cut."""
    decoder, cuts = Decoder(), 0
    for _ in range(count):
        shrink, channels = rng.choice([1, 1, 1, 2, 4, 8]), rng.choice([1, 3, 3])
        images = Images.blank(1)
        images.put_file(0, data)
        probe(images, apply_exif=False)
        size = [int(images.rows[side][0]) for side in ("height", "width")]
        shrink = shrink if min(size) >= 64 else 1
        size = [-(-side // shrink) for side in size]
        whole = simplejpeg.decode_jpeg(
            data, "BGR" if channels == 3 else "GRAY", False, False, *size
        )
        (top, bottom), (left, right) = (
            np.sort(rng.choice(side + 1, 2, replace=False)) for side in size
        )
        windows = whole_windows(images, channels)
        windows[0] = (top, left, bottom - top, right - left, channels, shrink)
        decoder.decode(images, windows, np.zeros(1, np.int64))
        assert not images.failures
        part, y, x = (
            images.pixels(0).transpose(1, 2, 0),
            images.rows["top"][0],
            images.rows["left"][0],
        )
        assert np.array_equal(
            part[top - y : bottom - y, left - x : right - x], whole[top:bottom, left:right]
        )
        cuts += part.size < whole.size
    return cuts


def test_windows_equal_the_whole_decode():
    rng = np.random.default_rng(0)
    assert sum(check_windows(random_jpeg(rng), rng, 10) for _ in range(500)) > 2500


def test_windows_of_photographs_equal_the_whole_decode(shared):
    rng = np.random.default_rng(0)
    assert (
        sum(check_windows(p.read_bytes(), rng, 3) for p in sorted((shared / "photos").iterdir()))
        > 560
    )


@pytest.fixture(scope="module")
def picture():
    return photo(np.random.default_rng(0), 160, 200)


def before(data, marker, stray, last=False):
    at = (data.rindex if last else data.index)(bytes([0xFF, marker]))
    return data[:at] + stray + data[at:]


def with_zeroed_scan_parameters(data):
    end = data.index(b"\xff\xda") + 14
    return data[: end - 3] + bytes(3) + data[end:]


ODDITIES = {
    "stray bytes before a table": lambda data: before(data, 0xDB, b"\x00junk"),
    "stray bytes before the scan": lambda data: before(data, 0xDA, b"\x01\x02"),
    "fill bytes": lambda data: before(
        before(data, 0xC4, b"\xff\xff"), 0xD9, b"\xff\xff", last=True
    ),
    "stray bytes before the end": lambda data: before(
        data, 0xD9, b"stray bytes, 24 of them.", last=True
    ),
    "padding before the end": lambda data: before(data, 0xD9, bytes(3000), last=True),
    "a trailer": lambda data: data + b"\xff\xd8 a thumbnail, say" * 50,
    "an unknown JFIF version": lambda data: data[:11] + b"\x07" + data[12:],
    "a broken colour profile": lambda data: before(
        data, 0xDB, b"\xff\xe2\x00\x12ICC_PROFILE\0\x09\x01ab"
    ),
}


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize("progressive", [False, True])
def test_a_harmless_oddity_changes_nothing(picture, oddity, progressive, capfd):
    clean = save_image(picture, progressive=progressive)
    odd, expected = ODDITIES[oddity](clean), np.asarray(pillow(clean))
    assert np.array_equal(decoded(odd), expected)
    assert np.array_equal(decoded(odd, crop_size=40), expected[60:100, 80:120])
    assert capfd.readouterr().err == ""


def test_oddities_of_one_kind_of_jpeg(picture):
    baseline, progressive = save_image(picture), save_image(picture, progressive=True)
    restarting = encode(picture, restart=5)
    for clean, odd in [
        (baseline, baseline[:-2]),
        (baseline, with_zeroed_scan_parameters(baseline)),
        (progressive, before(progressive, 0xC4, b"twenty stray bytes..", last=True)),
        (restarting, before(restarting, 0xD3, bytes(20), last=True)),
    ]:
        expected = np.asarray(pillow(clean))
        assert np.array_equal(decoded(odd), expected)
        assert np.array_equal(decoded(odd, crop_size=40), expected[60:100, 80:120])


def failures(files, recipe, **settings):
    errors = []
    with DataLayer(
        Memory(files, "fingerprint"), 50, recipe, on_error=errors.append, **settings
    ) as layer:
        data = np.concatenate([batch.data for batch in layer])
    return [error.index for error in errors], data.tobytes()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_truncated_jpeg_is_an_error_wherever_the_crop_falls(picture, progressive):
    data = save_image(picture, progressive=progressive)
    cuts = [data[:size] for size in (*range(2, len(data) - 3, 97), len(data) - 4)]
    files = [data, *cuts, *(cut + b"\xff\xd9" for cut in cuts if not progressive)]
    assert failures(files, recipes.imagenet_val(16, resize=160))[0] == list(range(1, len(files)))
    with (
        DataLayer(Memory(files[::20]), 2, phase="TEST") as layer,
        pytest.raises(RecordError, match="JPEG"),
    ):
        layer.forward()


def damaged_copies(rng, data, count):
    for _ in range(count):
        copy, size = bytearray(data), int(rng.choice([1, 1, 4, 60]))
        at = rng.integers(2, rng.choice([650, len(data) - size]))
        copy[at : at + size] = rng.bytes(size) if rng.random() < 0.8 else b""
        yield bytes(copy)


def test_damage_that_libjpeg_notices_in_a_scan_is_always_an_error(picture):
    rng, data = np.random.default_rng(0), save_image(picture, quality=95)
    # Damage to the very last block cannot be told from stray bytes after it.
    files = [
        c for c in damaged_copies(rng, data, 900) if c[:700] + c[-150:] == data[:700] + data[-150:]
    ]
    noticed = set()
    for number, copy in enumerate(files, 1):
        try:
            simplejpeg.decode_jpeg(copy)
        except ValueError:
            noticed.add(number)
    refused = set(failures([data, *files], recipes.imagenet_val(16, resize=160))[0])
    assert len(noticed) > 50
    assert refused > noticed  # the walk also finds runs that overflow their block


def test_which_records_fail_does_not_depend_on_window_index_or_cache(picture):
    rng = np.random.default_rng(1)
    originals = [encode(picture, quality=95), encode(picture, "444", optimise=True, restart=7)]
    files = [*originals, *(copy for data in originals for copy in damaged_copies(rng, data, 400))]
    files = [data for data in files if max(size_in_header(data)) < 2000]
    recipe = recipes.imagenet_val(16, resize=160)
    expected = failures(files, recipe, seek_index=False)
    assert 100 < len(expected[0]) < len(files) - 100
    for settings in ({}, {}, {"cache": True}):
        assert failures(files, recipe, **settings) == expected
    assert failures(files, recipes.imagenet_val(160, resize=160))[0] == expected[0]


def size_in_header(data):
    images = Images.blank(1)
    images.put_file(0, data)
    probe(images, apply_exif=False)
    return images.rows["height"][0], images.rows["width"][0]


def test_sampling_factors_that_turbojpeg_cannot_name(picture):
    # Twelve MCUs of 4x1 blocks are also twelve MCUs of 1x4, in a picture of another size.
    data = bytearray(encode(picture[:48, :48], "411"))
    at = data.index(b"\xff\xc0")
    data[at + 11] = 0x14
    data[at + 5 : at + 9] = (192).to_bytes(2, "big") + (16).to_bytes(2, "big")
    expected = np.asarray(pillow(bytes(data)))
    assert np.array_equal(decoded(bytes(data)), expected)
    assert np.array_equal(decoded(bytes(data), crop_size=8), expected[92:100, 4:12])
