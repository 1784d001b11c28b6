"""Views that pass each plain sample through a function."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.errors import RecordError
from prefetch.locks import cached_property
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.plain import EXAMPLES, PlainSamples
from prefetch.sources.samples.decoding import SampleDecoder
from prefetch.sources.samples.fields import (
    Choice,
    Form,
    has,
    image_of,
    is_numeric,
    label_name,
    layout_of,
    pick,
)
from prefetch.sources.samples.handlers import Handler, reraise_exception
from prefetch.sources.samples.steps import apply
from prefetch.sources.views.view import InPlace

log = logging.getLogger("prefetch")


class DroppedError(RecordError):
    """A step left a sample out. Iteration passes over it; to a layer it is a bad record."""

    ends_pass = False


def _dropped(error: RecordError, handler: Handler, cause: Exception) -> DroppedError:
    error.__cause__ = cause
    dropped = DroppedError(*error.args)
    dropped.ends_pass = not handler(error)
    return dropped


class Mapped(PlainSamples, InPlace):
    """The results of a function of each sample."""

    def __init__(self, inner: Source, function: Callable[[Any], Any], handler: Handler) -> None:
        InPlace.__init__(self, inner)
        self._function, self._handler = function, handler

    @cached_property
    def _example(self) -> Any:
        return next(self.first_samples(EXAMPLES), {})

    @cached_property
    def image_field(self) -> Choice | None:  # type: ignore[override]
        """The inner source's, unless the function has dropped it or made an "image" of its own."""
        choice = self.inner.image_field
        return choice if self._keeps(choice, "image") else None

    @cached_property
    def label_field(self) -> str | int | None:  # type: ignore[override]
        """The inner source's, unless the function has dropped it or made a "label" of its own."""
        choice, example = self.inner.label_field, self._example
        if self._keeps(choice, "label"):
            return choice
        new = (
            [{name: 0 for name in example if self._is_new(name)}]
            if isinstance(example, Mapping)
            else [example]
        )
        choice = label_name(new)
        if choice is not None and not is_numeric(pick(example, choice)):
            log.warning(
                "%s: the label of its samples is not a number, so batches have none", self.name
            )
        return choice

    @cached_property
    def field_forms(self) -> Mapping[str, Form]:  # type: ignore[override]
        """Those of the inner source that the function keeps, with the shape that it gives them."""
        kept = {k: form for k, form in self.inner.field_forms.items() if has(self._example, k)}
        for name, form in kept.items():
            if form.dtype != object:
                value = pick(self._example, name)
                fits = is_numeric(value) and np.size(value) == np.prod(form.shape)
                same = fits and np.can_cast(np.asarray(value).dtype, form.dtype, "same_kind")
                kept[name] = form if same else Form.of_column(np.asarray(value)[None])
        return kept

    @cached_property
    def pixel_layout(self) -> str | None:  # type: ignore[override]
        """What the first image's sizes say, as a function may well move the axes."""
        with contextlib.suppress(ValueError, LookupError, AttributeError):
            shape = image_of(self._example, self.image_field).shape
            return layout_of(shape) or self.inner.pixel_layout
        return None

    def _keeps(self, choice: Choice | None, usual: str) -> bool:
        is_named = isinstance(self._example, Mapping) and not isinstance(choice, int | None)
        with contextlib.suppress(Exception):  # the choice may be a function, and of other fields
            return (
                is_named
                and has(self._example, choice or "")
                and not (has(self._example, usual) and self._is_new(usual))
            )
        return False

    def _is_new(self, name: str) -> bool:
        before: Any = next(self.inner.first_samples(EXAMPLES), {})
        return not (isinstance(before, Mapping) and name in before)

    def read_sample(self, index: int) -> Any:
        """Return the function's result."""
        sample = self.inner.read_sample(index)
        try:
            result = apply(self._function, sample)
        except Exception as error:
            named = self.record_error(index, f"{type(error).__name__}: {error}")
            raise _dropped(named, self._handler, error) from error
        if result is None:
            raise DroppedError(
                self.name, self.key(index), index, "map gave None: use select instead"
            )
        return result

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return whole samples, unless the function only decodes."""
        if isinstance(self._function, SampleDecoder) and self._handler is reraise_exception:
            return [
                self._function(dict(dict.items(part))) for part in self.inner.read_metadata(indices)
            ]
        return super().read_metadata(indices)

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the function's results for the inner source's."""
        for sample in self.inner.first_samples(count):
            result = None
            with contextlib.suppress(Exception):  # reported when that record's turn comes
                result = apply(self._function, sample)
            if result is not None:
                yield result

    @property
    def seek_fingerprint(self) -> str | None:
        """One of its own, as the function may choose other images."""
        inner = self.inner.seek_fingerprint
        return inner and derived.fingerprint(inner, "mapped")


class Caught(InPlace):
    """The same records, with a handler for those that cannot be read."""

    def __init__(self, inner: Source, handler: Handler) -> None:
        super().__init__(inner)
        self._handler, self.fingerprint = handler, inner.fingerprint

    def read_sample(self, index: int) -> Any:
        """Return the inner sample."""
        try:
            return self.inner.read_sample(index)
        except DroppedError:
            raise
        except RecordError as error:
            raise _dropped(RecordError(*error.args), self._handler, error) from error
