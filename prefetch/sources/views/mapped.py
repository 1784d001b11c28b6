"""Views that pass each plain sample through a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from prefetch import derived
from prefetch.errors import RecordError
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.plain import PlainSamples
from prefetch.sources.samples.decoding import SampleDecoder
from prefetch.sources.samples.handlers import Handler, reraise_exception
from prefetch.sources.samples.steps import apply
from prefetch.sources.views.view import InPlace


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
        self.field_names, self.sample_shape = (), None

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
            return [self._function(part) for part in self.inner.read_metadata(indices)]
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
