"""The augmentation fields of `Transform`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefetch import checks
from prefetch.errors import ConfigError

Range = float | Sequence[float]

_INFINITY = float("inf")
# For a range: what one number is the distance from (None if it stands for itself), and its limits.
_RANGES: dict[str, tuple[float | None, float, float]] = {
    **dict.fromkeys(("brightness", "contrast", "saturation"), (1, 0, _INFINITY)),
    **dict.fromkeys(("shear", "shear_y"), (0, -89, 89)),
    "hue": (0, -0.5, 0.5),
    "rotate": (0, -360, 360),
    "zoom": (1, 0.01, 100),
    "blur_sigma": (None, 0.01, 50),
    "erase_area": (None, 1e-9, 1),
    "erase_ratio": (None, 1e-3, 1e3),
}
_COUNTS = {
    "rand_augment": 16, "rand_augment_magnitude": 30, "solarize_threshold": 256,
    "augment_fill": 255, "num_classes": 1 << 24,
}  # fmt: skip
_JITTER = ("brightness", "contrast", "saturation", "hue")
_AFFINE = ("rotate", "translate", "zoom", "shear", "shear_y")
_POLICIES = ("rand_augment", "trivial_augment")
_MIXING = ("mixup_alpha", "cutmix_alpha")
_NEEDS = {
    "mirror_prob": ("mirror",),
    "jitter_prob": _JITTER,
    "blur_sigma": ("blur_prob",),
    "solarize_threshold": ("solarize_prob",),
    "rand_augment_magnitude": ("rand_augment",),
    **dict.fromkeys(("augment_interpolation", "augment_fill"), _AFFINE + _POLICIES),
    **dict.fromkeys(("erase_area", "erase_ratio", "erase_value", "erase_noise"), ("erase_prob",)),
    "mix_prob": _MIXING,
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Augmentations:
    """In the order in which they apply. docs/augmentations.md describes each."""

    mirror_prob: float = 0.5
    vertical_flip_prob: float = 0.0

    rotate: Range = ()
    translate: Range = ()
    zoom: Range = ()
    shear: Range = ()
    shear_y: Range = ()

    rand_augment: int = 0
    rand_augment_magnitude: int = 9
    trivial_augment: bool = False
    augment_interpolation: str = "nearest"
    augment_fill: int = 0

    brightness: Range = ()
    contrast: Range = ()
    saturation: Range = ()
    hue: Range = ()
    jitter_prob: float = 1.0
    grayscale_prob: float = 0.0
    blur_prob: float = 0.0
    blur_sigma: Range = (0.1, 2.0)
    solarize_prob: float = 0.0
    solarize_threshold: int = 128

    function: Callable[[Any, Any], Any] | None = None
    """Called with each (height, width, channels) image and a seeded `numpy.random.Generator`."""

    # After normalising
    erase_prob: float = 0.0
    erase_area: Range = (0.02, 0.33)
    erase_ratio: Range = (0.3, 3.3)
    erase_value: float | Sequence[float] = ()
    erase_noise: bool = False

    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    mix_prob: float = 1.0
    num_classes: int = 0
    label_smoothing: float = 0.0

    @property
    def needs_colour(self) -> bool:
        """Whether some step must know which channel is red."""
        names = ("contrast", "saturation", "hue", "grayscale_prob", *_POLICIES)
        return any(getattr(self, name) for name in names)

    @property
    def has_steps(self) -> bool:
        """Whether bytes change between the crop and normalisation, other than by `function`."""
        names = ("brightness", "blur_prob", "solarize_prob", *_AFFINE)
        return self.needs_colour or any(getattr(self, name) for name in names)

    @property
    def mixes(self) -> bool:
        """Whether the samples of a batch are mixed."""
        return bool(self.mixup_alpha or self.cutmix_alpha)


NAMES = frozenset(field.name for field in dataclasses.fields(Augmentations))


def checked(name: str, value: Any) -> Any:
    """Return one field's value in its normal form."""
    if name == "function":
        if not callable(value):
            raise ConfigError(f"function must take an image and a generator, and is {value!r:.60}")
        return value
    if name == "augment_interpolation":
        return checks.one_of(name, value, ("nearest", "bilinear"))
    if name in ("trivial_augment", "erase_noise"):
        return checks.switch(name, value)
    if name in _COUNTS:
        return checks.whole_number(name, value, 0, _COUNTS[name])
    numbers = tuple(checks.real_number(name, number) for number in checks.several(value))
    if name == "erase_value" or not numbers:
        return numbers
    if name in _RANGES:
        return _range(name, numbers, *_RANGES[name])
    most = _INFINITY if name in _MIXING else 1
    if len(numbers) > 1 + (name == "translate") or not all(0 <= n <= most for n in numbers):
        raise ConfigError(f"{name} must be a number from 0 to {most}, not {value!r}")
    return (numbers * 2)[:2] * any(numbers) if name == "translate" else numbers[0]


def _range(
    name: str, numbers: tuple[float, ...], centre: float | None, least: float, most: float
) -> Any:
    bounds = numbers
    if len(numbers) == 1:
        reach = numbers[0]
        bounds = (
            (reach, reach)
            if centre is None
            else (max(centre - reach, 0 if centre else -_INFINITY), centre + reach)
        )
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise ConfigError(
            f"{name} must come to a range (low, high) within {least}..{most}, not {numbers}"
        )
    return () if bounds == (centre, centre) else bounds


def check_together(given: Mapping[str, Any]) -> None:
    """Refuse fields that contradict each other, or that would have no effect."""
    for name, owners in _NEEDS.items():
        if name in given and not given.keys() & owners:
            raise ConfigError(f"{name} has no effect without {' or '.join(owners)}")
    for first, second in (_POLICIES, ("erase_value", "erase_noise")):
        if first in given and second in given:
            raise ConfigError(f"{first} and {second} cannot both be set")
    if len(given.get("erase_value", ())) > 4:
        raise ConfigError("erase_value is one value, or one for each of up to 4 channels")
