"""Sources whose records come as Python values, a user's own dataset object among them."""

from __future__ import annotations

import contextlib
import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prefetch import activity, derived
from prefetch.errors import PrefetchError, RecordError
from prefetch.images.table import Images, Kind
from prefetch.locks import cached_property, lock_of
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.options import Options
from prefetch.sources.records import Records
from prefetch.sources.samples.fields import (
    Form,
    has,
    image_of,
    is_numeric,
    label_name,
    pick,
    put_image,
)

EXAMPLES = 8  # the first records, from which the form of labels is taken
_MOST_WRAPPERS = 8


class PlainSamples(Source):
    """Reads each record through `read_sample`. The first few say where the parts are."""

    @abstractmethod
    def read_sample(self, index: int) -> Any:
        """Return a dict, an (image, label) tuple, or a bare image."""

    def read(self, indices: Array) -> Records:
        """Take the image, label and fields out of each sample."""
        images, forms = Images.blank(len(indices)), dict[Any, Form](self.field_forms)
        label = self.label_field if self._label_form else None
        columns = {name: form.column(len(indices)) for name, form in forms.items()}
        labels = self._label_form and self._label_form.column(len(indices))
        is_all, sample_at = activity.is_about(indices), self.sample_reader(indices)
        for row in range(len(indices)):
            activity.narrow(row if is_all else None)
            try:
                sample = sample_at(row)
                put_image(images, row, self._image(sample), self.pixel_order, self.pixel_layout)
                if label is not None and self._label_form and labels is not None:
                    labels[row] = self._label_form.fitted(pick(sample, label), "label")
                for name, form in forms.items():
                    columns[name][row] = form.fitted(pick(sample, name), name)
            except RecordError as error:
                images.fail(row, error.cause, error.__cause__)
            except (ValueError, LookupError, TypeError, OSError) as error:
                images.fail(row, str(error))
        return Records(images, labels, columns)

    def sample_reader(self, indices: Array) -> Callable[[int], Any]:
        """Return a function from a row of some records to its sample, which may lack a key."""
        return lambda row: self.read_sample(int(indices[row]))

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return whole samples."""
        return [self.read_sample(index) for index in indices.tolist()]

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Read each record for its label."""
        return Source.read_labels(self, indices)

    def blank_labels(self) -> Array | None:
        """Return no labels, in the form of the first records'."""
        return self._label_form and self._label_form.column(0)

    @cached_property
    def label_field(self) -> str | int | None:  # type: ignore[override]
        """The likeliest."""
        return label_name(list(self.first_samples(EXAMPLES)))

    @cached_property
    def sample_shape(self) -> tuple[int, ...] | None:  # type: ignore[override]
        """That of the first record, if it has too few or too many axes for an image."""
        for sample in self.first_samples(1):
            with contextlib.suppress(ValueError, LookupError, AttributeError):
                shape = tuple(image_of(sample, self.image_field).shape)
                return None if len(shape) in (2, 3) else shape
        return None

    def _image(self, sample: Any) -> Any:
        image = image_of(sample, self.image_field)
        if self.sample_shape is None:
            return image
        if np.shape(image) != self.sample_shape:
            raise ValueError(f"its shape is {np.shape(image)}, and the first's {self.sample_shape}")
        return np.asarray(image).reshape(1, -1)

    @cached_property
    def _label_form(self) -> Form | None:
        if (choice := self.label_field) is None:
            return None
        labels = [pick(each, choice) for each in self.first_samples(EXAMPLES) if has(each, choice)]
        return Form.of_labels(self.name, labels or [0]) if all(map(is_numeric, labels)) else None


def _in_turn(read: Callable[[int], Any], dataset: Any, depth: int = 0) -> Callable[[int], Any]:
    """Guard reading by an object's lock, and by that of what it wraps, as a `Subset` does."""
    inner = getattr(dataset, "__dict__", {}).get("dataset")
    if hasattr(inner, "__getitem__") and not isinstance(inner, str) and depth < _MOST_WRAPPERS:
        read = _in_turn(read, inner, depth + 1)
    return functools.partial(lock_of(dataset).run, read)


class ObjectSource(PlainSamples):
    """Any object with `__len__` and `__getitem__`, such as a PyTorch dataset or a list."""

    format = "Python object"
    accepts = ("image", "stored_layout", "thread_safe")

    def __init__(self, dataset: Any, options: Options) -> None:
        self.name, self._dataset, self._length = type(dataset).__name__, dataset, len(dataset)
        self.pixel_order, self.pixel_layout = options.order_or_rgb, options.stored_layout
        self.classes = getattr(dataset, "classes", None)
        read = functools.partial(operator.getitem, dataset)
        self._item = read if options.thread_safe else _in_turn(read, dataset)
        image_at = options.image if type(options.image) is int else 0
        label_at = options.label if type(options.label) is int else int(not image_at)
        self._names = {label_at: "label", image_at: "image"}
        self.image_field = None if type(options.image) is int else options.image

    def __len__(self) -> int:
        return self._length

    def read_sample(self, index: int) -> Any:
        """Return the object's item as a dict. A tuple's further parts are named by position."""
        try:
            item = self._item(index)
        except (PrefetchError, MemoryError):
            raise
        except Exception as error:
            raise self.record_error(index, f"{type(error).__name__}: {error}") from error
        if not isinstance(item, Mapping):
            parts = item if isinstance(item, tuple | list) else [item]
            item = {self._names.get(at, str(at)): part for at, part in enumerate(parts)}
        return {"__key__": str(index), **item}

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Use the list that torchvision's datasets keep, which spares decoding every image."""
        dataset = self._dataset
        is_theirs = str(getattr(dataset.__getitem__, "__module__", "")).startswith("torchvision.")
        if not (is_theirs and hasattr(dataset, "targets")) or dataset.target_transform:
            return super().read_labels(indices)
        return np.asarray(dataset.targets)[slice(None) if indices is None else indices]

    def identity(self) -> object:
        """Return some labels, and a list's images. Other objects may draw theirs at random."""
        images, labels, _ = self.read(np.unique(np.arange(EXAMPLES) * len(self) // EXAMPLES))
        marks = [] if labels is None else [labels]
        for row, kind in enumerate(
            images.rows["kind"] if isinstance(self._dataset, list | tuple) else ()
        ):
            marks += [(images.file if kind >= Kind.ENCODED else images.pixels)(row)] if kind else []
        return [derived.digest(mark) for mark in marks]
