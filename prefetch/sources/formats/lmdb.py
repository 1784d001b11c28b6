"""Random access to the values of an LMDB file, by walking its pages in a read-only map.

liblmdb has no access by position, faults in each value that a cursor passes (so listing a
database reads all of it), may be opened only once per process, and trusts every page. This walk
touches only branch and leaf pages, and checks each offset that it follows.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefetch import derived
from prefetch.errors import SourceError
from prefetch.native.jit import Array, inlined, kernel, signed
from prefetch.native.simd import read
from prefetch.sources.storage.files import Fetched
from prefetch.sources.storage.mapped import MappedFile

_MAGIC = 0xBEEFC0DE
_PAGE_HEADER_OF_FORMAT = {1: 16, 3: 24}  # written by LMDB 0.9 and 1.0
_META = struct.Struct("<II16xIH42x4xHH8xQ8xQQQQ")
_ENCRYPTED, _DUPLICATE_KEYS = 0x2000, 0x04  # flags of the file and of its main table
_BRANCH, _LEAF = 1, 2  # page flags
_ON_OVERFLOW_PAGES = 1  # node flag
_NODE_HEADER = 8
_MAX_DEPTH = 32
_LEAVES_WORTH_REMEMBERING = 1024


class _Meta(NamedTuple):
    magic: int
    format: int
    page_size: int
    file_flags: int
    table_flags: int
    depth: int
    leaves: int
    entries: int
    root: int
    last_page: int
    transaction: int


class BTree:
    """The main table of one LMDB file, as of the moment it was opened."""

    format = "LMDB"

    def __init__(self, path: Path, name: str) -> None:
        self._name = name
        self._file = MappedFile(path, name)
        self._map, self.data = self._file.map, self._file.data
        self._page_header, meta = self._newest_meta()
        self._page_size = meta.page_size
        self._used_bytes = (meta.last_page + 1) * meta.page_size
        if len(self.data) < self._used_bytes:
            raise SourceError(
                f"{name}: the database is truncated: "
                f"{len(self.data):,} of its {self._used_bytes:,} bytes are there"
            )
        if meta.file_flags & _ENCRYPTED or meta.table_flags & _DUPLICATE_KEYS:
            raise SourceError(f"{name}: encrypted and duplicate-key databases are not supported")
        if meta.entries == 0:
            raise SourceError(f"{name}: the database holds no records")
        self.fingerprint = derived.fingerprint("lmdb", self._file.identity, meta)
        if meta.leaves < _LEAVES_WORTH_REMEMBERING:
            self._nodes = self._walk(meta)
        else:
            self._nodes = derived.remembered(self.fingerprint, lambda: self._walk(meta))

    @staticmethod
    def recognises(start: bytes) -> bool:
        """Look for the magic number, after a page header of either size."""
        magic = struct.pack("<I", _MAGIC)
        return any(start[at : at + 4] == magic for at in _PAGE_HEADER_OF_FORMAT.values())

    def __len__(self) -> int:
        return len(self._nodes)

    def key(self, index: int) -> bytes:
        """Return the key of entry `index`, counting in key order."""
        self._file.check()
        start = int(self._nodes[index]) + _NODE_HEADER
        return self._map[start : start + int.from_bytes(self._map[start - 2 : start], "little")]

    def values(self, indices: Array) -> tuple[Fetched, dict[int, str]]:
        """Return where each value starts and ends in the map; -1 for one outside the file."""
        self._file.check()
        spans = np.empty((len(indices), 2), np.int64)
        if not _find_values(
            self.data, self._nodes, indices, self._page_size, self._page_header, spans
        ):
            raise IndexError(f"{self._name}: record numbers must lie in 0..{len(self) - 1}")
        self._file.expect(spans)
        return Fetched(self.data, spans), {}

    def _newest_meta(self) -> tuple[int, _Meta]:
        for version, header in _PAGE_HEADER_OF_FORMAT.items():
            if self._map[header : header + 8] != struct.pack("<II", _MAGIC, version):
                continue
            try:
                first = _Meta(*_META.unpack_from(self._map, header))
                second = _Meta(*_META.unpack_from(self._map, first.page_size + header))
            except struct.error:
                raise SourceError(f"{self._name}: the database is truncated") from None
            if second[:3] != first[:3] or not 512 <= first.page_size <= 65536:
                raise SourceError(f"{self._name}: the database's first pages are damaged")
            return header, max(first, second, key=lambda meta: meta.transaction)
        raise SourceError(f"{self._name}: not an LMDB database (it starts {self._map[:8]!r})")

    def _walk(self, meta: _Meta) -> Array:
        pages = self.data[: self._used_bytes]
        if meta.entries <= len(pages) // _NODE_HEADER and meta.root <= meta.last_page:
            nodes, trail = np.empty(meta.entries, np.int64), np.zeros((_MAX_DEPTH, 2), np.int64)
            if _list_nodes(pages, meta.page_size, self._page_header, meta.root, trail, nodes):
                nodes.flags.writeable = False
                return nodes
        raise SourceError(f"{self._name}: the database's index pages are damaged")


@inlined
def _u16(data: Array, at: int) -> int:
    return signed(read(data, at, np.uint16))


@kernel
def _list_nodes(
    data: Array, page_size: int, header: int, root: int, trail: Array, nodes: Array
) -> bool:
    """Fill `nodes` with the offset of each entry, in key order. Return whether the tree is sound.

    `trail` holds, for each level above the current one, a page and how much of it is done.
    """
    base = header if header > 16 else 0  # format 3 counts offsets from the end of the header
    trail[0, 0] = root
    level = found = 0
    while level >= 0:
        number, done = trail[level, 0], trail[level, 1]
        page = number * page_size
        if number >= len(data) // page_size or read(data, page, np.int64) != number:
            return False
        flags = _u16(data, page + header - 6) & (_BRANCH | _LEAF)
        count = (_u16(data, page + header - 4) + base - header) // 2
        if count <= 0 or header + 2 * count > page_size or flags not in (_BRANCH, _LEAF):
            return False
        if done == count:
            level -= 1
            continue
        node = page + base + _u16(data, page + header + 2 * done)
        if node + _NODE_HEADER > page + page_size:
            return False
        trail[level, 1] += 1
        if flags == _LEAF:
            if found == len(nodes):
                return False
            nodes[found] = node
            found += 1
        else:
            level += 1
            if level == len(trail):
                return False
            trail[level, 0], trail[level, 1] = read(data, node, np.int64) & 0xFFFFFFFFFFFF, 0
    return found == len(nodes)


@kernel
def _find_values(
    data: Array, nodes: Array, indices: Array, page_size: int, header: int, spans: Array
) -> bool:
    for i in range(len(indices)):
        if not 0 <= indices[i] < len(nodes):
            return False
        spans[i, 0] = spans[i, 1] = -1
        node = nodes[indices[i]]
        size, flags = signed(read(data, node, np.uint32)), _u16(data, node + 4)
        key_size = _u16(data, node + 6)
        start = node + _NODE_HEADER + key_size + (key_size & 1 if header > 16 else 0)
        if flags == _ON_OVERFLOW_PAGES and start + 8 <= len(data):
            page = read(data, start, np.int64)
            start = page * page_size + header if 0 < page < len(data) // page_size else len(data)
        elif flags:
            continue
        if start + size <= len(data):
            spans[i, 0], spans[i, 1] = start, start + size
    return True
