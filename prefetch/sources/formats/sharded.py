"""What the formats share whose records lie one after another in any number of files."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prefetch import derived
from prefetch.errors import ConfigError, RecordError
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.options import Options
from prefetch.sources.records import Records, merged
from prefetch.sources.storage.files import Fetched
from prefetch.sources.storage.locations import file_name, is_remote
from prefetch.sources.storage.manifest import counts_of
from prefetch.sources.storage.shards import Layout, LocalShards, Rows, Shards
from prefetch.sources.storage.staged_shards import StagedShards
from prefetch.sources.storage.transport import Transport


class ShardedSource(Source):
    """A subclass says how to find records in a file, and what a record's bytes mean."""

    accepts: tuple[str, ...] = ("counts",)

    def __init__(self, name: str, locations: Sequence[str], options: Options) -> None:
        self.name, self.options = name, options
        self.is_remote, self.pixel_order = any(map(is_remote, locations)), options.order_or_rgb
        self.shards = _opened(locations, self.layout()._replace(salvage=options.salvage), options)
        self.image_field, self.pixel_layout = options.image, options.stored_layout
        self.settle()
        facts = (self.image_field, options.shape, options.stored_order, options.stored_layout)
        is_known = self.shards.fingerprint and not callable(self.image_field)
        self.fingerprint = derived.fingerprint(self.shards.fingerprint, facts) if is_known else None

    @staticmethod
    @abstractmethod
    def recognises(start: bytes) -> bool:
        """Say whether an uncompressed file of this format starts like this."""

    @abstractmethod
    def layout(self) -> Layout:
        """Return how files are scanned."""

    @abstractmethod
    def settle(self) -> None:
        """Decide from the first records which field is the label, and its form."""

    @abstractmethod
    def records(self, rows: Rows) -> Records:
        """Read the images and labels of some rows."""

    @abstractmethod
    def sample(self, row: Rows) -> dict[str, Any]:
        """Read all of one row. Raise ValueError if it is damaged."""

    def __len__(self) -> int:
        return int(self.shards.bounds[-1])

    def read(self, indices: Array) -> Records:
        """Return the records with these numbers."""
        parts = [(rows, self._read(self.shards.rows(indices[rows]))) for rows in self.runs(indices)]
        return parts[0][1] if len(parts) == 1 else merged(len(indices), parts)

    def _read(self, rows: Rows) -> Records:
        records = self.records(rows)
        for row in np.flatnonzero(rows.table[:, 0] < 0).tolist():
            records.images.fail(row, self._gap(rows, row))
        return records

    def _gap(self, rows: Rows, row: int) -> str:
        name, at = file_name(self.shards.names[rows.shards[row]]), -1 - rows.table[row, 0]
        return f"{name} is cut short or damaged at byte {at:,}, and any number of records are lost"

    def runs(self, indices: Array) -> list[Array]:
        """Split some records into groups whose shards can all be open at once."""
        if not (most := self.shards.most_per_read):
            return [np.arange(len(indices))]
        groups = np.unique(self.shards.shards_of(indices), return_inverse=True)[1] // most
        return [np.flatnonzero(groups == group) for group in range(groups.max(initial=0) + 1)]

    def fetch(self, rows: Rows, offsets: Array, sizes: Array) -> tuple[Fetched, Images]:
        """Read a piece of each row, and return a table for their images."""
        fetched, failures = self.shards.fetch(rows, offsets, sizes)
        images = Images.blank(len(offsets), fetched.data)
        images.failures.update(failures)
        return fetched, images

    def piece(self, row: Rows, offset: int, size: int) -> Array:
        """Read a piece of one row's file."""
        if row.table[0, 0] < 0:
            raise ValueError(self._gap(row, 0))
        fetched, failures = self.shards.fetch(row, np.array([offset]), np.array([size]))
        if failures:
            raise ValueError(failures[0])
        return fetched.piece(0)

    def key(self, index: int) -> str:
        """Return the shard's name, and the record's number in it."""
        shard = int(self.shards.shards_of(np.array([index]))[0])
        return f"{file_name(self.shards.names[shard])}:{index - self.shards.bounds[shard]}"

    def read_sample(self, index: int) -> Any:
        """Return all of a record's fields."""
        row = self.shards.rows(np.array([index]))
        try:
            sample = self.sample(row)
        except ValueError as error:
            raise self.record_error(index, str(error)) from None
        key = sample.get("__key__") or self.key(index)
        return {"__key__": key, "__url__": self.shards.names[row.shards[0]], **sample}

    def read_metadata(self, indices: Array) -> list[Any]:
        """Return whole samples."""
        return [self.read_sample(index) for index in indices.tolist()]

    def first_samples(self, count: int) -> Iterator[Any]:
        """Yield the first samples that need no shard to be fetched."""
        if not self.is_remote:
            yield from super().first_samples(count)
            return
        known = self.shards.known_rows
        for number in range(min(count, len(known.shards))):
            with contextlib.suppress(ValueError, RecordError):
                row = known.part(slice(number, number + 1))
                yield {"__key__": ShardedSource.key(self, number), **self.sample(row)}

    def shard_bounds(self) -> Array:
        """Return where each file's records start."""
        return self.shards.bounds

    def hold_shards(self, now: Array, then: Array) -> object:
        """Fetch ahead."""
        first, later = (dict.fromkeys(self.shards.shards_of(x).tolist()) for x in (now, then))
        return self.shards.hold(list(first), [shard for shard in later if shard not in first])

    def identity(self) -> object:
        """Return the files' names and counts, which needs no fetch."""
        return [[file_name(name) for name in self.shards.names], self.shards.bounds.tolist()]


def _opened(locations: Sequence[str], layout: Layout, options: Options) -> Shards:
    transport = Transport(options.storage_options, options.allow_pipe)
    counts = None if options.counts is None else counts_of(locations, options.counts, transport)
    if not any(map(is_remote, locations)):
        local = LocalShards.open(
            locations, layout, lambda x: transport.is_packed(x, layout.recognises)
        )
        if local and counts not in (None, np.diff(local.bounds).tolist()):
            raise ConfigError(f"counts= differs from what the files hold: {np.diff(local.bounds)}")
        if local:
            return local
    return StagedShards(locations, layout, transport, counts)
