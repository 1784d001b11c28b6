"""LevelDB's tables and logs, read where they lie.

The LevelDB library writes to a database on opening it, and lets only one process do so. It has no
access by position either.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import cast

import numpy as np

from prefetch import derived, limits
from prefetch.errors import SourceError
from prefetch.native.crc32c import masked_crc
from prefetch.native.jit import Array, kernel
from prefetch.native.simd import read
from prefetch.sources.formats import leveldb_files
from prefetch.sources.storage.files import Fetched
from prefetch.sources.storage.shards import LocalShards

# A row is a file's number, a piece of it, and where the value is in what that piece unpacks to.
_FILE, _OFFSET, _SIZE, _VALUE, _VALUE_SIZE, _IS_PACKED = range(6)


class LevelDb:
    """The live entries of a database, as of the moment it was opened."""

    format = "LevelDB"

    def __init__(self, folder: Path, name: str) -> None:
        try:
            files = leveldb_files.live_files(folder)
            self._is_log = [file.suffix == ".log" for file in files]
            statuses = [file.stat() for file in files]
            self.fingerprint = derived.fingerprint(
                "LevelDB 2", [*map(derived.file_identity, statuses)]
            )
            self._table = derived.remembered(
                self.fingerprint, lambda: leveldb_files.index(files)
            ).reshape(-1, 6)
        except (IndexError, struct.error, OverflowError):
            raise SourceError(
                f"{name}: not a sound LevelDB database: an entry is damaged"
            ) from None
        except (ValueError, FileNotFoundError) as error:
            raise SourceError(f"{name}: not a sound LevelDB database: {error}") from None
        if not len(self._table):
            raise SourceError(f"{name}: the database holds no records")
        self._files = LocalShards.unindexed([str(file) for file in files], statuses)

    def __len__(self) -> int:
        return len(self._table)

    def key(self, index: int) -> bytes:
        """Return the key of an entry, counting in key order."""
        row = self._table[index : index + 1]
        fetched, failures = self._fetch(row, 0)
        try:
            contents = self._contents(fetched.piece(0), *row[0, :_SIZE].tolist()).data
            if self._is_log[row[0, _FILE]] and not failures:
                return bytes(leveldb_files.sized(contents, 0)[0])
            return next(
                key[:-8]
                for key, at, _ in leveldb_files.block_entries(contents)
                if at == row[0, _VALUE]
            )
        except (ValueError, IndexError, StopIteration):
            return b"%d" % index

    def values(self, indices: Array) -> tuple[Fetched, dict[int, str]]:
        """Read and verify the block of each entry. One that is not plain is unpacked."""
        table = self._table[indices]
        packed = np.flatnonzero(
            table[:, _IS_PACKED] & (table[:, _VALUE_SIZE] <= limits.RECORD_BYTES.value)
        )
        spare = int(table[packed, _VALUE_SIZE].sum())
        fetched, failures = self._fetch(table, spare)
        spans = fetched.spans[:, :1] + np.cumsum(table[:, _VALUE:_IS_PACKED], 1)
        is_doubtful = table[:, _IS_PACKED] == 0
        _check_blocks(fetched.data, fetched.spans, is_doubtful)
        for row in np.flatnonzero(is_doubtful).tolist():
            failures.setdefault(row, "its block does not match its checksum")
        memory, at = cast("Array", fetched.data.base), len(fetched.data) - spare
        for row, (file, offset, _, start, size, _) in zip(
            packed.tolist(), table[packed].tolist(), strict=True
        ):
            try:
                memory[at : at + size] = self._contents(fetched.piece(row), file, offset)[
                    start : start + size
                ]
                spans[row], at = (at, at + size), at + size
            except ValueError as error:
                failures.setdefault(row, str(error))
        too_large = table[:, _VALUE_SIZE] > limits.RECORD_BYTES.value
        failures |= dict.fromkeys(
            np.flatnonzero(too_large).tolist(), f"it is over {limits.RECORD_BYTES}"
        )
        spans[list(failures)] = -1
        return fetched._replace(spans=spans), failures

    def _fetch(self, table: Array, spare: int) -> tuple[Fetched, dict[int, str]]:
        rows = self._files.rows_in(table, table[:, _FILE])
        return self._files.fetch(rows, table[:, _OFFSET], table[:, _SIZE], spare)

    def _contents(self, piece: Array, file: int, offset: int) -> Array:
        return (
            leveldb_files.without_headers(piece, offset)
            if self._is_log[file]
            else leveldb_files.unpack_block(piece)
        )


@kernel
def _check_blocks(data: Array, spans: Array, is_doubtful: Array) -> None:
    for i in range(len(spans)):
        start, end = spans[i, 0], spans[i, 1] - 4
        if is_doubtful[i] and start < end:
            is_doubtful[i] = masked_crc(data, start, end) != read(data, end, np.uint32)
