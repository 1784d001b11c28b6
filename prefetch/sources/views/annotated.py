"""The view that applies `label=`, `label_offset=`, `classes=` and `fields=` to any format."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from prefetch import checks
from prefetch.errors import ConfigError, RecordError
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.plain import EXAMPLES
from prefetch.sources.options import Options
from prefetch.sources.records import NO_LABEL, Records
from prefetch.sources.samples.decoding import INTEGER_SUFFIXES
from prefetch.sources.samples.fields import AbsentError, Choice, Form, has, pick
from prefetch.sources.views.lazy import lazy_samples
from prefetch.sources.views.view import InPlace

_SEARCHED_FOR_A_FIELD = 1000
_REQUIRED = object()


class _Field(NamedTuple):
    choice: Choice
    form: Form
    default: Any = _REQUIRED
    element: Any = None  # the type that a list of arrays was asked to have


def annotated(source: Source, options: Options) -> Source:
    """Return the source with the labels and fields that were asked for."""
    label: Any = source.label_field if options.label is None else options.label
    is_own = label is None or (label == source.label_field and source.blank_labels() is not None)
    is_own = is_own or (label == "label" and options.label is None and source.format == "custom")
    fields = {name: how for name, how in options.fields.items() if name not in source.field_forms}
    has_its_classes = not options.classes or list(options.classes) == list(source.classes or ())
    if is_own and has_its_classes and not (options.label_offset or fields):
        return source
    return Annotated(source, dataclasses.replace(options, fields=fields), None if is_own else label)


class Annotated(InPlace):
    """The inner images, with columns that are taken from plain samples."""

    def __init__(self, inner: Source, options: Options, label: Choice | bool | None) -> None:
        super().__init__(inner)
        self.fingerprint, self._offset = inner.fingerprint, options.label_offset
        self._keeps_labels, self._label, self._renumbered = label is None, None, None
        self._numbers = {name: number for number, name in enumerate(options.classes or ())}
        self._fields = {name: self._field(name, how) for name, how in options.fields.items()}
        self.field_forms = {**inner.field_forms, **{k: v.form for k, v in self._fields.items()}}
        if label is None and options.classes and inner.classes:
            if strangers := [name for name in inner.classes if name not in self._numbers]:
                raise ConfigError(f"{self.name} has classes that classes= lacks: {strangers[:5]}")
            self._renumbered = np.array([self._numbers[name] for name in inner.classes])
        if label is False:
            self.label_field = None
        elif label is not None:
            values = [self._numbered(value) for value in self._examples(label, EXAMPLES)]
            self._label = _Field(label, Form.of_labels(self.name, values))
            is_whole_field = isinstance(label, str) and label in next(inner.first_samples(EXAMPLES))
            self.label_field = str(label) if is_whole_field else "label"
        classes = options.classes or (inner.classes if label is None else None)
        self.classes = None if self._offset else classes
        if self._offset and self.blank_labels() is None:
            raise ConfigError(f"{self.name}: label_offset is set, but there are no labels")

    def read(self, indices: Array) -> Records:
        """Read the inner records, and then what else is wanted of those that are sound."""
        images, labels, fields = self.inner.read(indices)
        wanted = {**self._fields, **({"": self._label} if self._label else {})}
        columns = {name: field.form.column(len(indices)) for name, field in wanted.items()}
        rows = [row for row in range(len(indices)) if row not in images.failures] if wanted else []
        for row, sample in zip(rows, lazy_samples(self.inner, indices[rows]), strict=True):
            try:
                for name, field in wanted.items():
                    columns[name][row] = self._value(sample, name, field)
            except RecordError as error:
                images.fail(row, error.cause)
            except (ValueError, LookupError, TypeError) as error:
                images.fail(row, str(error))
        labels = labels if self._keeps_labels else columns.pop("", None)
        return Records(images, self._shifted(labels), {**fields, **columns})

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return labels without reading images, if the format can."""
        if self._keeps_labels or not self._label:
            return self._shifted(self.inner.read_labels(indices)) if self._keeps_labels else None
        numbers = np.arange(len(self)) if indices is None else indices
        labels = self._label.form.column(len(numbers))
        for row, sample in enumerate(lazy_samples(self.inner, numbers)):
            try:
                labels[row] = self._value(sample, "", self._label)
            except (ValueError, LookupError, TypeError, RecordError):
                labels[row] = NO_LABEL
        return self._shifted(labels)

    def blank_labels(self) -> Array | None:
        """Return no labels, in their form."""
        if self._keeps_labels:
            return self.inner.blank_labels()
        return self._label and self._label.form.column(0)

    def read_sample(self, index: int) -> Any:
        """Return the inner sample, with the fields that it lacks filled in."""
        return self._completed(self.inner.read_sample(index))

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return the inner metadata, unless samples differ from the inner ones."""
        if self._changes_samples:
            return [self._completed(s) for s in lazy_samples(self.inner, indices)]
        return self.inner.read_metadata(indices)

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the inner source's, completed."""
        return map(self._completed, self.inner.first_samples(count))

    @property
    def _changes_samples(self) -> bool:
        return bool(self._fields) or self._changes_labels

    @property
    def _changes_labels(self) -> bool:
        return bool(self._offset or self._label) or self._renumbered is not None

    def _completed(self, sample: Any) -> Any:
        """Put in defaults, and the label as a layer gets it, so that later views find them."""
        if not (isinstance(sample, dict) and self._changes_samples):
            return sample
        for name, field in self._fields.items():
            if field.default is not _REQUIRED and not has(sample, name):
                sample[name] = field.default
        if self._changes_labels and (
            choice := self._label.choice if self._label else self.label_field
        ):
            with contextlib.suppress(ValueError, LookupError, TypeError):  # a layer reports it
                label = np.asarray(self._numbered(self._picked(sample, choice)))
                shifted = np.asarray(self._shifted(label))
                sample[self.label_field] = shifted if shifted.ndim else shifted.item()
        return sample

    def _shifted(self, labels: Array | None) -> Array | None:
        if labels is None or (self._renumbered is None and not self._offset):
            return labels
        own = labels if self._renumbered is None else self._renumbered.take(labels, mode="clip")
        return np.where(labels == NO_LABEL, NO_LABEL, own + self._offset)

    def _numbered(self, label: Any) -> Any:
        if not isinstance(label, str | bytes):
            return label
        text = (label.decode(errors="replace") if isinstance(label, bytes) else label).strip()
        if not self._numbers:
            return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text
        if text not in self._numbers:
            raise ValueError(f"its class {text!r} is not among classes=")
        return self._numbers[text]

    def _picked(self, sample: Any, choice: Choice) -> Any:
        """Take a tar's `.cls` as text, since it may hold a class's name."""
        if choice in INTEGER_SUFFIXES and choice in sample and isinstance(sample[choice], bytes):
            is_number = sample[choice].strip().lstrip(b"-").isdigit()
            return int(sample[choice]) if is_number else sample[choice]
        return pick(sample, choice)

    def _value(self, sample: Any, name: str, field: _Field) -> Any:
        try:
            value = self._picked(sample, field.choice)
        except AbsentError:
            if field.default is _REQUIRED:
                raise
            return field.default
        if field.element is not None:
            return np.atleast_1d(value).astype(field.element, casting="same_kind")
        return field.form.fitted(value if name else self._numbered(value), name or "label")

    def _examples(self, choice: Choice, count: int) -> list[Any]:
        samples = self.inner.first_samples(_SEARCHED_FOR_A_FIELD)
        values: list[Any] = []
        try:
            for sample in itertools.takewhile(lambda _: len(values) < count, samples):
                with contextlib.suppress(AbsentError):
                    values.append(self._picked(sample, choice))
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{self.name}: cannot take {choice!r} from a record: {error}"
            ) from error
        if not values:
            first = next(self.inner.first_samples(EXAMPLES), None)
            names = (
                [name for name in first if name[:2] != "__"] if isinstance(first, Mapping) else []
            )
            hint = f"; the nearest is {checks.nearest(str(choice), names)!r}" if names else ""
            raise ConfigError(
                f"{self.name}: none of its first records has the field {choice!r}{hint}. "
                "If only later ones do, give its type or default, as in fields={name: float}"
            )
        return values

    def _field(self, name: str, how: Any) -> _Field:
        objects = Form(np.dtype(object))
        if how is None:
            example = self._examples(name, 1)[0]
            if isinstance(example, np.ndarray):
                return _Field(name, objects, np.empty(0, example.dtype))
            form = Form.of_field(example)
            return _Field(name, form, _empty(type(example)) if form == objects else _REQUIRED)
        if how in (bytes, str) if isinstance(how, type) else False:
            return _Field(name, objects, _empty(how))
        if isinstance(how, type | np.dtype):
            element = np.dtype(np.float32 if how is float else how)
            return _Field(name, objects, np.empty(0, element), element)
        if np.asarray(how).dtype.kind not in "buif":
            return _Field(name, objects, how)
        return _Field(name, Form.of_labels(self.name, [how])._replace(shape=np.shape(how)), how)


def _empty(kind: type) -> Any:
    return np.empty(0, kind) if kind in (bytes, str) else kind()
