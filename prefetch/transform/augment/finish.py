"""Planning what is done to a batch once it is normalised: erasing, mixing, and soft labels.

The first sample is mixed with the last, the second with the last but one, and so on.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from prefetch.errors import ConfigError
from prefetch.native.draws import Operation, integer, sample_key, scramble, uniform
from prefetch.native.jit import Array, brief_kernel, signed
from prefetch.transform.backend import FINISH, Shape
from prefetch.transform.views import OutputView

_TRIES = 10


class Finished(NamedTuple):
    """A `FINISH` for each sample, if anything is to be done, and the labels that go with it."""

    rows: Array | None
    labels: Array | None


class Labelled(Protocol):
    """What is asked of a source."""

    classes: Sequence[str] | None

    def __len__(self) -> int: ...

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return some records' labels."""


def _has_classes(source: Labelled) -> bool:
    """Caffe's HDF5 files store classes as floats, and mixing those as numbers would be nonsense."""
    return not np.any(np.asarray(source.read_labels(np.arange(min(len(source), 32)))) % 1)


class Finisher:
    """Plans the batches of one view."""

    def __init__(
        self,
        view: OutputView,
        source: Labelled,
        labels: Array | None,
        carries_labels: bool = True,
    ) -> None:
        settings = self._settings = view.transform
        self._seed, self.classes = view.seed, 0
        is_scalar = labels is not None and math.prod(labels.shape[1:]) == 1
        softens = carries_labels and (settings.num_classes or settings.label_smoothing)
        if softens and not is_scalar:
            raise ConfigError("num_classes and label_smoothing need one class for each record")
        if is_scalar and (softens or (settings.mixes and _has_classes(source))):
            self.classes = settings.num_classes or len(source.classes or ())
            if not self.classes:
                raise ConfigError("soft labels need num_classes, as the source names no classes")
        values = settings.erase_value or 0.0
        self._erase_values = np.pad(np.ravel(values), (0, 4 - np.size(values)), "edge")

    def blank_labels(self, labels: Array | None) -> Array | None:
        """Return no labels, in the form that batches get."""
        return None if labels is None else self._mixed(labels[:0], 1.0)

    def plan(self, shape: Shape, epochs: Array, positions: Array, labels: Array | None) -> Finished:
        """Draw for the samples at some positions."""
        settings, rows, weight = self._settings, None, 1.0
        if len(epochs) and (settings.erase_prob or settings.mixes):
            rows = np.zeros(len(epochs), FINISH)
            rows["weight"], rows["values"] = 1, self._erase_values
            bounds = np.array([settings.erase_area, settings.erase_ratio])
            rules = (self._seed, settings.erase_prob, bounds, settings.erase_noise)
            _draw_erasures(epochs, positions, *rules, shape[1], shape[2], rows)
            if settings.mixes:
                weight = self._draw_mix(shape, f"{self._seed}/{epochs[0]}/{positions[0]}", rows)
        return Finished(rows, None if labels is None else self._mixed(labels, weight))

    def _draw_mix(self, shape: Shape, key: str, rows: Array) -> float:
        """Return the share of each sample that stays its own."""
        settings, generator, (_, height, width) = self._settings, random.Random(key), shape
        if generator.random() >= settings.mix_prob:
            return 1.0
        if not settings.cutmix_alpha or (settings.mixup_alpha and generator.random() < 0.5):
            rows["weight"] = generator.betavariate(settings.mixup_alpha, settings.mixup_alpha)
            return float(rows["weight"][0])
        reach = (
            math.sqrt(1 - generator.betavariate(settings.cutmix_alpha, settings.cutmix_alpha)) / 2
        )
        y, x = generator.randrange(height), generator.randrange(width)
        top, bottom = max(0, y - int(reach * height)), min(height, y + int(reach * height))
        left, right = max(0, x - int(reach * width)), min(width, x + int(reach * width))
        rows["swapped"] = top, left, bottom, right
        return 1 - (bottom - top) * (right - left) / (height * width)

    def _mixed(self, labels: Array, weight: float) -> Array:
        if not self.classes:
            if not self._settings.mixes:
                return labels
            return np.asarray(weight * labels + (1 - weight) * labels[::-1], np.float32)
        smoothing, rows = self._settings.label_smoothing, np.arange(len(labels))
        labels = labels.astype(np.int64).ravel()
        soft = np.full((len(labels), self.classes), smoothing / self.classes, np.float32)
        soft[rows, labels] += (1 - smoothing) * weight
        soft[rows, labels[::-1]] += (1 - smoothing) * (1 - weight)
        return soft


@brief_kernel
def _draw_erasures(
    epochs: Array, positions: Array, seed: int, probability: float, bounds: Array, noise: bool,
    height: int, width: int, rows: Array,
) -> None:  # fmt: skip
    """Follow torchvision's RandomErasing."""
    for i in range(len(rows)):
        key, box = sample_key(seed, epochs[i], positions[i], Operation.ERASE), rows[i].erased
        for attempt in range(1, 1 + _TRIES if uniform(key, 0, 0.0, 1.0) < probability else 0):
            area = height * width * uniform(key, 4 * attempt, bounds[0, 0], bounds[0, 1])
            ratio = math.exp(
                uniform(key, 4 * attempt + 1, math.log(bounds[1, 0]), math.log(bounds[1, 1]))
            )
            down, across = (
                int(np.rint(math.sqrt(area * ratio))),
                int(np.rint(math.sqrt(area / ratio))),
            )
            if down < height and across < width:
                box[0] = integer(key, 4 * attempt + 2, 0, height - down)
                box[1] = integer(key, 4 * attempt + 3, 0, width - across)
                box[2], box[3] = box[0] + down, box[1] + across
                rows[i].noise = signed(scramble(key, 1)) | 1 if noise else 0
                break
