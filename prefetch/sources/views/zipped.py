"""Sources side by side."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.errors import ConfigError
from prefetch.images.table import Kind
from prefetch.native.jit import Array
from prefetch.order import Sampling
from prefetch.sources.base import Source
from prefetch.sources.records import Records
from prefetch.sources.samples.fields import Form, as_dict
from prefetch.sources.views.combined import opened_all
from prefetch.sources.views.view import InPlace


class Zipped(InPlace):
    """One source's images, with a label or further fields from others that are read in step."""

    is_drawn = False

    def __init__(self, inner: Source, others: Mapping[str, Any]) -> None:
        super().__init__(inner)
        self.fingerprint = inner.fingerprint
        self._others = {name: _column_source(other) for name, other in others.items()}
        for name, other in self._others.items():
            if isinstance(other, Source) and other.is_drawn:
                raise ConfigError(f"the {name} of a zip is shuffled or resampled: zip first")
            if len(other) != len(inner):
                raise ConfigError(
                    f"{inner.name} has {len(inner):,} records, and its {name} has {len(other):,}"
                )
        self._forms = {name: _form_of(other, name) for name, other in self._others.items()}
        self.field_forms = {
            **inner.field_forms,
            **{k: v for k, v in self._forms.items() if k != "label"},
        }
        if "label" in others:
            self.classes = None
        if "label" in others or isinstance(inner.label_field, int):
            self.label_field = "label"

    def read(self, indices: Array) -> Records:
        """Read the same records of every source."""
        images, labels, fields = self.inner.read(indices)
        columns = {}
        for name in self._others:
            columns[name], failures = self._column(name, indices)
            for row, cause in failures.items():
                images.fail(row, cause)
        labels = columns.pop("label", labels)
        return Records(images, labels, {**fields, **columns})

    def read_sample(self, index: int) -> Any:
        """Return the inner sample, with the other values added."""
        return self._extended([self.inner.read_sample(index)], np.array([index]))[0]

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the inner metadata, with the other values added."""
        return self._extended(self.inner.read_metadata(indices), indices)

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return the labels, from whichever source has them."""
        if "label" not in self._others:
            return self.inner.read_labels(indices)
        return self._sound_column("label", np.arange(len(self)) if indices is None else indices)

    def blank_labels(self) -> Array | None:
        """Return no labels, in their form."""
        form = self._forms.get("label")
        return form.column(0) if form else self.inner.blank_labels()

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield whole samples."""
        return Source.first_samples(self, count)

    def identity(self) -> object:
        """Return the inner source's, and a few of the other values."""
        some = np.unique(np.arange(8) * len(self) // 8)
        columns = (self._column(name, some)[0] for name in self._others)
        return [self.inner.identity(), *(derived.digest(x) for x in columns if x.dtype != object)]

    def as_drawn(self) -> tuple[Source, Sampling]:
        """Stay above any resampling, as the other sources match its result."""
        return Source.as_drawn(self)

    def _extended(self, samples: list[Any], indices: Array) -> list[Any]:
        columns = {name: self._sound_column(name, indices) for name in self._others}
        added = [{name: each[row] for name, each in columns.items()} for row in range(len(indices))]
        return [{**as_dict(sample), **more} for sample, more in zip(samples, added, strict=True)]

    def _sound_column(self, name: str, indices: Array) -> Array:
        column, failures = self._column(name, indices)
        for row, cause in failures.items():
            raise self.record_error(int(indices[row]), cause)
        return column

    def _column(self, name: str, indices: Array) -> tuple[Array, dict[int, str]]:
        other, form, failures = self._others[name], self._forms[name], {}
        if isinstance(other, np.ndarray):
            return other[indices].astype(form.dtype, copy=False), {}
        column, images = form.column(len(indices)), other.read(indices).images
        for row in range(len(indices)):
            try:
                if row in images.failures:
                    raise ValueError(f"its {name} in {other.name}: {images.failures[row]}")
                if form.dtype == object:
                    column[row] = images.file(row).tobytes()
                else:
                    column[row] = form.fitted(images.pixels(row).squeeze(), name)
            except ValueError as error:
                failures[row] = str(error)
        return column, failures


def _column_source(other: Any) -> Source | Array:
    if isinstance(other, Source | str) or hasattr(other, "__fspath__"):
        return opened_all([other])[0]
    try:
        values = np.asarray(other)
    except ValueError:  # of uneven lengths
        return np.fromiter(other, object, len(other))
    if not values.ndim:
        raise ConfigError(f"zip takes a value for each record, not {other!r:.60}")
    return values if values.dtype.kind in "buif" else values.astype(object)


def _form_of(other: Source | Array, name: str) -> Form:
    if isinstance(other, np.ndarray):
        form = Form.of_column(other)
    else:
        images = other.read(np.zeros(1, np.int64)).images
        if images.failures:
            raise other.record_error(0, images.failures[0])
        is_file = images.rows["kind"][0] >= Kind.ENCODED
        first = np.array(None) if is_file else images.pixels(0).squeeze()
        form = Form(first.dtype, first.shape)
    if name == "label" and form.dtype == object:
        raise ConfigError("labels must be numbers of one shape: give these another name in zip()")
    return (
        form._replace(dtype=np.dtype(np.int64))
        if name == "label" and form.dtype.kind != "f"
        else form
    )
