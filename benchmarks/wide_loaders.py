"""One loader on the rows of the wide benchmark, in that loader's own environment.

    python benchmarks/wide_loaders.py prefetch|dali|pytorch|tfdata DATA/wide

It reads lines of a row's name, a tab and some seconds, and answers each with images/s: 0 if the
loader cannot do that row. All loaders have two threads or workers.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from wide_rows import AUGMENTATIONS, MEAN, ROWS, STD

PAD = 4


def statistics(row, path):
    channels = np.load(path, mmap_mode="r").shape[3] if path.suffix else 3
    return (
        ([0.0] * channels, [1.0] * channels)
        if row.dtype == "uint8"
        else (MEAN[:channels], STD[:channels])
    )


def files_in(path):
    return sorted(str(file) for file in path.glob("*/*"))


def prefetch(row, path):
    from prefetch import DataLayer, Transform, tools

    geometry = {
        "train": {"random_resized_crop": row.side, "mirror": True},
        "val": {"resize_shorter": 256, "crop_size": row.side},
        "crop": {"pad": PAD, "crop_size": row.side, "mirror": True},
    }.get(row.geometry, {})
    fields = {**geometry, **AUGMENTATIONS.get(row.augment, {})}
    if row.dtype != "uint8":
        fields["mean_value"], fields["std_value"] = statistics(row, path)
    if row.mean_file:
        del fields["mean_value"]
        fields["mean_file"] = path.with_suffix(".binaryproto")
        tools.save_mean(tools.compute_mean(path), fields["mean_file"])
    settings = {"dtype": row.dtype, "layout": row.layout, "threads": 2}
    settings["phase"] = "TEST" if row.geometry == "val" else "TRAIN"
    if row.interface == "prototxt":
        text = " ".join(f"{name}: {value}" for name, value in fields.items())
        data = f'source: "{path}" batch_size: {row.batch} shuffle: true'
        with tempfile.NamedTemporaryFile("w") as file:
            print(
                f'type: "Data" data_param {{ {data} }} transform_param {{ {text} }}',
                file=file,
                flush=True,
            )
            layer = DataLayer.from_prototxt(file.name, **settings)
    elif row.interface == "torch":
        from prefetch.torch import Loader

        layer = Loader(path, row.batch, Transform(**fields), **settings)
    else:
        layer = DataLayer(path, row.batch, Transform(**fields), **settings)
    with layer:
        if row.geometry in ("train", "val"):  # later epochs are what is timed
            list(map(len, (batch.index for batch in layer)))
        while True:
            yield layer.forward()


def dali(row, path):
    from nvidia.dali import fn, math, pipeline_def, types

    def rand(low, high):
        return fn.random.uniform(range=(low, high))

    steps = {
        "": lambda x: x,
        "vertical flip": lambda x: fn.flip(x, horizontal=0, vertical=fn.random.coin_flip()),
        "colour jitter": lambda x: fn.color_twist(
            x,
            brightness=rand(0.6, 1.4),
            contrast=rand(0.6, 1.4),
            saturation=rand(0.6, 1.4),
            hue=rand(-36, 36),
        ),
        "grayscale": lambda x: fn.saturation(x, saturation=0),
        "blur": lambda x: fn.gaussian_blur(x, sigma=rand(0.1, 2)),
        "solarise": lambda x: fn.lookup_table(
            x, keys=list(range(256)), values=[*range(128), *range(127, -1, -1)], dtype=types.UINT8
        ),
        "rotation": lambda x: fn.rotate(x, angle=rand(-30, 30), keep_size=True, fill_value=0),
        "erasing": lambda x: fn.erase(x, anchor=(40, 40), shape=(90, 90), axis_names="HW"),
        "two views": None,
    }
    policy = row.augment in ("RandAugment", "TrivialAugment")
    if policy:
        from nvidia.dali.auto_aug import rand_augment, trivial_augment

        steps["RandAugment"] = lambda x: rand_augment.rand_augment(x, n=2, m=9)
        steps["TrivialAugment"] = trivial_augment.trivial_augment_wide
    if row.dtype == "bfloat16" or row.augment not in steps:
        return
    mean, std = statistics(row, path)
    pixels, rng, side = np.load(path) if path.suffix else None, np.random.default_rng(0), row.side
    dtype = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}[row.dtype]

    def finish(x, **where):
        if row.geometry in ("train", "crop"):
            where["mirror"] = fn.random.coin_flip()
        return fn.crop_mirror_normalize(
            x, dtype=dtype, mean=mean, std=std, output_layout=row.layout[1:], **where
        )

    @pipeline_def(batch_size=row.batch, num_threads=2, device_id=None, enable_conditionals=policy)
    def graph():
        if pixels is not None:
            x = fn.external_source(
                lambda: pixels[rng.integers(len(pixels), size=row.batch)], layout="HWC"
            )
        else:
            x, _ = fn.readers.file(files=files_in(path), random_shuffle=True, initial_fill=16)
        if row.augment == "two views":
            x = fn.decoders.image(x)
            return tuple(finish(fn.random_resized_crop(x, size=side)) for _ in range(2))
        if row.geometry == "train":
            x = fn.resize(
                fn.decoders.image_random_crop(x, random_area=[0.08, 1]), size=[side, side]
            )
        elif row.geometry == "val":
            shape = fn.cast(fn.peek_image_shape(x), dtype=types.FLOAT)
            edge = math.floor(math.min(shape[0], shape[1]) * (side / 256))
            x = fn.resize(fn.decoders.image_crop(x, crop_h=edge, crop_w=edge), size=[side, side])
        elif pixels is None:
            x = fn.decoders.image(x)
        if row.geometry != "crop":
            return finish(steps[row.augment](x))
        x = fn.crop(x, crop=(side + 2 * PAD,) * 2, out_of_bounds_policy="pad")
        return finish(x, crop=(side, side), crop_pos_x=rand(0, 1), crop_pos_y=rand(0, 1))

    pipeline = graph()
    pipeline.build()
    while True:
        yield pipeline.run()


def pytorch(row, path):
    import torch
    from torch.utils.data import DataLoader, default_collate
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    smooth, flip = {"interpolation": v2.InterpolationMode.BILINEAR}, v2.RandomHorizontalFlip()
    geometry = {
        "train": [v2.RandomResizedCrop(row.side), flip],
        "val": [v2.Resize(256), v2.CenterCrop(row.side)],
        "crop": [v2.RandomCrop(row.side, PAD), flip],
    }.get(row.geometry, [])
    step = {
        "vertical flip": v2.RandomVerticalFlip(),
        "colour jitter": v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "grayscale": v2.Grayscale(3),
        "blur": v2.GaussianBlur(9),
        "solarise": v2.RandomSolarize(128, 1),
        "rotation": v2.RandomRotation(30, **smooth),
        "RandAugment": v2.RandAugment(**smooth),
        "TrivialAugment": v2.TrivialAugmentWide(**smooth),
        "erasing": v2.RandomErasing(1),
    }.get(row.augment, v2.Identity())
    mix = {"MixUp": v2.MixUp(alpha=0.2, num_classes=1000), "CutMix": v2.CutMix(num_classes=1000)}
    transform, items = (
        v2.Compose([*geometry, step]),
        np.load(path) if path.suffix else files_in(path),
    )
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in statistics(row, path))

    def collate(numbers):
        samples = []
        for item in (items[number % len(items)] for number in numbers):
            x = (
                torch.from_numpy(item).permute(2, 0, 1)
                if path.suffix
                else decode_image(item, "RGB")
            )
            samples += [(transform(x), 0) for _ in range(1 + (row.augment == "two views"))]
        x, y = default_collate(samples)
        x = (
            x
            if row.dtype == "uint8"
            else x.float().sub_(mean).div_(std).to(getattr(torch, row.dtype))
        )
        x = x.contiguous(memory_format=torch.channels_last) if row.layout == "NHWC" else x
        return mix[row.augment](x, y) if row.augment in mix else (x, y)

    order = np.random.permutation(1 << 21).tolist()
    yield from DataLoader(
        order, row.batch, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )


def tfdata(row, path):
    import tensorflow as tf

    steps = {
        "": lambda x: x,
        "vertical flip": tf.image.random_flip_up_down,
        "grayscale": lambda x: tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)),
        "solarise": lambda x: tf.where(x < 128, x, 255 - x),
    }
    if row.augment not in steps:
        return
    (mean, std), side = np.float32(statistics(row, path)), row.side
    items = np.load(path) if path.suffix else [Path(file).read_bytes() for file in files_in(path)]
    is_jpeg = not path.suffix and items[0][:2] == b"\xff\xd8"

    def decode(x):
        if row.data == "webp":
            return tf.io.decode_webp(x, channels=3)[0]
        return tf.io.decode_image(x, channels=3, expand_animations=False)

    def load(x):
        if row.geometry in ("train", "val"):
            x = x if is_jpeg else decode(x)
            shape = tf.io.extract_jpeg_shape(x) if is_jpeg else tf.shape(x)
            edge = tf.reduce_min(shape[:2]) * side // 256
            box = tf.concat([(shape[:2] - edge) // 2, [edge, edge]], 0)
            if row.geometry == "train":
                begin, size, _ = tf.image.sample_distorted_bounding_box(
                    shape, tf.zeros([0, 0, 4]), min_object_covered=0, area_range=(0.08, 1),
                    use_image_if_no_bounding_boxes=True,
                )  # fmt: skip
                box = tf.concat([begin[:2], size[:2]], 0)
            if is_jpeg:
                x = tf.io.decode_and_crop_jpeg(x, box, channels=3)
            else:
                x = x[box[0] : box[0] + box[2], box[1] : box[1] + box[3]]
            x = tf.image.resize(x, (side, side))
        elif row.geometry == "crop":
            x = tf.pad(x if path.suffix else decode(x), ((PAD, PAD), (PAD, PAD), (0, 0)))
            x = tf.image.random_crop(x, (side, side, 3))
        return steps[row.augment](
            x if row.geometry in ("val", "none") else tf.image.random_flip_left_right(x)
        )

    # Broadcasting along an innermost axis of three is slow, so transpose first, or tile.
    planar = row.layout == "NCHW"
    mean, std = (v[:, None, None] if planar else np.tile(v, (side, side, 1)) for v in (mean, std))

    def finish(x):
        x = tf.experimental.numpy.moveaxis(x, -1, -3) if planar else x
        return (
            x if row.dtype == "uint8" else tf.cast((tf.cast(x, tf.float32) - mean) / std, row.dtype)
        )

    data = tf.data.Dataset.from_tensor_slices(items).repeat()
    if side > 64:  # large images are best finished while they are in the CPU's cache
        data = data.map(lambda x: finish(load(x)), num_parallel_calls=2).batch(row.batch)
    else:
        data = data if row.geometry == "none" else data.map(load, num_parallel_calls=2)
        data = data.batch(row.batch).map(finish, num_parallel_calls=2)
    yield from data.prefetch(2)


def batches_per_second(batches, seconds):
    """Time whole batches, after using up those that were made while the loader stood idle."""
    for duration, fewest in ((seconds / 2, 6), (seconds, 2)):
        start = time.perf_counter()
        for count in itertools.count(1):
            next(batches)
            if count >= fewest and count % 2 == 0 and time.perf_counter() - start >= duration:
                break
    return count / (time.perf_counter() - start)


def main(loader, root):
    current, batches = None, iter(())
    for name, seconds in (line.rstrip().split("\t") for line in sys.stdin):
        if name != current:
            current, batches = name, globals()[loader](ROWS[name], Path(root, ROWS[name].data))
            is_able = next(batches, None) is not None
        rate = ROWS[name].batch * batches_per_second(batches, float(seconds)) if is_able else 0
        print("images/s", rate, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
