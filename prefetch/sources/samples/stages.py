"""The steps of a `Stream` that look at more than one sample."""

from __future__ import annotations

import itertools
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefetch.sources.samples.handlers import Handler
from prefetch.sources.samples.steps import apply


def mapped(
    samples: Iterable[Any], function: Callable[[Any], Any], handler: Handler
) -> Iterator[Any]:
    """Yield a function's results, other than None."""
    for sample in samples:
        try:
            result = apply(function, sample)
        except Exception as error:
            if handler(error):
                continue
            return
        if result is not None:
            yield result


def sliced(samples: Iterable[Any], bounds: tuple[int | None, ...]) -> Iterator[Any]:
    """Yield a slice."""
    return itertools.islice(samples, *bounds)


def thinned(samples: Iterable[Any], probability: float, seed: int) -> Iterator[Any]:
    """Yield each sample with some probability."""
    generator = random.Random(seed)
    return (sample for sample in samples if generator.random() < probability)


def repeated(samples: Iterable[Any], passes: int | None) -> Iterator[Any]:
    """Yield several passes. An empty one is the last."""
    for _ in itertools.count() if passes is None else range(passes):
        is_empty = True
        for sample in samples:
            is_empty = False
            yield sample
        if is_empty:
            return


@dataclass
class Shuffler:
    """Shuffles through a buffer."""

    size: int
    seed: int
    passes: int = 0

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield the next pass."""
        generator, buffer = random.Random(f"{self.seed}/{self.passes}"), list[Any]()
        self.passes += 1
        for sample in samples:
            buffer.append(sample)
            if len(buffer) >= self.size:
                pick = generator.randrange(len(buffer))
                buffer[pick], buffer[-1] = buffer[-1], buffer[pick]
                yield buffer.pop()
        generator.shuffle(buffer)
        yield from buffer


@dataclass
class FixedEpochs:
    """Cuts endless passes into epochs of one length."""

    length: int
    endless: Iterator[Any] | None = None

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield the next epoch."""
        self.endless = self.endless or repeated(samples, None)
        try:
            yield from itertools.islice(self.endless, self.length)
        except Exception:
            self.endless = None  # a generator that has raised would give empty epochs
            raise


@dataclass
class Replayer:
    """Remembers the first whole pass."""

    kept: list[Any] | None = None

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield a pass."""
        seen = []
        for sample in samples if self.kept is None else self.kept:
            seen.append(sample)
            yield sample
        self.kept = seen


@dataclass
class Batcher:
    """Groups samples."""

    size: int
    collate: Callable[[list[Any]], Any]
    partial: bool

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield each group."""
        rest = iter(samples)
        while group := list(itertools.islice(rest, self.size)):
            if self.partial or len(group) == self.size:
                yield self.collate(group)


def collate(samples: list[Any]) -> Any:
    """Turn dicts or tuples into one of columns. Numbers and arrays are stacked."""
    first = samples[0]
    if isinstance(first, Mapping):
        if any(sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"the samples of a batch differ in their fields from {list(first)}")
        return {name: _column([sample[name] for sample in samples]) for name in first}
    if isinstance(first, tuple | list):
        return tuple(_column(list(values)) for values in zip(*samples, strict=True))
    return _column(samples)


def _column(values: list[Any]) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(values[0], torch.Tensor):
        return torch.stack(values)
    return np.stack(values) if isinstance(values[0], numbers.Number | np.ndarray) else values


def unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the samples of each batch."""
    for batch in batches:
        if isinstance(batch, Mapping):
            rows = zip(*batch.values(), strict=True)
            yield from (dict(zip(batch, row, strict=True)) for row in rows)
        else:
            yield from zip(*batch, strict=True) if isinstance(batch, tuple | list) else batch
