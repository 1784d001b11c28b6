"""The standard transforms, as torchvision defines them: RGB, with `mean` and `std` in 0..1.

Further keywords set any field of `Transform`, such as `trivial_augment=True`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from prefetch import checks
from prefetch.errors import ConfigError
from prefetch.transform.spec import TRANSFORM_FIELDS, Transform

__all__ = ["cifar_train", "cifar_val", "imagenet_train", "imagenet_val"]

CIFAR_MEAN, CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Statistic = Sequence[float] | None


def cifar_train(
    *, mean: Statistic = CIFAR_MEAN, std: Statistic = CIFAR_STD, **more: Any
) -> Transform:
    """Pad by 4, crop 32x32 at random, mirror half of the images, and normalise."""
    return _recipe("TRAIN", mean, std, more, pad=4, crop_size=32, mirror=True)


def cifar_val(
    *, mean: Statistic = CIFAR_MEAN, std: Statistic = CIFAR_STD, **more: Any
) -> Transform:
    """Only normalise."""
    return _recipe("TEST", mean, std, more)


def imagenet_train(
    size: int = 224,
    *,
    mean: Statistic = IMAGENET_MEAN,
    std: Statistic = IMAGENET_STD,
    interpolation: str = "bilinear",
    **more: Any,
) -> Transform:
    """Resize a random crop to `size`, mirror half of the images, and normalise."""
    side = checks.whole_number("size", size, 1)
    return _recipe(
        "TRAIN", mean, std, more, random_resized_crop=side, mirror=True, interpolation=interpolation
    )


def imagenet_val(
    size: int = 224,
    *,
    resize: int | None = None,
    mean: Statistic = IMAGENET_MEAN,
    std: Statistic = IMAGENET_STD,
    interpolation: str = "bilinear",
    **more: Any,
) -> Transform:
    """Resize the shorter side, crop `size` from the centre, and normalise.

    The shorter side becomes `resize`, by default 256/224 of `size`, rounded down.
    """
    side = checks.whole_number("size", size, 1)
    shorter = side * 256 // 224 if resize is None else checks.whole_number("resize", resize, 1)
    return _recipe(
        "TEST", mean, std, more, resize_shorter=shorter, crop_size=side, interpolation=interpolation
    )


def _recipe(
    phase: str, mean: Statistic, std: Statistic, more: dict[str, Any], **geometry: Any
) -> Transform:
    checks.refuse_unknown(more, TRANSFORM_FIELDS)
    recipe = Transform(
        phase=phase,
        channel_order="RGB",
        mean_value=_in_levels("mean", mean),
        std_value=_in_levels("std", std),
        **geometry,
    )
    return dataclasses.replace(recipe, **more)


def _in_levels(name: str, values: Statistic) -> list[float]:
    fractions = [checks.real_number(name, value) for value in checks.several(values)]
    if not all(0 <= fraction <= 1 for fraction in fractions):
        raise ConfigError(f"a recipe's {name} is in 0..1, not {values!r}: divide it by 255")
    return [round(fraction * 255, 9) for fraction in fractions]
