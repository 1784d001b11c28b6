"""A dataset's files, and a table with a row for each record in them."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefetch import background, derived, limits, machine
from prefetch.errors import SourceError
from prefetch.native.jit import Array
from prefetch.progress import progress_bar
from prefetch.sources.storage.files import CHANGED, PIECE, TOO_LARGE, Fetched, Paths, stamp_of
from prefetch.sources.storage.unpack import chunks_of

SCANNED_AT_ONCE = 16384  # rows
_WORTH_REMEMBERING = 1000  # records


class Gap(NamedTuple):
    """A place where a file is cut short, or where its framing is damaged."""

    at: int
    cause: str


class Layout(NamedTuple):
    """What storage needs to know of a format."""

    columns: int
    recognises: Callable[[bytes], bool]  # from the start of an uncompressed file
    # Given a file's bytes, and its path if it is an original, this yields runs of rows, whose first
    # column is an offset. After a `Gap` it goes on from the next record that it can find.
    # It raises ValueError if there is no finding any.
    scan: Callable[[Array, Path | None], Iterator[Array | Gap]]
    key: object  # changes whenever `scan` would give other rows; None if that cannot be known
    salvage: bool = False  # whether a gap becomes a bad record, with -1 - offset in its row


class Rows(NamedTuple):
    """Some records' rows of the table, and the files that they describe."""

    table: Array
    shards: Array
    paths: Paths
    path_numbers: Array
    stamps: Array | int = 0
    owner: object = None

    def part(self, rows: Array | slice) -> Rows:
        """Return some of them."""
        stamps = self.stamps if isinstance(self.stamps, int) else self.stamps[rows]
        chosen = self.table[rows], self.shards[rows], self.paths, self.path_numbers[rows]
        return Rows(*chosen, stamps, self.owner)


class Shards(ABC):
    """Files of records, which can be read by number."""

    names: Sequence[str]
    bounds: Array  # the first record of each, and then the number of records
    fingerprint: str | None
    known_rows: Rows  # of the first records, and of as many more as cost nothing
    most_per_read: int | None = None  # shards

    @abstractmethod
    def rows(self, indices: Array) -> Rows:
        """Return the rows of some records, once their files can be read."""

    @abstractmethod
    def hold(self, now: list[int], then: list[int]) -> object:
        """Get some shards ready, and after them others, for as long as the result is kept."""

    def known_table(self) -> Array:
        """Return the rows of all records if they are known without a fetch, else of the first."""
        return self.known_rows.table

    def shards_of(self, indices: Array) -> Array:
        """Return the shard that each record is in."""
        return np.searchsorted(self.bounds, indices, "right") - 1

    def fetch(
        self, rows: Rows, offsets: Array, sizes: Array, spare: int = 0
    ) -> tuple[Fetched, dict[int, str]]:
        """Read a piece of each record's file. Return them, and why any is too large."""
        pieces = np.zeros(len(offsets), PIECE)
        pieces["path"], pieces["stamp"] = rows.path_numbers, rows.stamps
        pieces["offset"], pieces["size"] = offsets, sizes
        fetched, failures = rows.paths.read(pieces, limits.RECORD_BYTES.value, spare), {}
        for row in np.flatnonzero(pieces["fault"]).tolist() if fetched.faults else ():
            fault, name = int(pieces["fault"][row]), self.names[rows.shards[row]]
            if fault != TOO_LARGE:
                cause = (
                    "it has changed since it was opened" if fault == CHANGED else os.strerror(fault)
                )
                raise SourceError(f"{name}: {cause}")
            failures[row] = f"its {sizes[row]:,} bytes are over {limits.RECORD_BYTES}"
        return fetched, failures


