"""Sources one after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.errors import ConfigError
from prefetch.images.table import Order
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.records import Records, merged
from prefetch.sources.samples.fields import IMAGE_NAMES, as_dict, has, pick

_UNSHARDED_RUN = 1000


def concat(*sources: Any) -> Source:
    """Return the records of several sources, or of what `open_source` takes, one after another."""
    from prefetch.sources.views.drawn import below_shuffle

    return below_shuffle(opened_all(sources), lambda *inner: Concatenated(list(inner)))


def opened_all(sources: Iterable[Any]) -> list[Source]:
    """Open each of several sources. A lone list stands for its items."""
    from prefetch.sources.detect import open_source  # which itself concatenates

    given = list(sources)
    items = given[0] if len(given) == 1 and isinstance(given[0], list) else given
    if not items:
        raise ConfigError("there are no sources to combine")
    return [open_source(item) for item in items]


def shard_bounds_of(source: Source) -> Array:
    """Return a source's shards. If it has none, runs of neighbouring records stand in for them."""
    bounds = source.shard_bounds()
    return np.r_[0 : len(source) : _UNSHARDED_RUN, len(source)] if bounds is None else bounds


class Concatenated(Source):
    """Several sources end to end."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self.starts = np.cumsum([0, *map(len, sources)])
        first = sources[0]
        self.format, self.classes = first.format, first.classes
        self.field_forms, self.sample_shape = dict(first.field_forms), first.sample_shape
        self.image_field = _any_of(source.image_field for source in sources)
        self.label_field = (
            first.label_field if len({s.label_field for s in sources}) == 1 else "label"
        )
        self.pixel_layout = (
            first.pixel_layout if len({s.pixel_layout for s in sources}) == 1 else None
        )
        orders = {source.pixel_order for source in sources}
        self.pixel_order = min(orders) if len(orders) == 1 or Order.UNKNOWN in orders else Order.RGB
        names = [source.name for source in sources]
        self.name = " + ".join([*names[:3], "..."] if names[3:] else names)
        self.is_remote = any(source.is_remote for source in sources)
        self.fingerprint = _joined(source.fingerprint for source in sources)
        blanks = [source.blank_labels() for source in sources]
        forms = [None if blank is None else blank.shape for blank in blanks]
        named = [source for source in sources if source.classes]
        for source, form in zip(sources, forms, strict=True):
            for what, differ in (
                ("the shape of labels, or in having any", form != forms[0]),
                ("fields", dict(source.field_forms) != dict(self.field_forms)),
                ("the shape of samples", source.sample_shape != self.sample_shape),
                (
                    "classes, so labels would clash: open them with the same classes=",
                    source.classes and list(source.classes) != list(named[0].classes or ()),
                ),
            ):
                if differ:
                    raise ConfigError(f"{sources[0].name} and {source.name} differ in {what}")
        found = [blank for blank in blanks if blank is not None]
        self._blank = np.concatenate(found) if found else None

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, indices: Array) -> Records:
        """Read from each source the records that are its own."""
        reads = ((rows, source.read(own)) for source, rows, own in self._grouped(indices))
        return merged(len(indices), ((rows, self._typed(records)) for rows, records in reads))

    def key(self, index: int) -> str:
        """Return the record's key in its own source."""
        source, own = self._find(index)
        return source.key(own)

    def read_sample(self, index: int) -> Any:
        """Return the record as its own source does."""
        source, own = self._find(index)
        return self._in_our_form(source, source.read_sample(own))

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return each record's as its own source does."""
        found: dict[int, Any] = {}
        for source, rows, own in self._grouped(indices):
            found.update(zip(rows.tolist(), source.read_metadata(own), strict=True))
        return [found[row] for row in range(len(indices))]

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return each record's as its own source does."""
        if self._blank is None:
            return None
        numbers = np.arange(len(self)) if indices is None else indices
        labels = np.zeros_like(self._blank, shape=(len(numbers), *self._blank.shape[1:]))
        for source, rows, own in self._grouped(numbers):
            labels[rows] = source.read_labels(own)
        return labels

    def blank_labels(self) -> Array | None:
        """Return no labels, in a type that holds those of every source."""
        return self._blank

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the first source's."""
        return (
            self._in_our_form(self._sources[0], s) for s in self._sources[0].first_samples(count)
        )

    def shard_bounds(self) -> Array:
        """Return the shards of all sources."""
        pairs = zip(self._sources, self.starts, strict=False)
        return np.unique(np.concatenate([shard_bounds_of(source) + at for source, at in pairs]))

    def hold_shards(self, now: Array, then: Array) -> object:
        """Have each source hold its own."""
        pairs = zip(self._sources, self.starts, self.starts[1:], strict=False)
        return [
            source.hold_shards(
                *(each[(each >= start) & (each < end)] - start for each in (now, then))
            )
            for source, start, end in pairs
        ]

    def identity(self) -> object:
        """Return those of all sources."""
        return [source.identity() for source in self._sources if len(source)]

    @property
    def seek_fingerprint(self) -> str | None:
        """Follows those of all sources."""
        return _joined(source.seek_fingerprint for source in self._sources)

    def _in_our_form(self, source: Source, sample: Any) -> Any:
        """Give a sample the channel order, and the name of its label, that all sources share."""
        if source.label_field != self.label_field and has(sample, source.label_field or 1):
            sample = {**as_dict(sample), "label": pick(sample, source.label_field or 1)}
        image = sample.get("image") if isinstance(sample, dict) else None
        is_colour = isinstance(image, np.ndarray) and image.shape[2:] == (3,)
        if is_colour and (source.pixel_order, self.pixel_order) == (Order.BGR, Order.RGB):
            return {**sample, "image": np.flip(sample["image"], 2).copy()}
        return sample

    def _find(self, index: int) -> tuple[Source, int]:
        source, _, own = next(self._grouped(np.array([index])))
        return source, int(own[0])

    def _grouped(self, indices: Array) -> Iterator[tuple[Source, Array, Array]]:
        owners = np.searchsorted(self.starts, indices, "right") - 1
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            yield self._sources[owner], rows, indices[rows] - self.starts[owner]

    def _typed(self, records: Records) -> Records:
        if self._blank is None or records.labels is None:
            return records
        return records._replace(labels=np.asarray(records.labels, self._blank.dtype))


def _any_of(choices: Iterable[Any]) -> Any:
    """Return the choice of an image that suits the samples of every source."""
    distinct = list(dict.fromkeys(choices))
    if len(distinct) == 1 or not all(isinstance(choice, str | None) for choice in distinct):
        return distinct[0]
    usual = IMAGE_NAMES if None in distinct else ()
    return ";".join([*filter(None, distinct), *usual])


def _joined(fingerprints: Iterable[str | None]) -> str | None:
    known = list(fingerprints)
    return derived.fingerprint(known) if all(known) else None
