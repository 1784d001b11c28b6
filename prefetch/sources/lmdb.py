"""LMDB databases of Caffe and Caffe2 records."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from prefetch.images.table import Order
from prefetch.native.jit import Array
from prefetch.sources.base import Records, Source
from prefetch.sources.btree import BTree
from prefetch.sources.datum import parse_datums


class LmdbSource(Source):
    """The records of one database, in key order. Nothing may write to it while it is open."""

    format = "LMDB"

    def __init__(self, file: Path, name: str, stored_order: Order) -> None:
        self.name = name
        self._stored_order = stored_order
        self._tree = BTree(file, name)
        self.fingerprint = self._tree.fingerprint

    def __len__(self) -> int:
        return len(self._tree)

    def read(self, indices: Array) -> Records:
        """Return views of the records with these numbers."""
        spans = self._tree.spans(np.ascontiguousarray(indices, np.int64))
        return parse_datums(self._tree.data, spans, self._stored_order)

    def key(self, index: int) -> str:
        """Return a record's LMDB key, with bytes that are not UTF-8 escaped."""
        return self._tree.key(index).decode(errors="backslashreplace")