class LocalShards(Shards):
    """Uncompressed files, read where they are."""

    def __init__(
        self, files: Sequence[str], layout: Layout, table: Array, statuses: Sequence[os.stat_result]
    ) -> None:
        self.names, self._paths = files, Paths(str(Path(file).absolute()) for file in files)
        self.bounds, self._table = (
            table[: len(files) + 1],
            table[len(files) + 1 :].reshape(-1, layout.columns),
        )
        self._stamps = np.array([stamp_of(status) for status in statuses])
        key = derived.digest(table) if layout.key is None else layout.key
        self.fingerprint = _name_of(statuses, key)
        first = np.arange(min(len(self._table), SCANNED_AT_ONCE))
        self.known_rows = self.rows_in(self._table, self.shards_of(first))
        self._warming: weakref.WeakValueDictionary[int, threading.Event] = (
            weakref.WeakValueDictionary()
        )

    @classmethod
    def open(
        cls, files: Sequence[str], layout: Layout, is_packed: Callable[[str], bool]
    ) -> LocalShards | None:
        """Index the files, or recall their index. Return None if any is compressed."""
        statuses = [Path(file).stat() for file in files]
        name = _name_of(statuses, layout.key)
        table = None if layout.key is None else derived.recall(name)
        if table is None:
            if any(map(is_packed, files)):
                return None
            table = _index(files, layout, sum(status.st_size for status in statuses))
            is_sound = table[len(files) + 1 :: layout.columns].min(initial=0) >= 0
            if layout.key is not None and is_sound and table[len(files)] >= _WORTH_REMEMBERING:
                derived.remember(name, table)
        return cls(files, layout, table, statuses)

    @classmethod
    def unindexed(cls, files: Sequence[str], statuses: Sequence[os.stat_result]) -> LocalShards:
        """Return files for a format that keeps its own table."""
        layout = Layout(1, lambda _: False, lambda *_: iter(()), "")
        return cls(files, layout, np.zeros(len(files) + 1, np.int64), statuses)

    def rows(self, indices: Array) -> Rows:
        """Look the records up."""
        return self.rows_in(self._table[indices], self.shards_of(indices))

    def rows_in(self, table: Array, shards: Array) -> Rows:
        """Return rows that describe these shards."""
        return Rows(table, shards, self._paths, shards, self._stamps[shards])

    def hold(self, now: list[int], then: list[int]) -> object:
        """Read shards into the page cache from end to end, as slow disks like it."""
        fresh = {shard: threading.Event() for shard in (*now, *then) if shard not in self._warming}
        self._warming.update(fresh)
        if fresh:
            wanted = [(self._paths[shard], weakref.ref(token)) for shard, token in fresh.items()]
            background.start(lambda: _warm(wanted))
        return [self._warming.get(shard) for shard in (*now, *then)]


def _warm(files: Sequence[tuple[str, Callable[[], object]]]) -> None:
    room = machine.available_memory() // 4  # more would push out what is about to be read
    for path, token in files:
        with contextlib.suppress(OSError), Path(path).open("rb", buffering=0) as file:
            for chunk in chunks_of(file):
                room -= len(chunk)
                if room < 0 or not token():
                    break


def _name_of(statuses: Sequence[os.stat_result], key: object) -> str:
    return derived.fingerprint([derived.file_identity(status) for status in statuses], key)


def _index(files: Sequence[str], layout: Layout, total: int) -> Array:
    """Return the bounds of the shards, and then all rows, as one flat table."""
    with progress_bar(total, unit="B", title="Indexing") as bar:

        def scan(numbers: range) -> Array:
            file = files[numbers[0]]
            return scanned(file, file, layout, Path(file), bar.update)

        if len(files) == 1:
            tables = [scan(range(1))]
        else:
            tables = [*background.in_parallel(len(files), 1, machine.usable_cores(), lambda: scan)]
    bounds = np.cumsum([0, *map(len, tables)])
    return np.concatenate([bounds, *(table.ravel() for table in tables)])


def scanned(
    path: str, name: str, layout: Layout, original: Path | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> Array:  # fmt: skip
    """Return the rows of one file."""
    runs, done = [np.empty((0, layout.columns), np.int64)], 0
    with Path(path).open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise SourceError(f"{name}: the file is empty")
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    try:
        for run in layout.scan(data, original):
            background.check_stop()
            if isinstance(run, Gap):
                if not layout.salvage:
                    raise ValueError(f"{run.cause} (salvage=True reads what is left)")
                runs.append(np.array([[-1 - run.at, *[0] * (layout.columns - 1)]]))
                continue
            runs.append(run)
            reached = int(run[-1, 0]) if len(run) else done
            advance(reached - done)
            done = reached
    except ValueError as error:
        raise SourceError(f"{name}: {error}") from None
    advance(len(data) - done)
    return np.concatenate(runs)
