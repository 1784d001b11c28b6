"""Samples that read their image only if it is looked at."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from prefetch.errors import RecordError
from prefetch.native.jit import Array
from prefetch.sources.base import Source

_AT_ONCE = 256


def lazy_samples(source: Source, indices: Array) -> Iterator[Any]:
    """Yield each record's metadata, as a dict that fetches the rest of the sample on demand."""
    for start in range(0, len(indices), _AT_ONCE):
        numbers = indices[start : start + _AT_ONCE]
        for index, part in zip(numbers.tolist(), _metadata(source, numbers), strict=True):
            is_partial = type(part) is dict
            yield _Lazy(part, partial(_rest, source, index)) if is_partial else part


def _metadata(source: Source, numbers: Array) -> list[Any]:
    try:
        return source.read_metadata(numbers)
    except RecordError:
        if len(numbers) == 1:
            return [{}]  # which raises when it is looked at
        return [_metadata(source, one)[0] for one in numbers[:, None]]


def _rest(source: Source, index: int, name: object) -> dict[str, Any]:
    if name == "label" and (labels := source.read_labels(np.array([index]))) is not None:
        return {"label": labels[0]}
    return dict(source.read_sample(index))


class _Lazy(dict[str, Any]):
    def __init__(self, known: dict[str, Any], fetch: Callable[[object], dict[str, Any]]) -> None:
        super().__init__(known)
        self._fetch, self._is_whole = fetch, False

    def __contains__(self, name: object) -> bool:
        if not (self._is_whole or super().__contains__(name) or self._is_part_of_a_field(name)):
            more = self._fetch(name)
            self._is_whole = list(more) != ["label"]
            self.update({**more, **dict(super().items())})
        return super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.keys()))

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> Any:
        self.__contains__(None)  # which no field is called, so this fetches them all
        return super().keys()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return [self[name] for name in self]

    def _is_part_of_a_field(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.rpartition(".")[0])
