"""Sources whose records come as Python values, a user's own dataset object among them."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from prefetch import activity
from prefetch.background import ProcessLock
from prefetch.errors import PrefetchError, RecordError
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.options import Options
from prefetch.sources.records import Records
from prefetch.sources.samples.fields import Choice, Form, has, image_of, label_name, pick, put_image

EXAMPLES = 8  # the first records, from which the form of labels is taken


class PlainSamples(Source):
    """Reads each record through `read_sample`."""

    image_choice: Choice | None = None
    label_choice: Choice | bool | None = None  # False is none; None is the likeliest
    stored_layout: str | None = None

    @abstractmethod
    def read_sample(self, index: int) -> Any:
        """Return a dict, an (image, label) tuple, or a bare image."""

    def read(self, indices: Array) -> Records:
        """Take the image and label out of each sample."""
        images, (choice, form) = Images.blank(len(indices)), self._label
        labels = form and form.column(len(indices))
        is_all, sample_at = activity.is_about(indices), self.sample_reader(indices)
        for row in range(len(indices)):
            activity.narrow(row if is_all else None)
            try:
                sample = sample_at(row)
                image = image_of(sample, self.image_choice)
                put_image(images, row, image, self.pixel_order, self.stored_layout)
                if form and labels is not None:
                    labels[row] = form.fitted(pick(sample, choice), "label")
            except RecordError as error:
                images.fail(row, error.cause)
            except (ValueError, LookupError, TypeError, OSError) as error:
                images.fail(row, str(error))
        return Records(images, labels)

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
        form = self._label[1]
        return form and form.column(0)

    @functools.cached_property
    def _label(self) -> tuple[Any, Form | None]:
        examples = list(self.first_samples(EXAMPLES))
        choice = label_name(examples) if self.label_choice is None else self.label_choice
        if choice is None or isinstance(choice, bool):
            return None, None
        labels = [pick(example, choice) for example in examples if has(example, choice)]
        return choice, Form.of_labels(self.name, labels or [0])


class ObjectSource(PlainSamples):
    """Any object with `__len__` and `__getitem__`, such as a PyTorch dataset or a list."""

    format, label_field = "Python object", None
    accepts = ("image", "stored_layout", "thread_safe")

    def __init__(self, dataset: Any, options: Options) -> None:
        self.name, self._dataset, self._length = type(dataset).__name__, dataset, len(dataset)
        self.image_choice, self.stored_layout = options.image, options.stored_layout
        self.pixel_order, self.classes = options.order_or_rgb, getattr(dataset, "classes", None)
        self.label_choice = None if options.label is None and not options.classes else False
        self._turn = contextlib.nullcontext() if options.thread_safe else ProcessLock()

    def __len__(self) -> int:
        return self._length

    def read_sample(self, index: int) -> Any:
        """Return the object's item. A dict gains a key."""
        try:
            with self._turn:
                item = self._dataset[index]
        except (PrefetchError, MemoryError):
            raise
        except Exception as error:
            raise self.record_error(index, f"{type(error).__name__}: {error}") from error
        return {"__key__": str(index), **item} if isinstance(item, Mapping) else item

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Use the list that torchvision's datasets keep, which spares decoding every image."""
        targets = getattr(self._dataset, "targets", None)
        changed = getattr(self._dataset, "target_transform", None) or self.label_choice is False
        if targets is None or changed or len(targets) != len(self):
            return super().read_labels(indices)
        return np.asarray(targets)[slice(None) if indices is None else indices]
