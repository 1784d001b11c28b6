"""Drawing the steps of each sample, by torchvision's rules."""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from prefetch.native.draws import Key, Operation, integer, sample_key, uniform
from prefetch.native.jit import Array, Row, brief_kernel, helper, inlined
from prefetch.order.permutation import encipher
from prefetch.transform.augment.settings import Augmentations

# `matrix` takes a pixel of the result to its place in the source, as in Pillow's affine transform.
STEP = np.dtype([("kind", "i8"), ("amount", "f8"), ("matrix", "f8", 6)])


class StepKind(IntEnum):
    """What is done to a sample's bytes."""

    NONE = 0
    WARP = 1
    BRIGHTNESS = 2
    SATURATION = 3
    CONTRAST = 4
    SHARPNESS = 5
    POSTERIZE = 6
    SOLARIZE = 7
    AUTOCONTRAST = 8
    EQUALIZE = 9
    HUE = 10
    BLUR = 11


# Each range, and the value that changes nothing.
_AFFINE = {"rotate": 0, "translate": 0, "zoom": 1, "shear": 0, "shear_y": 0}
_RANGES = _AFFINE | {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0, "blur_sigma": 0}
_NUMBERS = (
    "rand_augment", "rand_augment_magnitude", "trivial_augment", "jitter_prob", "grayscale_prob",
    "blur_prob", "solarize_prob", "solarize_threshold",
)  # fmt: skip
_RULES = np.dtype(
    [
        *(("seed", "i8"), ("warps", "i8")),
        *((name, "f8", 2) for name in _RANGES),
        *((name, "f8") for name in _NUMBERS),
    ]
)
_POLICY_SIZE, _TOP_MAGNITUDE = 14, 30
_SHEAR_X, _SHEAR_Y, _TRANSLATE_X, _TRANSLATE_Y, _ROTATE = range(1, 6)  # then BRIGHTNESS and on


class StepPlanner:
    """Draws the steps of one transform."""

    def __init__(self, settings: Augmentations, seed: int) -> None:
        rules = self._rules = np.zeros(1, _RULES)
        for name, neutral in _RANGES.items():
            rules[name] = getattr(settings, name) or neutral
        for name in _NUMBERS:
            rules[name] = getattr(settings, name)
        rules["seed"] = seed
        rules["warps"] = any(getattr(settings, name) for name in _AFFINE)
        self._most = 8 + max(1, settings.rand_augment)

    def draw(self, plans: Array, epochs: Array, positions: Array) -> Array:
        """Return a row of `STEP`s for each sample."""
        steps = np.zeros((len(plans), self._most), STEP)
        _draw_steps(plans, epochs, positions, self._rules, steps)
        return steps


@brief_kernel
def _draw_steps(
    plans: Array, epochs: Array, positions: Array, all_rules: Array, all_steps: Array
) -> None:
    rules = all_rules[0]
    for i in range(len(plans)):
        steps, where = all_steps[i], (rules.seed, epochs[i], positions[i])
        height, width = float(plans[i].height), float(plans[i].width)
        if rules.warps:
            _draw_affine(steps[0], rules, sample_key(*where, Operation.AFFINE), height, width)
        count = int(rules.rand_augment + rules.trivial_augment)
        for n in range(count):
            _draw_from_policy(
                steps[1 + n], rules, sample_key(*where, Operation.POLICY), 3 * n, height, width
            )
        rest, key = steps[1 + count :], sample_key(*where, Operation.JITTER)
        if uniform(key, 0, 0.0, 1.0) < rules.jitter_prob:
            first = sample_key(*where, Operation.JITTER_ORDER)
            _draw_factor(
                rest[encipher(first, 0, 4)], StepKind.BRIGHTNESS, rules.brightness, key, 1.0
            )
            _draw_factor(rest[encipher(first, 1, 4)], StepKind.CONTRAST, rules.contrast, key, 1.0)
            _draw_factor(
                rest[encipher(first, 2, 4)], StepKind.SATURATION, rules.saturation, key, 1.0
            )
            _draw_factor(rest[encipher(first, 3, 4)], StepKind.HUE, rules.hue, key, 0.0)
        if uniform(sample_key(*where, Operation.GRAYSCALE), 0, 0.0, 1.0) < rules.grayscale_prob:
            rest[4].kind = StepKind.SATURATION.value
        key = sample_key(*where, Operation.BLUR)
        if uniform(key, 0, 0.0, 1.0) < rules.blur_prob:
            _draw_factor(rest[5], StepKind.BLUR, rules.blur_sigma, key, 0.0)
        if uniform(sample_key(*where, Operation.SOLARIZE), 0, 0.0, 1.0) < rules.solarize_prob:
            rest[6].kind, rest[6].amount = StepKind.SOLARIZE.value, rules.solarize_threshold


