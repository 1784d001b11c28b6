"""What the engine asks of a dataset, and the views that every dataset has."""

from __future__ import annotations

import builtins
import contextlib
import logging
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, SupportsIndex

import numpy as np

from prefetch.errors import ConfigError, RecordError
from prefetch.images.table import Kind, Order
from prefetch.native.jit import Array
from prefetch.order import Sampling
from prefetch.progress import progress_bar
from prefetch.sources.records import NO_LABEL, Records
from prefetch.sources.samples.fields import Choice, Form
from prefetch.sources.samples.handlers import Handler, reraise_exception
from prefetch.sources.samples.stream import Stream

log = logging.getLogger("prefetch")

_LABELS_AT_ONCE = 256


class Source(Stream):
    """A dataset whose records can be read by number, from several threads at once.

    A subclass needs `name`, `__len__` and `read`. Everything else has a default made from those.
    """

    name: str
    """What error messages call it."""

    format: str = "custom"

    fingerprint: str | None = None
    """Changes whenever the images do. Without one, nothing derived from it is kept or shared."""

    classes: Sequence[str] | None = None
    """The name of each label, if the dataset gives them."""

    # Where a plain sample holds what `read` gives, so that a view of samples can give the same.
    image_field: Choice | None = None  # None is the likeliest
    label_field: str | int | None = "label"
    field_forms: Mapping[str, Form] = MappingProxyType({})
    pixel_order: Order = Order.RGB
    pixel_layout: str | None = "HWC"

    sample_shape: tuple[int, ...] | None = None  # set if that is not (channels, height, width)
    is_remote: bool = False
    is_drawn: bool = False  # whether each epoch is drawn anew, as `as_drawn` says
    reopen: Callable[[], Source] | None = None  # how another process gets its own

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def read(self, indices: Array) -> Records:
        """Return the records with these numbers, marking bad ones with `Images.fail`."""

    def key(self, index: int) -> str:
        """Return the name under which a record is stored."""
        return str(index)

    # ---- Records as Python values

    def read_sample(self, index: int) -> Any:
        """Return one record as a dict. An image is a file's bytes, or (height, width, channels)."""
        images, labels, fields = self.read(np.array([index]))
        if images.failures:
            raise self.record_error(index, images.failures[0])
        if images.rows["kind"][0] >= Kind.ENCODED:
            image: Any = images.file(0).tobytes()
        elif self.sample_shape is not None:
            image = images.pixels(0).reshape(self.sample_shape).copy()
        else:
            image = images.pixels(0).transpose(1, 2, 0).copy()
        columns = fields if labels is None else {"label": labels, **fields}
        values = {name: _plain(column[0]) for name, column in columns.items()}
        return {"__key__": self.key(index), "image": image, **values}

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return as much of each plain sample as can be had without reading its image."""
        labels = self.read_labels(indices)
        keys = [{"__key__": self.key(index)} for index in indices.tolist()]
        if labels is None:
            return keys
        return [{**key, "label": _plain(label)} for key, label in zip(keys, labels, strict=True)]

    def read_labels(self, indices: Array | None = None) -> Array | None:
        """Return the labels of some records, by default of all; None if there are none.

        A record whose label cannot be read has `NO_LABEL`.
        """
        numbers = np.arange(len(self)) if indices is None else indices
        if (blank := self.blank_labels()) is None:
            return None
        parts = [blank]
        # Parsers ask for some, and must not take tqdm's lock, which a fork would leave held.
        progress = progress_bar(len(self), title="Reading labels") if indices is None else None
        with contextlib.nullcontext() if progress is None else progress:
            for start in range(0, len(numbers), _LABELS_AT_ONCE):
                images, labels, _ = self.read(numbers[start:][:_LABELS_AT_ONCE])
                parts.append(np.array(labels, np.promote_types(blank.dtype, np.int8)))
                parts[-1][list(images.failures)] = NO_LABEL
                if progress is not None:
                    progress.update(len(parts[-1]))
        return np.concatenate(parts)

    def blank_labels(self) -> Array | None:
        """Return no labels, in the type and shape that they have; None if there are none."""
        labels = self.read(np.zeros(1, np.int64)).labels
        return None if labels is None else np.asarray(labels)[:0]

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield those of the first plain samples that are sound, and cheap to get."""
        for index in range(min(count, len(self))):
            try:
                yield self.read_sample(index)
            except RecordError:
                continue

    def record_error(self, index: int, cause: str) -> RecordError:
        """Return the error that names a record."""
        return RecordError(self.name, self.key(index), index, cause)

    # ---- What the order needs to know

    def shard_bounds(self) -> Array | None:
        """Return the record at which each shard starts, and then the length; None if unsharded."""
        return None

    def hold_shards(self, now: Array, then: Array) -> object:
        """Get ready the shards of some records, and after them of others. Keep the result."""
        return None

    def as_drawn(self) -> tuple[Source, Sampling]:
        """Return the source that epochs are drawn from, and how they are."""
        return self, Sampling.whole(len(self))

    def identity(self) -> object:
        """Return what tells this dataset from others in a saved state, wherever it is kept."""
        return [self.key(index) for index in (0, len(self) // 2, len(self) - 1)]

    @property
    def seek_fingerprint(self) -> str | None:
        """What names its seek index. Entries are checked on use, so this need not be exact."""
        return self.fingerprint

    # ---- Views that keep random access. Their modules subclass this one, hence the late imports.

    def map(self, function: Callable[[Any], Any], handler: Handler = reraise_exception) -> Source:
        """Apply a function to each sample. Iteration leaves out those for which it gives None."""
        from prefetch.sources.views.mapped import Mapped

        return Mapped(self, function, handler)

    def catch(self, handler: Handler) -> Source:
        """Give a handler the errors of every step so far, reading included."""
        from prefetch.sources.views.mapped import Caught

        return Caught(self, handler)

    def select(
        self,
        predicate: Callable[[Any], object] | None = None,
        *,
        labels: Iterable[Any] | None = None,
    ) -> Source:
        """Keep the records that have one of these labels or class names, and pass the predicate."""
        from prefetch.sources.views.drawn import below_shuffle
        from prefetch.sources.views.subsets import selected

        return below_shuffle([self], lambda inner: selected(inner, predicate, labels))

    def subset(self, indices: Any) -> Source:
        """Keep the records with these numbers, in this order, or those where a mask is true."""
        from prefetch.sources.views.subsets import subset

        warn_if_drawn(self)
        return subset(self, indices)

    def slice(self, *bounds: int | None) -> Source:
        """Keep the records of `slice(*bounds)`."""
        return self.subset(range(len(self))[builtins.slice(*bounds)])

    def rsample(self, probability: float = 0.5, seed: int = 0) -> Source:
        """Keep this share of the records, chosen at random once."""
        return self.split_off(float(probability), seed)[1]

    def split_off(
        self, validation: float, seed: int = 0, *, by_class: bool = False
    ) -> tuple[Source, Source]:
        """Return a training and a validation part. `validation` is a share, or a whole count."""
        from prefetch.sources.views.subsets import split_off

        warn_if_drawn(self)
        return split_off(self, validation, seed, by_class)

    def shuffle(self, size: int | None = None, seed: int = 0) -> Source:
        """Shuffle all records anew in each pass. That takes no buffer, of `size` or any other."""
        from prefetch.sources.views.drawn import shuffled

        return self if size is not None and size < 1 else shuffled(self, seed)

    def with_epoch(self, length: int) -> Source:
        """End each epoch after this many records. The next goes on from there."""
        from prefetch.sources.views.drawn import with_epoch

        return with_epoch(self, length)

    def repeat(self, passes: int | None = None) -> Stream:
        """Make an epoch of several passes or, with no random access, of endlessly many."""
        return super().repeat() if passes is None else self.with_epoch(passes * len(self))

    def resample(self, length: int | None = None, weights: Any = None) -> Source:
        """Make each epoch `length` independent draws, in proportion to each record's weight."""
        from prefetch.sources.views.drawn import resampled

        return resampled(self, length, weights)

    def balance(self, length: int | None = None) -> Source:
        """Resample so that every class is drawn equally often."""
        labels = self.class_labels()
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return self.resample(length, (labels != NO_LABEL) / counts[classes])

    def zip(self, label: Any = None, **fields: Any) -> Source:
        """Take the label, and further fields, from other sources or arrays of the same length."""
        from prefetch.sources.views.drawn import below_shuffle
        from prefetch.sources.views.zipped import Zipped

        others = fields if label is None else {"label": label, **fields}
        return below_shuffle([self], lambda inner: Zipped(inner, others))

    def class_labels(self) -> Array:
        """Return every record's class, or raise if the labels are not classes."""
        labels = self.read_labels()
        if labels is None or labels.size != len(self) or np.any(labels % 1):
            raise ConfigError(f"{self.name}: this needs a whole-number label for each record")
        if count := np.count_nonzero(labels == NO_LABEL):
            log.warning(
                "%s: %d record(s) have no readable label, and so no class", self.name, count
            )
        return labels.astype(np.int64).ravel()

    def __getitem__(self, item: SupportsIndex | builtins.slice) -> Any:
        if isinstance(item, builtins.slice):
            return self.subset(range(len(self))[item])
        return self.read_sample(range(len(self))[operator.index(item)])

    def __iter__(self) -> Iterator[Any]:
        from prefetch.sources.views.drawn import one_pass

        self._passes_begun = vars(self).get("_passes_begun", 0) + 1
        return one_pass(self, self._passes_begun - 1)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return super().__reduce_ex__(protocol) if self.reopen is None else (self.reopen, ())

    def __repr__(self) -> str:
        return f"<{self.format} source {self.name!r} of {len(self)} records>"


def warn_if_drawn(source: Source) -> None:
    """Warn of a view that keeps one epoch's draw for ever."""
    if source.is_drawn:
        log.warning(
            "%s: this view fixes the first epoch's draw for all epochs: to draw anew, put shuffle, "
            "resample, with_epoch or mix last", source.name,
        )  # fmt: skip


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
