"""Lazy, chainable steps over samples, under the names that WebDataset gives them."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from prefetch import checks
from prefetch.sources.samples import stages, steps
from prefetch.sources.samples.decoding import SampleDecoder
from prefetch.sources.samples.handlers import Handler, reraise_exception

if TYPE_CHECKING:
    from typing_extensions import Self

Function = Callable[[Any], Any]


class Stream(ABC):
    """Samples that can be iterated again and again. A `Source` is one with random access."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]:
        """Start a pass."""

    @staticmethod
    def of(samples: Iterable[Any]) -> Stream:
        """Give any iterable these methods."""
        return _Composed(samples, iter)

    def compose(self, stage: Callable[[Iterable[Any]], Iterable[Any]]) -> Stream:
        """Add a step of your own: a function from an iterable of samples to another."""
        return _Composed(self, stage)

    # ---- One sample at a time. These keep random access where there is any.

    def map(self, function: Function, handler: Handler = reraise_exception) -> Stream:
        """Apply a function to each sample, and leave out those for which it gives None."""
        return self.compose(partial(stages.mapped, function=function, handler=handler))

    def decode(
        self, *decoders: str | Callable[[str, bytes], Any], only: str | Iterable[str] | None = None,
        handler: Handler = reraise_exception,
    ) -> Self:  # fmt: skip
        """Decode fields by their suffix; images only if a form such as "rgb8" or "pil" is named."""
        return self._each(SampleDecoder(decoders, only), handler)

    def map_dict(self, handler: Handler = reraise_exception, **functions: Function) -> Self:
        """Replace each named field by a function of it."""
        return self._each(partial(steps.map_dict, functions), handler)

    def map_tuple(self, *functions: Function | None, handler: Handler = reraise_exception) -> Self:
        """Replace each item of a tuple by a function of it. None leaves one as it is."""
        return self._each(partial(steps.map_tuple, functions), handler)

    def to_tuple(
        self, *names: str, missing_is_error: bool = True, handler: Handler = reraise_exception
    ) -> Self:
        """Keep some fields, as a tuple. "a;b" is the first of those that a sample has."""
        return self._each(
            partial(steps.to_tuple, " ".join(names).split(), missing_is_error), handler
        )

    def rename(self, handler: Handler = reraise_exception, keep: bool = True, **new: str) -> Self:
        """Rename fields, as in `image="jpg;png"`. Without `keep`, the others are dropped."""
        return self._each(partial(steps.rename, new, keep), handler)

    def rename_keys(
        self, *rules: tuple[str, str], keep_unselected: bool = False, **new: str
    ) -> Self:
        """Rename fields that match globs, as in `image="*.jpg;*.png"`, and drop the rest."""
        return self._each(partial(steps.rename_keys, [*rules, *new.items()], keep_unselected))

    def extract_keys(self, *globs: str, ignore_missing: bool = False) -> Self:
        """Keep the one field that matches each glob, as a tuple."""
        return self._each(partial(steps.extract_keys, globs, ignore_missing))

    def _each(self, function: Function, handler: Handler = reraise_exception) -> Self:
        return cast("Self", self.map(function, handler))

    # ---- Which samples, and in what order. A `Source` does these with random access.

    def select(self, predicate: Callable[[Any], object]) -> Stream:
        """Keep the samples that pass a test."""
        return self.compose(partial(filter, predicate))

    def slice(self, *bounds: int | None) -> Stream:
        """Keep the samples that `itertools.islice` would."""
        return self.compose(partial(stages.sliced, bounds=bounds))

    def rsample(self, probability: float = 0.5, seed: int = 0) -> Stream:
        """Keep each sample with some probability."""
        return self.compose(partial(stages.thinned, probability=probability, seed=seed))

    def shuffle(self, size: int = 1000, seed: int = 0) -> Stream:
        """Shuffle through a buffer, differently in each pass."""
        return self.compose(stages.Shuffler(size, seed)) if size >= 1 else self

    def with_epoch(self, length: int) -> Stream:
        """End each pass after this many samples. The next goes on from there."""
        return self.compose(stages.FixedEpochs(checks.whole_number("length", length, 1)))

    def repeat(self, passes: int | None = None) -> Stream:
        """Make one pass of several, or of endlessly many."""
        return self.compose(partial(stages.repeated, passes=passes))

    # ---- These give up random access

    def batched(
        self, size: int, collation_fn: Function | None = stages.collate, partial: bool = True
    ) -> Stream:
        """Group samples, and stack each field. Without `partial`, a short last group is dropped."""
        count = checks.whole_number("size", size, 1)
        return self.compose(stages.Batcher(count, collation_fn or list, partial))

    def unbatched(self) -> Stream:
        """Split batches into samples again."""
        return self.compose(stages.unbatched)

    def listed(self, size: int, partial: bool = True) -> Stream:
        """Group samples in lists."""
        return self.batched(size, None, partial)

    def unlisted(self) -> Stream:
        """Flatten lists of samples."""
        return self.compose(itertools.chain.from_iterable)

    def mcached(self) -> Stream:
        """Keep the samples of the first whole pass in memory, and replay those."""
        return self.compose(stages.Replayer())

    def with_length(self, length: int) -> Stream:
        """Give `len()` an answer. The samples stay the same."""
        return _Measured(self, checks.whole_number("length", length, 0))


class _Composed(Stream):
    def __init__(self, samples: Iterable[Any], stage: Callable[[Any], Iterable[Any]]) -> None:
        self._samples, self._stage = samples, stage

    def __iter__(self) -> Iterator[Any]:
        return iter(self._stage(self._samples))


class _Measured(_Composed):
    def __init__(self, samples: Iterable[Any], length: int) -> None:
        super().__init__(samples, iter)
        self._length = length

    def __len__(self) -> int:
        return self._length
