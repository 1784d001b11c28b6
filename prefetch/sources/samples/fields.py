"""Finding the image and the label in a plain sample, and turning them into a layer's rows."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch.errors import ConfigError
from prefetch.images.table import Images, Order
from prefetch.native.jit import Array
from prefetch.sources.samples.decoding import IMAGE_SUFFIXES, NPY_MAGIC, decode_field, read_npy
from prefetch.sources.samples.steps import missing

Choice = str | int | Callable[[Any], Any]
"""A field's name ("a;b" is the first present, "json.a" a part) or position, or a function."""

_SUFFIXES = tuple(suffix[1:] for suffix in IMAGE_SUFFIXES)
IMAGE_NAMES = (
    "image/encoded",
    "image",
    "image_raw",
    "img",
    *_SUFFIXES,
    "images",
    "data",
    "x",
    "npy",
)
LABEL_NAMES = ("image/class/label", "label", "cls", "cls2", "labels", "target", "fine_label", "y")
_CHANNEL_COUNTS = (1, 3, 4)


def image_name(names: Collection[str]) -> str | None:
    """Return the name that most likely holds the image."""
    compound = (n for n in sorted(names) if f".{n}".removesuffix(".gz").endswith(IMAGE_SUFFIXES))
    return next((name for name in IMAGE_NAMES if name in names), None) or next(compound, None)


def label_name(samples: Sequence[Any]) -> str | int | None:
    """Return the name or position at which samples like these have their label."""
    if samples and isinstance(samples[0], tuple | list):
        return 1 if len(samples[0]) > 1 else None
    names = {name for sample in samples if isinstance(sample, Mapping) for name in sample}
    return next((name for name in LABEL_NAMES if name in names), None)


def pick(sample: Any, choice: Choice) -> Any:
    """Return a field's decoded value. Raise LookupError or ValueError if there is none."""
    if callable(choice):
        return choice(sample)
    if isinstance(choice, int):
        return sample[choice if isinstance(sample, tuple | list) else str(choice)]
    if isinstance(sample, Mapping):
        for name in choice.split(";"):
            if name in sample:
                return decode_field(name, sample[name])
            outer, dot, inner = name.rpartition(".")
            if dot and has(sample, outer) and inner in (whole := pick(sample, outer)):
                return whole[inner]
    raise AbsentError(missing(sample, choice))


def has(sample: Any, choice: Choice) -> bool:
    """Say whether a sample has a field."""
    try:
        pick(sample, choice)
    except (AbsentError, LookupError):
        return False
    return True


class AbsentError(ValueError):
    """A sample lacks a field."""


def as_dict(sample: Any) -> Mapping[str, Any]:
    """Give a tuple's image and label their names."""
    parts = sample if isinstance(sample, tuple | list) else [sample]
    return (
        sample
        if isinstance(sample, Mapping)
        else dict(zip(("image", "label"), parts, strict=False))
    )


def image_of(sample: Any, choice: Choice | None) -> Any:
    """Return a sample's image: the chosen field, a tuple's first item, or the likeliest name."""
    if choice is not None:
        return pick(sample, choice)
    if not isinstance(sample, Mapping):
        return sample[0] if isinstance(sample, tuple | list) else sample
    if (name := image_name(sample.keys())) is None:
        raise ValueError(f"{missing(sample, 'image')}: say which it is with image=")
    return pick(sample, name)


def put_image(
    images: Images, row: int, value: Any, order: Order, layout: str | None = None
) -> None:
    """Point a row at a file's bytes, a Pillow image, or an array or tensor of pixels."""
    if isinstance(value, bytes | bytearray | memoryview):
        if value[:6] != NPY_MAGIC:
            images.put_file(row, bytes(value) if isinstance(value, bytearray) else value)
            return
        value = read_npy(value if isinstance(value, memoryview) else bytes(value))
    if hasattr(value, "getbands"):
        value, order, layout = (
            value if value.mode in ("L", "RGB") else value.convert("RGB"),
            Order.RGB,
            "HWC",
        )
    elif hasattr(value, "permute") and (not layout or value.shape[-1] not in _CHANNEL_COUNTS):
        layout = layout_of(value.shape) or "CHW"  # PyTorch's habit
    pixels = np.asarray(value)
    if pixels.dtype.kind not in "buif" or pixels.ndim not in (2, 3):
        raise ValueError(f"its image is neither a file nor 2 or 3 axes of numbers: {value!r:.60}")
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif not (layout or {pixels.shape[0], pixels.shape[2]} & {*_CHANNEL_COUNTS}):
        raise ValueError(f"which axis of {pixels.shape} has the channels? Pass stored_layout=")
    elif (layout or layout_of(pixels.shape) or "HWC") == "HWC":
        pixels = pixels.transpose(2, 0, 1)
    images.put_pixels(row, as_pixels(pixels), order)


def is_numeric(value: Any) -> bool:
    """Say whether a value is a number, or an even array of them."""
    try:
        return np.asarray(value).dtype.kind in "buif"
    except ValueError:
        return False


def as_pixels(values: Array) -> Array:
    """Return numbers as one of the two types that transforms take."""
    return values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)


def layout_of(shape: Sequence[int]) -> str | None:
    """Say whether three axes are "HWC" or "CHW", if their sizes tell."""
    first, last = shape[0] in _CHANNEL_COUNTS, shape[-1] in _CHANNEL_COUNTS
    return None if first == last else "CHW" if first else "HWC"


class Form(NamedTuple):
    """The type and shape that a label or field has in every record. Objects may be anything."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    @classmethod
    def of_labels(cls, source: str, examples: Sequence[Any]) -> Form:
        """Return the form of labels like these. A vector of one counts as a scalar."""
        if not all(map(is_numeric, examples)):
            raise ConfigError(
                f"{source}: labels must be numbers, not {examples[0]!r:.60}: pass classes= to "
                "number names, label= to choose another field, or label=False"
            )
        arrays = [np.asarray(example) for example in examples]
        shapes = [array.shape for array in arrays]
        shape = max(shapes, key=shapes.count)
        whole = all(array.dtype.kind != "f" for array in arrays)
        return cls(np.dtype(np.int64 if whole else np.float32), () if shape == (1,) else shape)

    @classmethod
    def of_field(cls, example: Any) -> Form:
        """Return the form that stacks numbers, and lists anything else."""
        if isinstance(example, numbers.Real) or hasattr(example, "permute"):  # or a tensor
            return cls.of_labels("", [example])._replace(shape=tuple(np.shape(example)))
        return cls(np.dtype(object))

    @classmethod
    def of_column(cls, values: Any) -> Form:
        """Return the form of an array's rows."""
        is_numbers = values.dtype.kind in "buif"
        return cls(
            values.dtype.newbyteorder("=") if is_numbers else np.dtype(object),
            tuple(values.shape[1:]),
        )

    def column(self, count: int) -> Array:
        """Return room for some values."""
        return np.zeros((count, *self.shape), self.dtype)

    def fitted(self, value: Any, what: str) -> Any:
        """Return a value as it goes in a column, or raise ValueError."""
        if self.dtype == object or (type(value) is int and not self.shape and abs(value) < 2**63):
            return value
        array = np.asarray(value)
        fits = array.dtype.kind in "buif" and array.size == np.prod(self.shape)
        fits = fits and (array.ndim < 2 or array.shape == self.shape)
        if not fits or (self.dtype.kind != "f" and np.any(array % 1)):
            raise ValueError(
                f"its {what} is {value!r:.60}, where {self.dtype} of shape {self.shape} is expected"
            )
        return array.reshape(self.shape)
