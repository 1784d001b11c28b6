"""What a layer delivers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from prefetch.native.jit import Array


class Batch:
    """Unpacks as `data, label`, and is never overwritten while anything refers to it."""

    __slots__ = ("_key_of", "data", "fields", "index", "label")

    def __init__(
        self,
        data: Any,
        label: Any,
        index: Array,
        key_of: Callable[[int], str | None],
        fields: dict[str, Any],
    ) -> None:
        self.data = data
        """The samples, contiguous, in the layer's dtype and layout."""
        self.label = label
        """A label for each sample, or None if there are none."""
        self.index = index
        """Each sample's record number; -1 for padding."""
        self.fields = fields
        """Any further values of each sample, by name, on the host. They are attributes too."""
        self._key_of = key_of

    def __getattr__(self, name: str) -> Any:
        if name == "fields" or name not in self.fields:
            raise AttributeError(f"the batch has no field {name!r}")
        return self.fields[name]

    @property
    def valid(self) -> Array:
        """Which rows are samples rather than padding."""
        return self.index >= 0

    @property
    def keys(self) -> list[str | None]:
        """Each sample's key in its source; None for padding."""
        return [self._key_of(record) if record >= 0 else None for record in self.index.tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        # The source holds open files, and is needed only for the keys.
        keys = dict(zip(self.index.tolist(), self.keys, strict=True))
        return Batch, (self.data, self.label, self.index, keys.__getitem__, self.fields)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.label))

    def __getitem__(self, item: int | str) -> Any:
        return self.fields[item] if isinstance(item, str) else (self.data, self.label)[item]

    def __repr__(self) -> str:
        return f"<Batch of {self.data.dtype} {self.data.shape}>"
