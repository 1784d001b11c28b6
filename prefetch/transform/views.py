"""A layer's transforms, one for each view of a sample, at each output size."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prefetch.errors import ConfigError
from prefetch.images.table import Images
from prefetch.native.draws import derived_seed
from prefetch.native.jit import Array
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import Planner, Plans
from prefetch.transform.spec import Transform

# What decides which pixels are decoded, or belongs to the layer, is the same for all views.
_SHARED = (
    "force_gray", "apply_exif", "use_gpu_transform", "forward_packing", "phase",
    "size_schedule",
)  # fmt: skip
_DECIDE_SHRINKING = (
    "resize", "resize_shorter", "random_resized_crop", "crop_area", "crop_ratio", "antialias",
    "resizes_at_random", "decoder_scaling",
)  # fmt: skip


class OutputView(NamedTuple):
    """One of the outputs that are made from each record."""

    transform: Transform
    norm: Normalisation
    seed: int
    bytes_only: bool


def views_of(transforms: Sequence[Transform], seed: int, bytes_only: bool) -> list[OutputView]:
    """Return as many views of each transform as it asks for."""
    views: list[OutputView] = []
    for transform in transforms:
        norm, own = Normalisation.of(transform), transform.random_seed
        for _ in range(transform.views):
            views.append(
                OutputView(
                    transform, norm, derived_seed(seed if own < 0 else own, len(views)), bytes_only
                )
            )
    first = views[0].transform
    for name in _SHARED:
        if any(
            getattr(each, name) not in (getattr(first, name), getattr(Transform(), name))
            for each in transforms
        ):
            raise ConfigError(
                f"{name} holds for all views: set it on the first, and alike on any other"
            )
    if len(views) > 1 and any(each.mixes for each in transforms):
        raise ConfigError("several views cannot be mixed, as each would need labels of its own")
    return views


def _decoding_alike(transforms: list[Transform], has_colour_mean: bool) -> list[Transform]:
    """Give all the same channels, and let the decoder shrink only if that suits them all."""
    grey = transforms[0].force_gray
    colour = has_colour_mean or any(each.force_color or each.channel_order for each in transforms)
    resizes = {tuple(getattr(each, name) for name in _DECIDE_SHRINKING) for each in transforms}
    shrinks = len(resizes) == 1 and transforms[0].decoder_scaling
    return [
        dataclasses.replace(
            each, force_gray=grey, force_color=colour and not grey, decoder_scaling=shrinks
        )
        for each in transforms
    ]


class ViewPlanner:
    """Draws the plans of all views, at their own size or with the first one's changed to `size`."""

    def __init__(self, views: Sequence[OutputView], train: bool, size: int | None) -> None:
        transforms = [view.transform for view in views]
        if size is not None:
            transforms = [each.scaled(size, transforms[0].side) for each in transforms]
        if len(views) > 1:
            transforms = _decoding_alike(transforms, any(view.norm.channels == 3 for view in views))
        self._planners = [
            Planner(transform, view.norm, train=train, seed=view.seed, bytes_only=view.bytes_only)
            for transform, view in zip(transforms, views, strict=True)
        ]

    def draw(
        self, images: Images, epochs: Array, positions: Array
    ) -> tuple[list[Array], Array, bool]:
        """Return each view's plans, the windows that cover them, and whether all are uniform."""
        drawn: list[Plans] = [planner.draw(images, epochs, positions) for planner in self._planners]
        windows = drawn[0].windows
        for other in drawn[1:]:
            for start, extent in (("top", "height"), ("left", "width")):
                end = np.maximum(*(each[start] + each[extent] for each in (windows, other.windows)))
                windows[start] = np.minimum(windows[start], other.windows[start])
                windows[extent] = end - windows[start]
        return [each.rows for each in drawn], windows, all(each.uniform for each in drawn)