@inlined
def _draw_factor(step: Row, kind: StepKind, bounds: Array, key: Key, neutral: float) -> None:
    step.amount = uniform(key, kind.value, bounds[0], bounds[1])
    step.kind = kind.value if step.amount != neutral else StepKind.NONE.value


@helper
def _set_warp(
    step: Row, degrees: float, shift: tuple[float, float], zoom: float, shear: tuple[float, float],
    centre: tuple[float, float],
) -> None:  # fmt: skip
    """Invert: shear, rotate anticlockwise and zoom about a centre, and then shift."""
    turn, across, down = -math.radians(degrees), shear[0], shear[1]
    a, c = math.cos(turn - down) / math.cos(down), math.sin(turn - down) / math.cos(down)
    b, d = -a * math.tan(across) - math.sin(turn), -c * math.tan(across) + math.cos(turn)
    x, y, m = centre[0] + shift[0], centre[1] + shift[1], step.matrix
    m[0], m[1], m[3], m[4] = d / zoom, -b / zoom, -c / zoom, a / zoom
    m[2], m[5] = centre[0] - m[0] * x - m[1] * y, centre[1] - m[3] * x - m[4] * y
    step.kind = StepKind.WARP.value


@helper
def _draw_affine(step: Row, rules: Row, key: Key, height: float, width: float) -> None:
    shift = (
        np.rint(uniform(key, 0, -1.0, 1.0) * rules.translate[0] * width),
        np.rint(uniform(key, 1, -1.0, 1.0) * rules.translate[1] * height),
    )
    shear = (
        math.radians(uniform(key, 2, rules.shear[0], rules.shear[1])),
        math.radians(uniform(key, 3, rules.shear_y[0], rules.shear_y[1])),
    )
    degrees = uniform(key, 4, rules.rotate[0], rules.rotate[1])
    zoom = uniform(key, 5, rules.zoom[0], rules.zoom[1])
    _set_warp(step, degrees, shift, zoom, shear, (width / 2, height / 2))


@helper
def _draw_from_policy(
    step: Row, rules: Row, key: Key, first: int, height: float, width: float
) -> None:
    """Draw one of the operations that RandAugment and TrivialAugment share."""
    wide, choice = rules.trivial_augment != 0, integer(key, first, 0, _POLICY_SIZE - 1)
    level = integer(key, first + 1, 0, _TOP_MAGNITUDE) if wide else rules.rand_augment_magnitude
    strength = level / _TOP_MAGNITUDE
    signed, origin = strength * (2 * integer(key, first + 2, 0, 1) - 1), (0.0, 0.0)
    if choice in (_SHEAR_X, _SHEAR_Y):
        angle = math.atan(signed * (0.99 if wide else 0.3))
        _set_warp(
            step, 0.0, origin, 1.0, (angle, 0.0) if choice == _SHEAR_X else (0.0, angle), origin
        )
    elif choice in (_TRANSLATE_X, _TRANSLATE_Y):
        side = width if choice == _TRANSLATE_X else height
        pixels = np.trunc(signed * (32.0 if wide else 150 / 331 * side))
        _set_warp(
            step,
            0.0,
            (pixels, 0.0) if choice == _TRANSLATE_X else (0.0, pixels),
            1.0,
            origin,
            origin,
        )
    elif choice == _ROTATE:
        _set_warp(
            step, signed * (135 if wide else 30), origin, 1.0, origin, (width / 2, height / 2)
        )
    elif choice:
        step.kind = StepKind.BRIGHTNESS.value + choice - _ROTATE - 1
        step.amount = 1 + signed * (0.99 if wide else 0.9)
        if step.kind == StepKind.POSTERIZE:
            step.amount = 8 - np.rint(strength * (6 if wide else 4))
        elif step.kind == StepKind.SOLARIZE:
            step.amount = 255 * (1 - strength)
