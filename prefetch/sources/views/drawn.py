"""Views whose epochs are drawn anew each time: shuffled, resampled, mixed, or of a fixed length."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from prefetch import checks, derived
from prefetch.errors import ConfigError
from prefetch.native.jit import Array
from prefetch.order import Part, RecordOrder, Sampling
from prefetch.order.sampling import LONGEST_EPOCH
from prefetch.sources.base import Source, warn_if_drawn
from prefetch.sources.views.combined import Concatenated, opened_all, shard_bounds_of
from prefetch.sources.views.mapped import DroppedError
from prefetch.sources.views.view import View

REMOTE_WINDOW = 4  # shards
_AT_ONCE = 64


class Drawn(View):
    """A layer, and iteration, draw each epoch from the inner source. Indexing gives epoch 0."""

    is_drawn = True

    def __init__(self, inner: Source, sampling: Sampling) -> None:
        super().__init__(inner)
        self._sampling, self._order = sampling, _plain_order(inner, sampling)
        self.fingerprint = inner.fingerprint and derived.fingerprint(
            inner.fingerprint, sampling.digest, sampling.shuffle
        )

    def __len__(self) -> int:
        return self._sampling.length

    def numbers(self, indices: Array) -> Array:
        """Return the records of the first epoch."""
        return self._order.records(np.zeros_like(indices), indices)

    def as_drawn(self) -> tuple[Source, Sampling]:
        """Return the inner source, and the sampling."""
        return self.inner, self._sampling

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the inner source's."""
        return self.inner.first_samples(count)

    def __reduce__(self) -> Any:
        return Drawn, (self.inner, self._sampling)


def _plain_order(source: Source, sampling: Sampling) -> RecordOrder:
    """Return the order of iteration without a layer."""
    in_turn = not sampling.shuffle and not any(part.replace for part in sampling.parts)
    weighted = any(len(part.weights) for part in sampling.parts)
    if source.is_remote and not weighted:
        window = 1 if in_turn else REMOTE_WINDOW
        return RecordOrder(sampling, 0, sampling.shuffle, window, shard_bounds_of(source))
    return RecordOrder(sampling, 0, sampling.shuffle)


def one_pass(source: Source, epoch: int) -> Iterator[Any]:
    """Yield the plain samples of one epoch."""
    if not len(source):
        return
    base, sampling = source.as_drawn()
    order = _plain_order(base, sampling)
    for start in range(0, order.length, _AT_ONCE):
        positions = np.arange(start, min(order.length, start + _AT_ONCE))
        records = order.records(np.full_like(positions, epoch), positions)
        if base.is_remote:
            ahead = np.concatenate(order.ahead(epoch, positions[-1], None))
            _held = base.hold_shards(records, ahead)
        for record in records.tolist():
            try:
                yield base.read_sample(record)
            except DroppedError as dropped:
                if dropped.ends_pass:
                    return


def below_shuffle(sources: list[Source], build: Callable[..., Source]) -> Source:
    """Return a view of some sources. If they are shuffled, it is shuffled instead."""
    drawn = [source.as_drawn() for source in sources if source.is_drawn]
    if drawn and all(how.takes_each_once(len(base)) for base, how in drawn):
        view = build(*(source.as_drawn()[0] for source in sources))
        return view.shuffle(seed=drawn[0][1].seed) if any(how.shuffle for _, how in drawn) else view
    for source in sources:
        warn_if_drawn(source)
    return build(*sources)


def shuffled(source: Source, seed: int) -> Source:
    """Return the source with another shuffle."""
    base, sampling = source.as_drawn()
    own_seed = checks.whole_number("seed", seed, 0, 2**64 - 1)
    return Drawn(base, dataclasses.replace(sampling, shuffle=True, seed=own_seed))


def with_epoch(source: Source, length: int) -> Source:
    """Return the source with epochs of another length, and the same proportions."""
    base, sampling = source.as_drawn()
    return Drawn(base, _apportioned(sampling, [part.quota for part in sampling.parts], length))


def resampled(source: Source, length: int | None, weights: Any) -> Source:
    """Return independent draws from the source."""
    base, sampling = source.as_drawn()
    if weights is None:
        parts = tuple(part._replace(replace=True) for part in sampling.parts)
    elif base is source:
        parts = (Part(0, len(base), len(base), True, np.cumsum(_weights(weights, len(base)))),)
    else:
        raise ConfigError("weights belong to records: give them before any shuffle or mix")
    return with_epoch(
        Drawn(base, dataclasses.replace(sampling, parts=parts)),
        len(source) if length is None else length,
    )


def mix(
    sources: Sequence[Any], weights: Sequence[float] | None = None, length: int | None = None
) -> Source:
    """Interleave sources in proportion to their weights, by default their lengths.

    Each is passed through again and again, at its own pace. An epoch has `length` records, by
    default as many as all sources together.
    """
    opened = opened_all(sources)
    sizes = [len(source) for source in opened]
    shares = _weights(sizes if weights is None else weights, len(opened))
    bases, samplings = zip(*(source.as_drawn() for source in opened), strict=True)
    whole, parts, quotas = Concatenated(list(bases)), [], []
    for start, share, sampling in zip(whole.starts.tolist(), shares, samplings, strict=False):
        if share and not sampling.length:
            raise ConfigError("a source that has a weight in a mix has no records")
        parts += [part._replace(start=start + part.start) for part in sampling.parts]
        quotas += [share * part.quota / max(1, sampling.length) for part in sampling.parts]
    seed = sum(sampling.seed for sampling in samplings) % 2**64
    mixed = Sampling(tuple(parts), shuffle=any(each.shuffle for each in samplings), seed=seed)
    return Drawn(whole, _apportioned(mixed, quotas, sum(sizes) if length is None else length))


def _weights(given: Any, count: int) -> Array:
    try:
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.shape != (count,) or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ConfigError(f"weights must be {count:,} numbers, none below 0 and not all 0")
    return weights


def _apportioned(sampling: Sampling, shares: Sequence[float], length: int) -> Sampling:
    length = checks.whole_number("the length of an epoch", length, 1, LONGEST_EPOCH)
    if not sum(shares):
        raise ConfigError("there are no records to draw from")
    quotas = np.diff(np.rint(np.cumsum([0, *shares]) / sum(shares) * length)).astype(int).tolist()
    if any(share and not quota for share, quota in zip(shares, quotas, strict=True)):
        raise ConfigError(f"in an epoch of {length:,}, a source's weight comes to no record at all")
    parts = (part._replace(quota=n) for part, n in zip(sampling.parts, quotas, strict=True))
    return dataclasses.replace(sampling, parts=tuple(parts))
