"""What the engine asks of a dataset."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from prefetch.images.table import Images
from prefetch.native.jit import Array


class Records(NamedTuple):
    """The result of one read: a row of `images` and an entry of `labels` for each record."""

    images: Images
    labels: Array | None


class Source(ABC):
    """A dataset whose records can be read by number, from several threads at once."""

    name: str
    """What error messages call it."""

    format: str = "custom"

    fingerprint: str | None = None
    """Changes whenever the contents do. Without one, nothing derived from it is kept or shared."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def read(self, indices: Array) -> Records:
        """Return the records with these numbers, marking bad ones with `Images.fail`."""

    def key(self, index: int) -> str:
        """Return the name under which a record is stored."""
        return str(index)

    def __repr__(self) -> str:
        return f"<{self.format} source {self.name!r} of {len(self)} records>"
