"""What all views of one source share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from prefetch.native.jit import Array
from prefetch.order import Sampling
from prefetch.sources.base import Source
from prefetch.sources.records import Records


class _Inherited:
    """The inner source's attribute of the same name, unless a view sets its own.

    It is looked up when it is needed, since finding it may take reading records.
    """

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, view: View | None, _owner: type | None = None) -> Any:
        return self if view is None else getattr(view.inner, self._name)


def _inherited() -> Any:
    return _Inherited()


class View(Source):
    """Passes everything on to another source, under the record numbers that `numbers` gives."""

    name, format, classes, is_remote = (_inherited() for _ in range(4))
    image_field, label_field, field_forms = (_inherited() for _ in range(3))
    pixel_order, pixel_layout, sample_shape = (_inherited() for _ in range(3))

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def numbers(self, indices: Array) -> Array:
        """Return the numbers that some of our records have in the inner source."""
        return indices

    def number(self, index: int) -> int:
        """Return the number that one of our records has in the inner source."""
        return int(self.numbers(np.array([index]))[0])

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, indices: Array) -> Records:
        """Read the inner records."""
        return self.inner.read(self.numbers(indices))

    def key(self, index: int) -> str:
        """Return the inner record's key."""
        return self.inner.key(self.number(index))

    def read_sample(self, index: int) -> Any:
        """Return the inner sample."""
        return self.inner.read_sample(self.number(index))

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the inner metadata."""
        return self.inner.read_metadata(self.numbers(indices))

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return the inner labels."""
        return self.inner.read_labels(
            self.numbers(np.arange(len(self)) if indices is None else indices)
        )

    def blank_labels(self) -> Array | None:
        """Return the form of the inner labels."""
        return self.inner.blank_labels()

    def hold_shards(self, now: Array, then: Array) -> object:
        """Hold the inner shards."""
        return self.inner.hold_shards(self.numbers(now), self.numbers(then))


class InPlace(View):
    """A view that changes what records hold, and leaves each where it is."""

    is_drawn = _inherited()

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the inner source's."""
        return self.inner.first_samples(count)

    def shard_bounds(self) -> Array | None:
        """Return the inner source's."""
        return self.inner.shard_bounds()

    def identity(self) -> object:
        """Return the inner source's."""
        return self.inner.identity()

    @property
    def seek_fingerprint(self) -> str | None:
        """The inner source's."""
        return self.inner.seek_fingerprint

    def as_drawn(self) -> tuple[Source, Sampling]:
        """Move below any resampling, so that each epoch is still drawn anew."""
        base, sampling = self.inner.as_drawn()
        if base is self.inner:
            return self, sampling
        moved = object.__new__(type(self))
        vars(moved).update(vars(self))
        moved.inner, moved.reopen = base, None
        return moved, sampling
