"""Shards that must be fetched or unpacked before they can be read."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import activity, background, derived, machine
from prefetch.errors import SourceError
from prefetch.locks import ProcessLock
from prefetch.native.jit import Array
from prefetch.progress import progress_bar
from prefetch.sources.storage import staging
from prefetch.sources.storage.files import Paths
from prefetch.sources.storage.locations import is_remote, shown
from prefetch.sources.storage.shards import Gap, Layout, Rows, Shards, scanned
from prefetch.sources.storage.staging import Copy
from prefetch.sources.storage.transport import Transport, Version

log = logging.getLogger("prefetch")

_FETCHERS = 8
_HEAD_BYTES, _HEAD_RECORDS = 1 << 16, 8
_UNNAMED_KEPT = 16  # copies that found no room in the cache folder
_FETCHES_WORTH_A_WARNING = 3


class _Ticket:
    """One shard's copy, or the work on it. Both end when the last holder lets go."""

    copy: Future[Copy]

    def __init__(self) -> None:
        self.is_needed = threading.Event()


class StagedShards(Shards):
    """Remote or compressed files. With `counts`, none is fetched until it is needed."""

    most_per_read = 32  # each takes a descriptor

    def __init__(
        self, locations: Sequence[str], layout: Layout, transport: Transport,
        counts: Sequence[int] | None,
    ) -> None:  # fmt: skip
        self.names = [shown(location) for location in locations]
        self._locations = [x if is_remote(x) else str(Path(x).absolute()) for x in locations]
        self._layout, self._transport, self._counts = layout, transport, counts
        self._versions: dict[int, Version] = {}
        self._tables: dict[int, Array] = {}  # each shard's size, and then its rows
        self._fetches, self._has_warned = Counter[int](), False
        self._unnamed: deque[_Ticket] = deque(maxlen=_UNNAMED_KEPT)
        self._process, self._lock = -1, ProcessLock()
        self._forget_other_processes()
        if counts is None:
            counts = self._count()
        self.bounds = np.cumsum([0, *counts])
        remote = any(map(is_remote, locations))
        facts = (
            (self._locations, counts) if remote else [self._version(n) for n in range(len(counts))]
        )
        self.fingerprint = None if layout.key is None else derived.fingerprint(facts, layout.key)
        self.known_rows = self._head(
            int(np.searchsorted(self.bounds, 0, "right")) - 1 if sum(counts) else 0
        )

    def rows(self, indices: Array) -> Rows:
        """Wait for the shards of some records, and look them up."""
        shards = self.shards_of(indices)
        needed, numbers = np.unique(shards, return_inverse=True)
        unheld = [shard for shard in needed.tolist() if shard not in self._tickets]
        tickets = self._lock.run(lambda: self._tickets_for(needed.tolist(), [], retry=True))
        pending = dict(zip(needed.tolist(), (ticket.copy for ticket in tickets), strict=True))
        activity.narrow(
            lambda: (
                "the fetch of "
                + ", ".join(self.names[n] for n, copy in pending.items() if not copy.done())
            )
        )
        background.wait_for(*pending.values())
        paths = Paths([copy.result().path for copy in pending.values()])
        table = np.empty((len(indices), self._layout.columns), np.int64)
        for shard, ticket in zip(needed.tolist(), tickets, strict=True):
            own = shards == shard
            table[own] = self._rows_of(shard)[indices[own] - self.bounds[shard]]
            if shard in unheld:
                self._note_unannounced(shard, ticket)
        return Rows(table, shards, paths, numbers, 0, tickets)

    def known_table(self) -> Array:
        """Return the rows of every shard if they were counted, else the first few."""
        if self._counts is not None:
            return self.known_rows.table
        return np.concatenate([self._rows_of(shard) for shard in range(len(self.names))])

    def hold(self, now: list[int], then: list[int]) -> object:
        """Start fetching, and keep the copies from eviction."""
        return self._lock.run(lambda: self._tickets_for(now, then, retry=False))

    def _forget_other_processes(self) -> None:
        if self._process != os.getpid():  # a fork brings tickets whose threads it left behind
            self._process = os.getpid()
            self._tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
            self._turns = threading.Semaphore(_FETCHERS)
            self._token = f"private-{secrets.token_hex(8)}"
            weakref.finalize(
                self, _delete_private_copies, derived.folder(), self._token, os.getpid()
            )

    def _tickets_for(self, now: list[int], then: list[int], retry: bool) -> list[_Ticket]:
        tickets: list[_Ticket] = []
        self._forget_other_processes()
        for shard in (*now, *then):
            ticket = self._tickets.get(shard)
            if ticket is None or (retry and ticket.copy.done() and ticket.copy.exception()):
                ticket = self._tickets[shard] = ticket or _Ticket()
                first = [each.copy for each in tickets[: len(now)] if len(tickets) >= len(now)]
                ticket.copy = self._begin(shard, ticket, first)
            if len(tickets) < len(now):
                ticket.is_needed.set()
            tickets.append(ticket)
        return tickets

    def _begin(self, shard: int, ticket: _Ticket, first: list[Future[Copy]]) -> Future[Copy]:
        if shard in self._tables and (copy := self._existing(shard)):
            ready: Future[Copy] = Future()
            ready.set_result(copy)
            return ready
        is_needed, holder = ticket.is_needed, weakref.ref(ticket)

        def fetch() -> Copy:
            while not (is_needed.is_set() or all(each.done() for each in first)):
                background.check_stop()
                is_needed.wait(0.02)
            first.clear()
            with self._turns:
                return self._stage(shard)

        return background.start(fetch, lambda: holder() is None)

    def _version(self, shard: int) -> Version:
        if shard not in self._versions:
            self._versions[shard] = self._transport.version(self._locations[shard])
        return self._versions[shard]

    def _name(self, shard: int) -> str:
        return self._version(shard).identity or f"{self._token}-{shard}"

    def _existing(self, shard: int) -> Copy | None:
        copy = staging.existing(self._name(shard))
        return copy if copy and copy.size == self._tables[shard][0] else None

    def _rows_of(self, shard: int) -> Array:
        return self._tables[shard][1:].reshape(-1, self._layout.columns)

    def _stage(self, shard: int) -> Copy:
        """Return a shard's copy, and have its table."""
        try:
            was_known = shard in self._versions
            contents = partial(self._contents, shard, check_version=was_known)
            name, size = self._name(shard), self._version(shard).size
            return staging.staged(name, contents, size, partial(self._index, shard))
        except (OSError, ValueError) as error:
            raise SourceError(
                f"{self.names[shard]}: {getattr(error, 'strerror', 0) or error}"
            ) from None

    def _contents(self, shard: int, check_version: bool) -> Iterator[bytes]:
        location, version = self._locations[shard], self._version(shard)
        if check_version and self._transport.version(location) != version:
            raise SourceError(f"{self.names[shard]}: it has changed since it was opened")
        yield from self._transport.contents(location, version, self._layout.recognises)

    def _note_unannounced(self, shard: int, ticket: _Ticket) -> None:
        """Deal with a shard that nobody holds, as under a full shuffle."""
        copy = ticket.copy.result()
        if not copy.place:
            self._unnamed.append(ticket)
        self._fetches[shard] += copy.is_new
        if self._fetches[shard] == _FETCHES_WORTH_A_WARNING and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s is fetched or unpacked again and again, as the shards do not fit in the cache "
                "folder: pass shard_window=4, or raise PREFETCH_CACHE_BYTES",
                self.names[shard],
            )

    def _table_name(self, shard: int) -> str | None:
        identity, key = self._version(shard).identity, self._layout.key
        return derived.fingerprint(identity, key) if identity and key is not None else None

    def _index(self, shard: int, copy: Copy) -> None:
        name = self._table_name(shard)
        table = derived.recall(name) if name else None
        if table is None or table[0] != copy.size:
            rows = scanned(copy.path, self.names[shard], self._layout)
            gaps = np.flatnonzero(rows[:, 0] < 0)
            if len(gaps) and self._counts:  # they stand for as many records as are missing
                lost = max(0, self._counts[shard] - len(rows) + len(gaps))
                rows = np.concatenate([np.delete(rows, gaps, 0), rows[np.resize(gaps, lost)]])
            table = np.append(copy.size, rows)
            if name and not len(gaps):
                derived.remember(name, table)
        count = (len(table) - 1) // self._layout.columns
        if self._counts is not None and count != self._counts[shard]:
            raise SourceError(
                f"{self.names[shard]} holds {count:,} records, "
                f"and counts= says {self._counts[shard]:,}"
            )
        if not np.array_equal(self._tables.setdefault(shard, table), table):
            raise SourceError(f"{self.names[shard]}: it has changed since it was opened")

    def _count(self) -> list[int]:
        """Index every shard, or recall its index."""
        remote, reported = any(map(is_remote, self._locations)), threading.Lock()

        def count(numbers: range) -> int:
            shard, name = numbers[0], self._table_name(numbers[0])
            if name and (table := derived.recall(name)) is not None:
                self._tables[shard] = table
            else:
                if remote and reported.acquire(blocking=False):
                    log.warning(
                        "fetching %d shard(s) once to count their records: "
                        "pass counts= to start at once",
                        len(self.names),
                    )
                ticket = _Ticket()
                ticket.copy = Future()
                ticket.copy.set_result(self._stage(shard))
                if not ticket.copy.result().place:
                    self._tickets[shard] = ticket
                    self._unnamed.append(ticket)
            return len(self._rows_of(shard))

        threads, counts = _FETCHERS if remote else machine.usable_cores(), []
        with progress_bar(len(self.names), unit=" shards", title="Indexing") as bar:
            for each in background.in_parallel(len(self.names), 1, threads, lambda: count):
                counts.append(each)
                bar.update()
        return counts

    def _head(self, shard: int) -> Rows:
        """Return the first few rows, from no more of a shard than they take."""
        copy, location, wanted = Copy.unnamed(), self._locations[shard], _HEAD_BYTES
        contents = self._transport.contents(location, self._version(shard), self._layout.recognises)
        with contextlib.closing(contents), contextlib.suppress(ValueError):
            for chunk in contents:
                copy.write(chunk)
                if copy.size >= wanted:
                    wanted = 2 * copy.size
                    if len(self._sound_rows(copy)) >= _HEAD_RECORDS:
                        break
        table = self._sound_rows(copy)[:_HEAD_RECORDS]  # however much has happened to arrive
        zeros = np.zeros(len(table), np.int64)
        return Rows(table, zeros + shard, Paths([copy.path]), zeros, 0, copy)

    def _sound_rows(self, copy: Copy) -> Array:
        runs: list[Any] = [np.empty((0, self._layout.columns), np.int64)]
        with contextlib.suppress(ValueError):
            data = np.frombuffer(Path(copy.path).read_bytes(), np.uint8)
            scan = self._layout.scan(data, None)
            runs += itertools.takewhile(lambda run: not isinstance(run, Gap), scan)
        return np.concatenate(runs)


def _delete_private_copies(folder: Path, token: str, process: int) -> None:
    """Nothing could tell a later run whether these are still current."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{token}-*") if process == os.getpid() else ():
            path.unlink(missing_ok=True)
