"""`Transform`: the settings of `transform_param`, checked."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefetch import checks
from prefetch.errors import ConfigError
from prefetch.transform.augment import settings
from prefetch.transform.augment.settings import Augmentations

log = logging.getLogger("prefetch")

MAX_SIDE = 32768
PHASES = ("TRAIN", "TEST")
OPENCV_MODES = ("INTER_NEAREST", "INTER_LINEAR", "INTER_CUBIC", "INTER_AREA")

_SIDES = ("crop_size", "crop_h", "crop_w", "pad", "resize_shorter", "random_resized_crop")
_NVCAFFE_RANGES = ("img_rand_resize", "rand_resize_ratio", "vertical_stretch", "horizontal_stretch")
_CHOICES = {
    "channel_order": ("BGR", "RGB"),
    "interpolation": ("bilinear", "bicubic"),
    "interpolation_algo_down": OPENCV_MODES,
    "interpolation_algo_up": OPENCV_MODES,
    "forward_packing": ("NCHW", "NHWC"),
    "phase": PHASES,
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Transform(Augmentations):
    """What to do to each image. The fields are those of a prototxt's `transform_param`.

    The steps run in this order: decode, resize, pad, crop, flip, augment,
    `(pixel - mean) * scale / std_value` in 0..255 units, erase, and mix. docs/transforms.md and
    docs/augmentations.md describe each field.
    """

    # Decoding
    force_color: bool = False
    force_gray: bool = False
    channel_order: str | None = None
    apply_exif: bool = False
    decoder_scaling: bool = True

    # Resizing: one of these three, or NVCaffe's random resize below
    resize: int | Sequence[int] = ()
    resize_shorter: int = 0
    random_resized_crop: int = 0
    crop_area: Sequence[float] = (0.08, 1.0)
    crop_ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    antialias: bool = True

    img_rand_resize_lower: int = 0
    img_rand_resize_upper: int = 0
    rand_resize_ratio_lower: float | None = None
    rand_resize_ratio_upper: float | None = None
    vertical_stretch_lower: float | None = None
    vertical_stretch_upper: float | None = None
    horizontal_stretch_lower: float | None = None
    horizontal_stretch_upper: float | None = None
    interpolation_algo_down: str = "INTER_NEAREST"
    interpolation_algo_up: str = "INTER_CUBIC"
    allow_upscale: bool = False

    # Cropping
    pad: int = 0
    crop_size: int = 0
    crop_h: int = 0
    crop_w: int = 0
    round_crop_down: bool = False
    mirror: bool = False

    # Normalising
    mean_file: str | os.PathLike[str] | None = None
    mean_value: float | Sequence[float] = ()
    scale: float = 1.0
    std_value: float | Sequence[float] = ()

    views: int = 1
    """How many differently drawn outputs each record gives, from one decode."""

    size_schedule: Mapping[int, int] | Sequence[tuple[int, int]] = ()
    """The output's side from each of some epochs on."""

    # NVCaffe keeps these layer settings here
    random_seed: int = -1
    use_gpu_transform: bool = False
    forward_packing: str | None = None

    phase: str | None = None
    """The phase that this transform is meant for, if it makes sense in only one."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                value = field.default if value is None else _checked(field, value)
                object.__setattr__(self, field.name, value)
        self._check_pairs()
        self._check_resize()
        settings.check_together(self.changes())
        for _, side in dict(self.size_schedule).items():
            self.scaled(side, self.side)

    def __repr__(self) -> str:
        return f"Transform({', '.join(f'{k}={v!r}' for k, v in self.changes().items())})"

    def changes(self) -> dict[str, object]:
        """Return the fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def crop(self) -> tuple[int, int]:
        """The crop's height and width; zeros if there is none."""
        return self.crop_size or self.crop_h, self.crop_size or self.crop_w

    @property
    def side(self) -> int:
        """The height that the crop or resize gives every output; 0 if they fix none."""
        return self.crop[0] or self.random_resized_crop or (*checks.several(self.resize), 0)[0]

    def scaled(self, size: int, was: int) -> Transform:
        """Return the transform whose resize and crop are larger by `size / was`."""
        if not was or self.resizes_at_random:
            raise ConfigError(
                "a new size needs a crop or a resize, other than NVCaffe's, to change"
            )
        names = ("crop_size", "crop_h", "crop_w", "resize_shorter", "random_resized_crop")
        sides: dict[str, Any] = {name: getattr(self, name) * size // was for name in names}
        sides["resize"] = [side * size // was for side in checks.several(self.resize)]
        return dataclasses.replace(self, **sides, size_schedule=())

    @property
    def normalises(self) -> bool:
        """Whether pixel values change after cropping."""
        return bool(self.mean_file or self.mean_value or self.std_value or self.scale != 1)

    @property
    def resizes_at_random(self) -> bool:
        """Whether NVCaffe's random resize is on."""
        return any(name.startswith(_NVCAFFE_RANGES) for name in self.changes())

    def _check_pairs(self) -> None:
        given = self.changes()
        for first, second in (
            ("mean_file", "mean_value"),
            ("force_color", "force_gray"),
            ("force_gray", "channel_order"),
            ("crop_size", "crop_h"),
            ("crop_size", "crop_w"),
        ):
            if first in given and second in given:
                raise ConfigError(f"{first} and {second} cannot both be set")
        if bool(self.crop_h) != bool(self.crop_w):
            raise ConfigError("crop_h and crop_w must be set together")
        counts = {len(checks.several(values)) for values in (self.mean_value, self.std_value)}
        if len(counts - {0, 1}) > 1:
            raise ConfigError("mean_value and std_value are for different numbers of channels")
        if 0 in checks.several(self.std_value):
            raise ConfigError("std_value cannot be 0")

    def _check_resize(self) -> None:
        given = self.changes()
        ours = [
            name for name in ("resize", "resize_shorter", "random_resized_crop") if name in given
        ]
        if len(ours) + self.resizes_at_random > 1:
            names = [*ours, "NVCaffe's random resize"]
            raise ConfigError(f"{names[0]} and {names[1]} cannot both be set")
        for name, applies, owner in (
            ("crop_area", self.random_resized_crop, "random_resized_crop"),
            ("crop_ratio", self.random_resized_crop, "random_resized_crop"),
            ("interpolation", ours, "resize, resize_shorter or random_resized_crop"),
            ("antialias", ours, "resize, resize_shorter or random_resized_crop"),
        ):
            if name in given and not applies:
                raise ConfigError(f"{name} has no effect without {owner}")
        sides = (checks.several(given[ours[0]]) * 2)[:2] if ours else ()
        crop = (min(self.crop),) * 2 if self.resize_shorter else self.crop
        if any(side + 2 * self.pad < wanted for side, wanted in zip(sides, crop, strict=False)):
            raise ConfigError(f"the crop of {self.crop} is larger than {ours[0]}={given[ours[0]]}")
        for name in _NVCAFFE_RANGES:
            low, high = getattr(self, f"{name}_lower"), getattr(self, f"{name}_upper")
            if low and high and low > high:
                raise ConfigError(f"{name}_lower ({low}) is above {name}_upper ({high})")
        self._warn_of_idle_nvcaffe_fields(bool(ours))
        if bool(self.img_rand_resize_lower) != bool(self.img_rand_resize_upper):
            raise ConfigError("img_rand_resize_lower and _upper must be set together")

    def _warn_of_idle_nvcaffe_fields(self, resizes_our_way: bool) -> None:
        """NVCaffe accepts these and ignores them, so its files must still load."""
        low, high = self.rand_resize_ratio_lower or 0, self.rand_resize_ratio_upper or 0
        for name, value in self.changes().items():
            if name.startswith("rand_resize_ratio") and (low < 1 or high <= 1):
                log.warning("%s has no effect unless 1 <= lower and 1 < upper", name)
            elif "_stretch_" in name and isinstance(value, float) and value <= 0:
                log.warning("%s turns that stretch off, as it is not above 0", name)
            elif name.startswith(("interpolation_algo", "allow_upscale")) and resizes_our_way:
                log.warning("%s has no effect: it belongs to NVCaffe's random resize", name)


TRANSFORM_FIELDS = frozenset(field.name for field in dataclasses.fields(Transform))


def _schedule(value: Any) -> tuple[tuple[int, int], ...]:
    try:
        pairs = dict(
            (e["epoch"], e["size"]) if isinstance(e, dict) else e
            for e in getattr(value, "items", lambda: value)()
        )
    except (TypeError, ValueError, KeyError):
        raise ConfigError(
            f"size_schedule must give a size for each of some epochs, not {value!r}"
        ) from None
    return tuple(
        sorted(
            (
                checks.whole_number("an epoch", epoch, 0),
                checks.whole_number("a size", size, 1, MAX_SIDE),
            )
            for epoch, size in pairs.items()
        )
    )


def _checked(field: dataclasses.Field[object], value: object) -> object:
    """Return one field's value in its normal form, which is hashable."""
    name = field.name
    if name in settings.NAMES:
        return settings.checked(name, value)
    if name == "views":
        return checks.whole_number(name, value, 1, 64)
    if name == "size_schedule":
        return _schedule(value)
    if name in _CHOICES:
        return checks.one_of(name, value, _CHOICES[name])
    if isinstance(field.default, bool):
        return checks.switch(name, value)
    if name in _SIDES or name.startswith("img_rand_resize"):
        return checks.whole_number(name, value, 0, MAX_SIDE)
    if name == "random_seed":
        return checks.whole_number(name, value, -1, 2**63 - 1)
    if name == "mean_file":
        if not isinstance(value, str | os.PathLike):
            raise ConfigError(f"mean_file must be a path, not {type(value).__name__}")
        return os.fspath(value)
    if name == "resize":
        sides = tuple(checks.whole_number(name, n, 1, MAX_SIDE) for n in checks.several(value))
        if len(sides) > 2:
            raise ConfigError(f"resize must be a side or (height, width), not {value!r}")
        return sides * 2 if len(sides) == 1 else sides
    if not isinstance(field.default, tuple):
        return checks.real_number(name, value)
    values = tuple(checks.real_number(name, number) for number in checks.several(value))
    if name.startswith("crop_") and not (len(values) == 2 and 0 < values[0] <= values[1]):
        raise ConfigError(f"{name} must be a range (low, high) above 0, not {value!r}")
    return values
