"""The rules that choose each image's box and resized size."""

from __future__ import annotations

import math

import numpy as np

from prefetch.native.draws import Key, integer, uniform
from prefetch.native.jit import Row, helper

_TRIES = 10

# The decoder's 1/2, 1/4 and 1/8 are close to a box filter. They are used on large photographs
# only, and only if every possible crop is reduced at least this many times. Our own filter then
# does enough of the work to keep sharp pictures within half a level of Pillow's, on average.
_CAMERA_PIXELS = 2_000_000
_REDUCTION_FOR_HALF, _REDUCTION_FOR_QUARTER, _REDUCTION_FOR_EIGHTH = 5.2, 11.6, 28.0


@helper
def draw_resized_crop(plan: Row, rules: Row, key: Key) -> None:
    """Narrow the box by torchvision's RandomResizedCrop rule."""
    height, width = plan.box_height, plan.box_width
    low, high = rules.crop_ratio[0], rules.crop_ratio[1]
    for attempt in range(_TRIES):
        area = height * width * uniform(key, 2 * attempt, rules.crop_area[0], rules.crop_area[1])
        ratio = math.exp(uniform(key, 2 * attempt + 1, math.log(low), math.log(high)))
        box_width, box_height = np.rint(math.sqrt(area * ratio)), np.rint(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            plan.box_height, plan.box_width = int(box_height), int(box_width)
            plan.box_top = integer(key, 2 * _TRIES, 0, height - plan.box_height)
            plan.box_left = integer(key, 2 * _TRIES + 1, 0, width - plan.box_width)
            return
    if width / height < low:
        plan.box_height = max(1, int(np.rint(width / low)))
    elif width / height > high:
        plan.box_width = max(1, int(np.rint(height * high)))
    plan.box_top, plan.box_left = (height - plan.box_height) // 2, (width - plan.box_width) // 2


@helper
def draw_nvcaffe_size(plan: Row, rules: Row, key: Key) -> tuple[float, float]:
    """Return the height and width that NVCaffe's random resize gives the box."""
    height, width = float(plan.box_height), float(plan.box_width)
    if rules.short_side[0] > 0:
        factor = integer(key, 0, rules.short_side[0], rules.short_side[1]) / min(height, width)
        height, width = height * factor, width * factor
    if rules.long_ratio[0] >= 1 and rules.long_ratio[1] > 1:
        ratio = uniform(key, 1, rules.long_ratio[0], rules.long_ratio[1])
        if height > width or (height == width and integer(key, 2, 0, 1)):
            height = width * ratio
        else:
            width = height * ratio
    if min(rules.stretch_y[0], rules.stretch_y[1]) > 0:
        height *= uniform(key, 3, rules.stretch_y[0], rules.stretch_y[1])
    if min(rules.stretch_x[0], rules.stretch_x[1]) > 0:
        width *= uniform(key, 4, rules.stretch_x[0], rules.stretch_x[1])
    height = max(np.floor(height + 0.5), rules.crop[0], 1)
    width = max(np.floor(width + 0.5), rules.crop[1], 1)
    if rules.allow_upscale:
        return height, width
    return min(height, plan.box_height), min(width, plan.box_width)


@helper
def decoder_shrink(image: Row, plan: Row, rules: Row) -> int:
    """Return by how much a JPEG's decoder may shrink it. No random draw enters into this."""
    pixels = float(image.height) * image.width
    if pixels < _CAMERA_PIXELS:
        return 1
    reduction = min(image.height / plan.resized_height, image.width / plan.resized_width)
    if rules.random_box:
        narrowest = min(rules.crop_ratio[0], 1 / rules.crop_ratio[1])
        reduction = min(
            reduction, math.sqrt(pixels * rules.crop_area[0] * narrowest) / rules.resize[0]
        )
    if reduction < _REDUCTION_FOR_QUARTER:
        return 1 if reduction < _REDUCTION_FOR_HALF else 2
    return 4 if reduction < _REDUCTION_FOR_EIGHTH else 8
