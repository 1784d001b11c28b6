"""The resizes that a library does, image by image: Caffe's own, and those of float pixels."""

from __future__ import annotations

import numpy as np

from prefetch.forks import no_fork
from prefetch.images.table import Images, Kind, Order
from prefetch.native.jit import Array, Row
from prefetch.transform.filters import Filter


def resize_with_libraries(images: Images, plans: Array) -> None:
    """Replace each image that the compiled resampler does not cover by its whole resized box."""
    kinds, filters = images.rows["kind"].tolist(), plans["filter"].tolist()
    for row, (kind, filter_) in enumerate(zip(kinds, filters, strict=True)):
        if kind and filter_ and (filter_ > Filter.INTER_NEAREST or kind == Kind.FLOATS):
            image, plan = images.rows[row], plans[row]
            top, left = plan["box_top"] - image["top"], plan["box_left"] - image["left"]
            box = images.pixels(row)[
                :, top : top + plan["box_height"], left : left + plan["box_width"]
            ]
            resize = _with_pillow if filter_ < Filter.INTER_NEAREST else _with_opencv
            images.put_pixels(row, resize(box, plan), Order(image["order"]))
            plan["filter"] = Filter.NONE


def _with_opencv(box: Array, plan: Row) -> Array:
    with no_fork:
        import cv2

    size = int(plan["resized_width"]), int(plan["resized_height"])
    mode = getattr(cv2, Filter(plan["filter"]).name)
    if plan["in_floats"]:
        box = box.astype(np.float32)
    if len(box) <= 4:
        # Always interleaved, as in Caffe: OpenCV rounds a cache's planes differently.
        pixels = box.transpose(1, 2, 0)
        if pixels.strides[1:] != (len(box) * box.itemsize, box.itemsize):
            pixels = cv2.merge([np.ascontiguousarray(plane) for plane in box])
        resized = cv2.resize(pixels, size, interpolation=mode)
        return np.atleast_3d(resized).transpose(2, 0, 1)
    return np.stack([cv2.resize(np.ascontiguousarray(p), size, interpolation=mode) for p in box])


def _with_pillow(box: Array, plan: Row) -> Array:
    with no_fork:
        from PIL import Image

    size = int(plan["resized_width"]), int(plan["resized_height"])
    mode = Image.Resampling[Filter(plan["filter"]).name]
    return np.stack([np.asarray(Image.fromarray(plane.copy()).resize(size, mode)) for plane in box])
