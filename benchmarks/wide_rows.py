"""The rows of the wide benchmark, and the datasets that they read."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


class Row(NamedTuple):
    data: str  # a folder of classes, or an array of (count, height, width, channels)
    geometry: str = "train"  # "train" and "val" are the ImageNet recipes; "crop" pads and mirrors
    side: int = 224
    batch: int = 64
    dtype: str = "float32"
    layout: str = "NCHW"
    augment: str = ""
    interface: str = "python"
    mean_file: bool = False  # peers subtract a value for each channel all the same
    patience: int = 1  # how many times longer to measure


AUGMENTATIONS = {
    "vertical flip": {"vertical_flip_prob": 0.5},
    "colour jitter": {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    "grayscale": {"grayscale_prob": 1},
    "blur": {"blur_prob": 1},
    "solarise": {"solarize_prob": 1},
    "rotation": {"rotate": 30, "augment_interpolation": "bilinear"},
    "RandAugment": {"rand_augment": 2, "augment_interpolation": "bilinear"},
    "TrivialAugment": {"trivial_augment": True, "augment_interpolation": "bilinear"},
    "erasing": {"erase_prob": 1},
    "MixUp": {"mixup_alpha": 0.2, "num_classes": 1000},
    "CutMix": {"cutmix_alpha": 1, "num_classes": 1000},
    "two views": {"views": 2},
}
ROWS = {
    "28x28 grey": Row("mnist.npy", "none", 28, 128),
    **{f"32x32 raw, batch {n}": Row("small.npy", "crop", 32, n) for n in (1, 16, 4096)},
    "64x64 floats": Row("floats.npy", "crop", 64),
    "32x32 PNG": Row("png32", "crop", 32, 256),
    "64x64 JPEG": Row("jpeg64", "crop", 64, 256),
    **{f"photographs, batch {n}": Row("../folder", batch=n) for n in (1, 512)},
    "photographs to 384": Row("../folder", side=384),
    "photographs, validation": Row("../folder", "val"),
    "PNG photographs": Row("png"),
    "WebP photographs": Row("webp"),
    "progressive JPEG": Row("progressive"),
    "12 megapixels": Row("camera", batch=4, patience=3),
    "12 megapixels, validation": Row("camera", "val", batch=4, patience=3),
    **{
        f"128x128 raw, {d}": Row("raw128.npy", "crop", 128, dtype=d)
        for d in ("float16", "bfloat16", "uint8")
    },
    "128x128 raw, mean file": Row("raw128.npy", "crop", 128, mean_file=True),
    "128x128 raw, NHWC": Row("raw128.npy", "crop", 128, layout="NHWC"),
    **{
        f"128x128 raw, {i}": Row("raw128.npy", "crop", 128, interface=i)
        for i in ("prototxt", "torch")
    },
    **{f"photographs, {name}": Row("../folder", augment=name) for name in AUGMENTATIONS},
}


def write_datasets(data):
    """Make the datasets in DATA/wide from those that are in DATA."""
    import lmdb
    from PIL import Image

    root = Path(data, "wide")
    if (root / "done").exists():
        return
    root.mkdir(exist_ok=True)
    with lmdb.open(f"{data}/small_lmdb", readonly=True, lock=False) as env, env.begin() as txn:
        records = list(txn.cursor().iternext(keys=False))
    with lmdb.open(f"{root}/million_lmdb", map_size=1 << 33) as env, env.begin(write=True) as txn:
        pairs = ((b"%08d" % n, records[n % len(records)]) for n in range(1_000_000))
        txn.cursor().putmulti(pairs, append=True)
    paths = sorted(Path(data, "folder").glob("*/*.jpg"), key=lambda path: path.name)[:200]
    photos = [Image.open(path).convert("RGB") for path in paths]

    def array(side, count):
        return np.resize(
            np.stack([photo.resize((side, side)) for photo in photos]), (count, side, side, 3)
        )

    np.save(root / "mnist.npy", array(28, 60_000)[..., :1])
    np.save(root / "small.npy", array(32, 50_000))
    np.save(root / "floats.npy", array(64, 4000).astype(np.float32))
    np.save(root / "raw128.npy", array(128, 4000))
    for name, size, count, copies, suffix, options in [
        ("png32", (32, 32), 200, 25, "png", {}),
        ("jpeg64", (64, 64), 200, 25, "jpg", {"quality": 90}),
        ("png", None, 100, 4, "png", {}),
        ("webp", None, 100, 4, "webp", {"quality": 90}),
        ("progressive", None, 100, 4, "jpg", {"quality": 90, "progressive": True}),
        ("camera", (4000, 3000), 8, 2, "jpg", {"quality": 92}),
    ]:
        (root / name / "class").mkdir(parents=True, exist_ok=True)
        for number, photo in enumerate(photos[:count]):
            picture = photo.resize(size) if size else photo
            if name == "camera":  # enlarging leaves no detail, so add a sensor's noise
                noise = np.random.default_rng(number).normal(0, 3, (3000, 4000, 1))
                picture = Image.fromarray((np.asarray(picture) + noise).clip(0, 255).astype("u1"))
            first = root / name / f"class/{number}-0.{suffix}"
            picture.save(first, **options)
            for copy in range(1, copies):
                first.with_name(f"{number}-{copy}.{suffix}").write_bytes(first.read_bytes())
    (root / "done").touch()
