"""Views that keep some of a source's records."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from prefetch import checks, derived
from prefetch.errors import ConfigError, PrefetchError
from prefetch.locks import cached_property
from prefetch.native.jit import Array
from prefetch.order import permutation
from prefetch.progress import progress_bar
from prefetch.sources.base import Source
from prefetch.sources.views.lazy import lazy_samples
from prefetch.sources.views.mapped import DroppedError
from prefetch.sources.views.view import View


class Subset(View):
    """Some records, which are chosen when they are first needed."""

    def __init__(self, inner: Source, choose: Callable[[], Array]) -> None:
        super().__init__(inner)
        self._choose = choose

    @cached_property
    def indices(self) -> Array:
        """The number that each record has in the inner source."""
        return self._choose()

    @cached_property
    def fingerprint(self) -> str | None:  # type: ignore[override]
        """Follows the inner source's, and the choice."""
        return self._marked(self.inner.fingerprint)

    @property
    def seek_fingerprint(self) -> str | None:
        """Follows the inner source's, and the choice."""
        return self._marked(self.inner.seek_fingerprint)

    def __len__(self) -> int:
        return len(self.indices)

    def numbers(self, indices: Array) -> Array:
        """Look the records up."""
        return self.indices[indices]

    def shard_bounds(self) -> Array | None:
        """Return where the records pass from one inner shard to another."""
        if (bounds := self.inner.shard_bounds()) is None:
            return None
        shards = np.searchsorted(bounds, self.indices, "right")
        return np.flatnonzero(np.diff(shards, prepend=-1, append=-1))

    def identity(self) -> object:
        """Return the inner source's, and the choice."""
        return [self.inner.identity(), derived.digest(self.indices)]

    def _marked(self, inner: str | None) -> str | None:
        return inner and derived.fingerprint(inner, derived.digest(self.indices))


def subset(source: Source, indices: Any) -> Source:
    """Return the records with these numbers, or those where a mask is true."""
    chosen, length = np.array(indices), len(source)
    if chosen.dtype == bool and chosen.shape == (length,):
        chosen = np.flatnonzero(chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise ConfigError(f"a subset takes record numbers, or a mask of {length}: {indices!r:.60}")
    if np.any((chosen < 0) | (chosen >= length)):
        raise ConfigError(f"{source.name}: record numbers must lie in 0..{length - 1}")
    return Subset(source, functools.partial(chosen.astype, np.int64))


def selected(
    source: Source, predicate: Callable[[Any], object] | None, labels: Iterable[Any] | None
) -> Source:
    """Return the records that have one of these labels, and pass the predicate."""
    if not (callable(predicate) or (predicate is None and labels is not None)):
        raise ConfigError("select needs a function of a sample, or labels=; numbers go to subset")
    if isinstance(labels, str) or not isinstance(labels, Iterable | None):
        labels = [labels]
    wanted = None if labels is None else [_label_number(source, label) for label in labels]
    return Subset(source, functools.partial(_passing, source, predicate, wanted))


def _label_number(source: Source, label: Any) -> Any:
    if not isinstance(label, str):
        return label
    if label not in (source.classes or ()):
        raise ConfigError(f"{source.name} has no class {label!r}")
    return list(source.classes or ()).index(label)


def _passing(
    source: Source, predicate: Callable[[Any], object] | None, labels: list[int] | None
) -> Array:
    indices = np.arange(len(source))
    if labels is not None:
        indices = indices[np.isin(source.class_labels(), labels)]
    if predicate is None:
        return indices
    passed = np.zeros(len(indices), bool)
    with progress_bar(len(indices), title="Selecting") as bar:
        for row, sample in enumerate(lazy_samples(source, indices)):
            try:
                passed[row] = bool(predicate(sample))
            except DroppedError:
                continue
            except PrefetchError:
                raise
            except Exception as error:
                cause = f"select's predicate raised {type(error).__name__}: {error}"
                raise source.record_error(int(indices[row]), cause) from error
            finally:
                bar.update()
    return indices[passed]


def split_off(
    source: Source, validation: float, seed: int, by_class: bool
) -> tuple[Source, Source]:
    """Return the records that stay for training, and a seeded choice of the rest."""
    length = len(source)
    count = round(validation * length) if isinstance(validation, float) else validation
    count = checks.whole_number("the size of the validation part", count, 0, length)
    shuffled = permutation(length, checks.whole_number("seed", seed, 0, 2**63 - 1), epoch=-1)
    held = np.zeros(length, bool)
    if by_class:  # evenly spaced among records that are sorted by class
        ranked = shuffled[np.argsort(source.class_labels()[shuffled], kind="stable")]
        held[ranked[(2 * np.arange(count) + 1) * length // max(1, 2 * count)]] = True
    else:
        held[shuffled[:count]] = True
    return subset(source, ~held), subset(source, held)
