"""Time webdataset on a tar, or tf.data on a TFRecord file, of the `small` workload. Prints JSON.

python benchmarks/format_peers.py tar|tfrecord FILE
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "shared" / "bench"))
from peers import MEAN, STD, images_per_second


def augment(batch):
    """Work on whole batches, which is several times faster than torchvision's transforms."""
    padded = np.pad(batch[0], ((0, 0), (4, 4), (4, 4), (0, 0)))
    draws = np.random.randint(0, [9, 9, 2], (len(padded), 3)).tolist()
    crops = [x[y : y + 32, left : left + 32] for x, (y, left, _) in zip(padded, draws, strict=True)]
    flipped = np.stack([x[:, ::-1] if draw[2] else x for x, draw in zip(crops, draws, strict=True)])
    planes = flipped.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return (planes - MEAN[:, None, None]) / STD[:, None, None], batch[1]


def tar(path):
    import webdataset

    samples = webdataset.WebDataset(path, resampled=True, shardshuffle=False).shuffle(1000)
    batches = samples.decode().to_tuple("npy", "cls").batched(256).map(augment)
    return (x.shape for x, _ in webdataset.WebLoader(batches, batch_size=None, num_workers=2))


def tfrecord(path):
    import tensorflow as tf

    features = {
        "image_raw": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(records):
        parsed = tf.io.parse_example(records, features)
        x = tf.reshape(tf.io.decode_raw(parsed["image_raw"], tf.uint8), (256, 32, 32, 3))
        x = tf.pad(x, ((0, 0), (4, 4), (4, 4), (0, 0)))
        rows, columns = (tf.range(32) + tf.random.uniform((256, 1), 0, 9, tf.int32) for _ in "yx")
        columns = tf.where(tf.random.uniform((256, 1)) < 0.5, columns, columns[:, ::-1])
        x = tf.gather(tf.gather(x, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        x = tf.cast(tf.transpose(x, (0, 3, 1, 2)), tf.float32)
        return (x - MEAN[:, None, None]) / STD[:, None, None], parsed["label"]

    data = (
        tf.data.TFRecordDataset(path, buffer_size=1 << 20).repeat().shuffle(10000).batch(256, True)
    )
    return (x.shape for x, _ in data.map(parse, num_parallel_calls=2).prefetch(tf.data.AUTOTUNE))


if __name__ == "__main__":
    shapes = {"tar": tar, "tfrecord": tfrecord}[sys.argv[1]](sys.argv[2])
    print(
        json.dumps({"images_per_s": round(images_per_second(shapes, (256, 3, 32, 32), 3))}),
        flush=True,
    )
    os.closerange(1, 3)  # or worker processes would keep the pipes open
    del shapes
