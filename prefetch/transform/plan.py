"""The plan: what to do to each sample, drawn once and without touching a pixel.

A box of the image is resampled to a new size; a window of that, which may overhang it, is the
output. Back ends only carry plans out, so geometry and randomness exist here alone.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from prefetch import limits
from prefetch.images.orientation import flips
from prefetch.images.table import WINDOW, Images, Kind, Order
from prefetch.native.draws import Operation, integer, sample_key, uniform
from prefetch.native.jit import Array, Row, brief_kernel, helper, inlined, signed
from prefetch.transform import geometry
from prefetch.transform.filters import Filter, axes_of, needed_range
from prefetch.transform.mean import Normalisation
from prefetch.transform.spec import Transform

LEFT_RIGHT, UPSIDE_DOWN = 1, 2

PLAN = np.dtype(
    [
        ("target", "i8"),  # the sample's address in its blob, which the engine fills in
        ("channels", "i4"),  # the output's shape
        ("height", "i4"),
        ("width", "i4"),
        ("top", "i4"),  # where the output lies in the resized box
        ("left", "i4"),
        ("mean_top", "i4"),  # and in the mean image
        ("mean_left", "i4"),
        ("box_top", "i4"),  # in the upright picture, at full size
        ("box_left", "i4"),
        ("box_height", "i4"),
        ("box_width", "i4"),
        ("resized_height", "i4"),
        ("resized_width", "i4"),
        ("filter", "u1"),
        ("shrink", "u1"),  # by how much the decoder has already reduced the picture
        ("in_floats", "u1"),  # whether the resize keeps fractions, as NVCaffe's does on raw records
        ("flip", "u1"),  # LEFT_RIGHT and UPSIDE_DOWN
        ("reverse", "u1"),  # whether the channels are written in the opposite order
        ("misfit", "u1"),
    ],
    align=True,
)

_RULES = np.dtype(
    [
        *((name, "i8") for name in ("seed", "pad", "resize_shorter", "order")),
        *((name, "i8") for name in ("decoded_channels", "normalised_channels")),
        *((name, "i8") for name in ("filter", "filter_up", "most_pixels")),
        *((name, "i8", 2) for name in ("crop", "resize", "short_side", "mean_size")),
        *((name, "f8", 2) for name in ("crop_area", "crop_ratio", "long_ratio")),
        *((name, "f8", 2) for name in ("stretch_y", "stretch_x", "flip_odds")),
        *((name, "?") for name in ("random_crop", "random_box", "random_size", "halves_to_even")),
        *((name, "?") for name in ("needs_bytes", "keeps_bytes", "bytes_only", "colours_grey")),
        *((name, "?") for name in ("needs_colour", "allow_upscale", "decoder_scaling")),
    ],
    align=True,
)


class _Misfit(IntEnum):
    NONE = 0
    TOO_SMALL = 1
    TOO_LARGE = 2
    CHANNELS = 3
    MEAN_SIZE = 4
    UNKNOWN_ORDER = 5
    NOT_BYTES = 6
    NOT_COLOUR = 7


_CAUSES = {
    _Misfit.TOO_SMALL: "the crop of {height}x{width} is larger than the image, "
    "which is {resized_height}x{resized_width}",
    _Misfit.TOO_LARGE: "resizing {box_height}x{box_width} passes {limit}",
    _Misfit.CHANNELS: "the image has {channels} channel(s), "
    "but the mean or std_value is for {normalised_channels}",
    _Misfit.MEAN_SIZE: "the mean image is {mean_size[0]}x{mean_size[1]}, which fits neither the "
    "{resized_height}x{resized_width} image nor a crop of it",
    _Misfit.UNKNOWN_ORDER: "a recipe, a channel_order or a colour augmentation is set, but raw "
    'records do not say which order they have: pass open_source(path, stored_order="BGR") for '
    "convert_imageset's databases or \"RGB\" for Caffe's CIFAR, or set stored_order in data_param",
    _Misfit.NOT_BYTES: "the record holds floats, and dtype uint8 and the augmentations need bytes",
    _Misfit.NOT_COLOUR: "channel_order and colour augmentations need 3 channels, "
    "and the record has {channels}",
}


class Plans(NamedTuple):
    """A `PLAN` and a `WINDOW` for each image."""

    rows: Array
    windows: Array
    uniform: bool  # whether all images are sound and give one output shape


class Planner:
    """Draws the plans of one transform."""

    def __init__(
        self, transform: Transform, norm: Normalisation, *, train: bool, seed: int, bytes_only: bool
    ) -> None:
        self._rules = np.zeros(1, _RULES)
        settings = {"seed": seed, "random_crop": train, "bytes_only": bytes_only}
        for name, value in {**settings, **_rules_of(transform, norm)}.items():
            self._rules[name] = value

    def draw(self, images: Images, epochs: Array, positions: Array) -> Plans:
        """Plan each probed image, and fail those that the transform does not fit."""
        plans, windows = np.zeros(len(epochs), PLAN), np.zeros(len(epochs), WINDOW)
        is_uniform = _draw_plans(images.rows, epochs, positions, self._rules, plans, windows)
        if not is_uniform:
            rules = {name: self._rules[0][name] for name in ("normalised_channels", "mean_size")}
            for row in np.flatnonzero(plans["misfit"]).tolist():
                plan = dict(zip(PLAN.names or (), plans[row].item(), strict=True))
                images.fail(
                    row, _CAUSES[plan["misfit"]].format(**plan, **rules, limit=limits.PIXELS)
                )
        return Plans(plans, windows, is_uniform)


def _rules_of(t: Transform, norm: Normalisation) -> dict[str, object]:
    if t.resizes_at_random:
        filters = Filter[t.interpolation_algo_down], Filter[t.interpolation_algo_up]
    elif t.interpolation == "bilinear":
        filters = (Filter.BILINEAR if t.antialias else Filter.INTER_LINEAR,) * 2
    else:
        filters = (Filter.BICUBIC if t.antialias else Filter.INTER_CUBIC,) * 2
    colour = t.force_color or t.channel_order or norm.channels == 3

    def stretch(*bounds: float | None) -> list[float]:
        return [1.0 if bound is None else bound for bound in bounds]

    return {
        **{name: getattr(t, name) for name in ("pad", "crop", "needs_colour", "resize_shorter")},
        "flip_odds": (t.mirror_prob * t.mirror, t.vertical_flip_prob),
        "needs_bytes": t.has_steps,
        "keeps_bytes": bool(t.has_steps or t.function),
        **{name: getattr(t, name) for name in ("crop_area", "crop_ratio", "allow_upscale")},
        "order": Order[t.channel_order or "UNKNOWN"],
        "decoded_channels": 1 if t.force_gray else 3 if colour else 0,
        "colours_grey": t.force_color or norm.channels == 3,
        "normalised_channels": norm.channels,
        "mean_size": 0 if norm.mean_image is None else norm.mean_image.shape[1:],
        "most_pixels": limits.PIXELS.value,
        "filter": filters[0],
        "filter_up": filters[1],
        "decoder_scaling": t.decoder_scaling and filters[0] <= Filter.BICUBIC,
        "resize": t.resize or t.random_resized_crop,
        "halves_to_even": bool(t.resize or t.resize_shorter or t.random_resized_crop)
        and not t.round_crop_down,
        "random_box": t.random_resized_crop > 0,
        "random_size": t.resizes_at_random,
        "short_side": (t.img_rand_resize_lower, t.img_rand_resize_upper),
        "long_ratio": (t.rand_resize_ratio_lower or 0, t.rand_resize_ratio_upper or 0),
        "stretch_y": stretch(t.vertical_stretch_lower, t.vertical_stretch_upper),
        "stretch_x": stretch(t.horizontal_stretch_lower, t.horizontal_stretch_upper),
    }


@brief_kernel
def _draw_plans(
    images: Array, epochs: Array, positions: Array, all_rules: Array, plans: Array, windows: Array
) -> bool:
    rules, first, is_uniform = all_rules[0], plans[0], True
    for i in range(len(images)):
        image, plan = images[i], plans[i]
        if image.kind == Kind.BROKEN:
            is_uniform = False
            continue
        misfit = _plan_channels(image, plan, rules)
        if misfit == _Misfit.NONE:
            misfit = _plan_resize(image, plan, rules, epochs[i], positions[i])
        if misfit == _Misfit.NONE:
            misfit = _plan_crop(plan, rules, epochs[i], positions[i])
        plan.misfit = misfit.value
        if misfit == _Misfit.NONE and image.kind >= Kind.ENCODED:
            plan_window(plan, windows[i])
        is_uniform &= misfit == _Misfit.NONE and plan.channels == first.channels
        is_uniform &= plan.height == first.height and plan.width == first.width
    return is_uniform


@inlined
def _plan_channels(image: Row, plan: Row, rules: Row) -> _Misfit:
    decoded = image.kind >= Kind.ENCODED
    is_grey_picture = not decoded and image.channels == 1 and image.order != Order.UNKNOWN
    if is_grey_picture and rules.colours_grey:  # as if it had come from a file
        image.channels, image.channel_stride = 3, 0
    plan.channels = rules.decoded_channels if decoded and rules.decoded_channels else image.channels
    if rules.normalised_channels not in (0, signed(plan.channels)):
        return _Misfit.CHANNELS
    if (rules.order != Order.UNKNOWN or rules.needs_colour) and plan.channels > 1:
        if plan.channels != 3:
            return _Misfit.NOT_COLOUR
        if image.order == Order.UNKNOWN:
            return _Misfit.UNKNOWN_ORDER
        plan.reverse = rules.order != Order.UNKNOWN and image.order != rules.order
    needs_bytes = rules.bytes_only or rules.needs_bytes
    return _Misfit.NOT_BYTES if needs_bytes and image.kind == Kind.FLOATS else _Misfit.NONE


@inlined
def _plan_resize(image: Row, plan: Row, rules: Row, epoch: int, position: int) -> _Misfit:
    plan.box_height, plan.box_width, plan.shrink = image.height, image.width, 1
    height, width = float(image.height), float(image.width)
    if rules.random_size:
        key = sample_key(rules.seed, epoch, position, Operation.RANDOM_RESIZE)
        height, width = geometry.draw_nvcaffe_size(plan, rules, key)
    elif rules.resize_shorter:
        shorter = min(image.height, image.width)
        height = float(rules.resize_shorter * image.height // shorter)
        width = float(rules.resize_shorter * image.width // shorter)
    elif rules.resize[0]:
        height, width = float(rules.resize[0]), float(rules.resize[1])
    if height * width > rules.most_pixels:
        return _Misfit.TOO_LARGE
    plan.resized_height, plan.resized_width = int(height), int(width)
    if rules.random_box:
        key = sample_key(rules.seed, epoch, position, Operation.RESIZED_CROP)
        geometry.draw_resized_crop(plan, rules, key)
    if rules.random_box or height != image.height or width != image.width:
        grows = height > plan.box_height or width > plan.box_width
        plan.filter = rules.filter_up if grows else rules.filter
        if rules.decoder_scaling and image.kind == Kind.JPEG:
            plan.shrink = geometry.decoder_shrink(image, plan, rules)
            # The shrunk picture's last pixel is a partial one, and a flip brings it to the front.
            upside_down, mirrored = flips(image.orientation)
            plan.box_top += -image.height % plan.shrink * upside_down
            plan.box_left += -image.width % plan.shrink * mirrored
        may_widen = not (rules.bytes_only or rules.keeps_bytes)
        plan.in_floats = rules.random_size and image.kind == Kind.BYTES and may_widen
    return _Misfit.NONE


@inlined
def _plan_crop(plan: Row, rules: Row, epoch: int, position: int) -> _Misfit:
    padded_height = plan.resized_height + 2 * rules.pad
    padded_width = plan.resized_width + 2 * rules.pad
    plan.height, plan.width = rules.crop[0] or padded_height, rules.crop[1] or padded_width
    spare_y, spare_x = padded_height - plan.height, padded_width - plan.width
    if min(spare_y, spare_x) < 0:
        return _Misfit.TOO_SMALL
    if rules.random_crop:
        key = sample_key(rules.seed, epoch, position, Operation.CROP)
        top, left = integer(key, 0, 0, spare_y), integer(key, 1, 0, spare_x)
    elif rules.halves_to_even:  # as torchvision rounds
        top, left = int(np.rint(spare_y / 2)), int(np.rint(spare_x / 2))
    else:
        top, left = spare_y // 2, spare_x // 2
    plan.top, plan.left = top - rules.pad, left - rules.pad
    for axis, operation in ((0, Operation.MIRROR), (1, Operation.VERTICAL_FLIP)):
        if rules.flip_odds[axis]:
            draw = uniform(sample_key(rules.seed, epoch, position, operation), 0, 0.0, 1.0)
            plan.flip |= (draw >= 1 - rules.flip_odds[axis]) << axis
    mean_height, mean_width = rules.mean_size[0], rules.mean_size[1]
    if mean_height == plan.resized_height and mean_width == plan.resized_width:
        plan.mean_top, plan.mean_left = plan.top, plan.left
    elif mean_height:
        plan.mean_top = (mean_height - plan.height) // 2
        plan.mean_left = (mean_width - plan.width) // 2
        if min(plan.mean_top, plan.mean_left) < 0 or not (rules.crop[0] or rules.resize[0]):
            return _Misfit.MEAN_SIZE
    return _Misfit.NONE


@helper
def plan_window(plan: Row, window: Row) -> None:
    """Tell the decoder which pixels a plan reads."""
    window.channels, window.shrink = plan.channels, plan.shrink
    down, across = axes_of(plan)
    window.top, window.height = needed_range(down)
    window.left, window.width = needed_range(across)
