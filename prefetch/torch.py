"""Batches as PyTorch tensors, in place of `torch.utils.data.DataLoader`."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch import checks
from prefetch.batch import Batch
from prefetch.config.ranks import ranks_of_torch
from prefetch.extras import require
from prefetch.layer import DataLayer, continue_from
from prefetch.sources import Source
from prefetch.transform.pool import Lease, Slot
from prefetch.transform.spec import Transform

__all__ = ["Loader", "TensorBatch"]

log = logging.getLogger("prefetch")
torch = require("torch", "torch")


class TensorBatch(tuple[Any, Any]):
    """The pair `(data, label)`, with a `Batch`'s other attributes and any further fields."""

    _details: Batch
    fields: dict[str, Any]

    @property
    def data(self) -> Any:
        """The samples; with several views, a tuple of them."""
        return self[0]

    @property
    def label(self) -> Any:
        """The labels, or None."""
        return self[1]

    @property
    def index(self) -> Any:
        """Each sample's record number; -1 for padding."""
        return torch.from_numpy(self._details.index)

    @property
    def valid(self) -> Any:
        """Which rows are samples rather than padding."""
        return self.index >= 0

    @property
    def keys(self) -> list[str | None]:
        """Each sample's key in its source."""
        return self._details.keys

    def to(self, device: Any, non_blocking: bool = False) -> TensorBatch:
        """Move the data, labels and fields to a device. Lightning calls this."""

        def move(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(move, value))
            return value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value

        moved = TensorBatch(map(move, self))
        if vars(self):
            moved._details, moved.fields = (
                self._details,
                {k: move(v) for k, v in self.fields.items()},
            )
        return moved

    def __getitem__(self, item: Any) -> Any:
        return self.fields[item] if isinstance(item, str) else super().__getitem__(item)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("fields", ()):
            raise AttributeError(f"the batch has no field {name!r}")
        return self.fields[name]


class Loader(Iterable[TensorBatch]):
    """A `DataLayer` that yields tensors, without copying.

    It takes the layer's arguments. `channels_last` gives NCHW tensors in that memory format, and
    `pin_memory` has batches written straight into pinned memory. If `torch.distributed` is
    initialised only later, as under Lightning, the ranks are picked up then.
    """

    batch_sampler = None  # Lightning looks for one wherever there is a sampler

    def __init__(
        self, source: Any, batch_size: int,
        transform: Transform | Sequence[Transform] | None = None,
        *, channels_last: bool = False, pin_memory: bool = False, **settings: Any,
    ) -> None:  # fmt: skip
        self._start(None, (source, batch_size, transform), channels_last, pin_memory, settings)

    @classmethod
    def from_prototxt(
        cls, path: str | os.PathLike[str], phase: str = "TRAIN", *, channels_last: bool = False,
        pin_memory: bool = False, **settings: Any,
    ) -> Loader:  # fmt: skip
        """Open a prototxt's data layer, as `DataLayer.from_prototxt` does."""
        loader = cls.__new__(cls)
        loader._start("from_prototxt", (path, phase), channels_last, pin_memory, settings)
        return loader

    def _start(
        self, method: str | None, arguments: tuple[Any, ...], channels_last: bool, pin_memory: bool,
        settings: dict[str, Any],
    ) -> None:  # fmt: skip
        self._channels_last = checks.switch("channels_last", channels_last)
        if channels_last:
            settings["layout"] = checks.one_of(
                "with channels_last, layout", settings.get("layout") or "NHWC", ["NHWC"]
            )
        self._pins = checks.switch("pin_memory", pin_memory) and _can_pin()
        self._recipe = method, arguments, settings
        self._state: dict[str, Any] | None = None
        self._layer: DataLayer | None = None
        # Lightning's further processes have WORLD_SIZE and no RANK until they have joined.
        if "RANK" in os.environ or "WORLD_SIZE" not in os.environ or ranks_of_torch():
            self._current()

    def _current(self) -> DataLayer:
        """Return the layer, made anew if this process has since become a rank."""
        ranks = ranks_of_torch()
        if self._layer is not None and ranks not in (None, self._ranks):
            self._state = self._layer.state_dict()
            self._layer.close()
            self._layer = None
        if self._layer is None:
            method, arguments, settings = self._recipe
            kind = _PinnedLayer if self._pins else DataLayer
            self._layer = (getattr(kind, method) if method else kind)(*arguments, **settings)
            self._ranks: tuple[int, int] | None = ranks
            state, self._state = self._state, None
            if state:
                continue_from(self._layer, state)
        return self._layer

    @property
    def layer(self) -> DataLayer:
        """The layer, for its `stats()`, `shape` and the like."""
        return self._current()

    @property
    def dataset(self) -> Source:
        """The source."""
        return self.layer.source

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch of this rank."""
        return self.layer.batch_size

    @property
    def sampler(self) -> Loader:
        """The loader itself, for scripts that call `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self.layer)

    def __iter__(self) -> Iterator[TensorBatch]:
        return map(self._as_tensors, self.layer)

    def forward(self) -> TensorBatch:
        """Return the next full batch of the epochs laid end to end."""
        return self._as_tensors(self.layer.forward())

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a restored position lies in it."""
        self.layer.set_epoch(epoch)

    def set_size(self, size: int | None) -> None:
        """Give the next batches another side."""
        self.layer.set_size(size)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered."""
        return self.layer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position."""
        self.layer.load_state_dict(state)

    def close(self) -> None:
        """Stop the threads."""
        if self._layer is not None:
            self._layer.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = self._state if self._layer is None else self._layer.state_dict()
        return {**vars(self), "_layer": None, "_state": state}

    def _as_tensors(self, batch: Batch) -> TensorBatch:
        data = (
            tuple(map(self._image, batch.data))
            if isinstance(batch.data, tuple)
            else self._image(batch.data)
        )
        label = None if batch.label is None else _tensor(batch.label)
        tensors = TensorBatch((data, label))
        tensors.fields = {
            k: _tensor(v) if isinstance(v, np.ndarray) else v for k, v in batch.fields.items()
        }
        tensors._details = batch
        batch.data = batch.label = None  # only the tensors hold the blob
        return tensors

    def _image(self, array: Any) -> Any:
        tensor = (
            _in_pinned_storage(array)
            if self._pins and isinstance(array, np.ndarray)
            else _tensor(array)
        )
        return tensor.permute(0, 3, 1, 2) if self._channels_last and tensor.ndim == 4 else tensor


def _tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype.kind == "V":  # bfloat16, which NumPy cannot export
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _can_pin() -> bool:
    if not torch.cuda.is_available():
        log.warning("pin_memory has no effect, as PyTorch finds no GPU")
    return bool(torch.cuda.is_available())


class _PinnedLayer(DataLayer):
    @property
    def _allocate(self) -> Callable[[int], Slot]:  # type: ignore[override]
        return partial(_pinned_slot, torch.cuda.current_device())


def _pinned_slot(device: int, size: int) -> Slot:
    with torch.cuda.device(device):  # or each rank's threads would make a context on the first GPU
        storage = torch.empty(max(size, 1), dtype=torch.uint8, pin_memory=True)
    return Slot(storage, storage.data_ptr(), size)


def _in_pinned_storage(array: Any) -> Any:
    """Return a view of PyTorch's own storage, so that it is not reused under a copy in flight."""
    lease = array
    while not isinstance(lease, Lease):
        lease = lease.base
    storage: Any = lease.slot.owner
    return storage[: array.nbytes].view(_tensor(array).dtype).view(array.shape)
