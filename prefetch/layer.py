"""`DataLayer`, the one front door."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prefetch import checks, derived
from prefetch.batch import Batch
from prefetch.checks import refuse_unknown
from prefetch.config.overrides import LayerChoice, layer_arguments
from prefetch.config.ranks import ranks_of_torch
from prefetch.config.spec import LayerSpec
from prefetch.engine.pipeline import Pipeline
from prefetch.engine.schedule import Schedule
from prefetch.errors import ConfigError, DeviceError, PrefetchError, RecordError
from prefetch.locks import cached_property
from prefetch.sources import Source
from prefetch.sources.options import Options
from prefetch.transform.pool import Slot
from prefetch.transform.spec import MAX_SIDE, TRANSFORM_FIELDS, Transform

_STATE_VERSION = 1


class DataLayer:
    """Batches from a dataset, prefetched on threads, that depend only on data, settings and seed.

    Call `forward()` for an endless stream as in Caffe, or iterate for one epoch at a time.
    docs/configuration.md describes the arguments. `source`, and any further keywords, go to
    `open_source`.
    """

    _allocate: Callable[[int], Slot] | None = None  # a framework's own memory, for host blobs

    def __init__(
        self,
        source: Any,
        batch_size: int,
        transform: Transform | Sequence[Transform] | None = None,
        *,
        phase: str | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        device: str | None = None,
        dtype: str = "float32",
        layout: str | None = None,
        threads: int | None = None,
        parser_threads: int | None = None,
        prefetch: int | None = None,
        cache: bool | int = False,
        device_cache: int = 0,
        precache: bool = False,
        seek_index: bool = True,
        labels: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool | None = None,
        shard_window: int | None = None,
        repeats: int = 1,
        last_batch: str | None = None,
        on_error: str | Callable[[RecordError], object] = "raise",
        skip_limit: float | None = None,
        **source_options: Any,
    ) -> None:
        refuse_unknown(source_options, _argument_names())
        given = {name: value for name, value in locals().items() if name != "self"}
        spec = self._spec = LayerSpec.resolve(**given)
        del given["source_options"]
        self._arguments = given | {"source": spec.source}
        self._schedule = Schedule(
            len(spec.source), spec.batch_size, *spec.share, spec.last_batch, spec.shard_window > 0
        )
        self._epoch = self._position = 0
        self._restored = False
        self._size: int | None = None
        self._pass = _Pass()  # of the one iterator that may still advance
        self._start().look_ahead(0, endless=False)

    def _start(self) -> Pipeline:
        pipeline = Pipeline(self._spec, self._schedule, self._allocate)
        self._finaliser = weakref.finalize(self, pipeline.workers.stop)
        self._pipeline: Pipeline | None = pipeline
        pipeline.size = self._size
        self._shapes, self._last_stats = pipeline.shapes(self._epoch), pipeline.stats()
        return pipeline

    @classmethod
    def from_prototxt(
        cls,
        path: str | os.PathLike[str],
        phase: str = "TRAIN",
        *,
        name: str | Sequence[str] | None = None,
        stages: str | Sequence[str] = (),
        level: int = 0,
        batch_scope: str | None = None,
        **overrides: Any,
    ) -> DataLayer:
        """Open the data layer of a Caffe net or solver file, or a file with only that layer.

        `name`, `stages` and `level` choose among several. Further names are layers that are read in
        step with the first, for its label and fields. `overrides` replace the file's settings:
        any argument of `DataLayer`, any field of `Transform`, or any option of `open_source`.
        """
        refuse_unknown(overrides, [*_argument_names(), *TRANSFORM_FIELDS])
        choice = LayerChoice(phase, checks.several(name), stages, level)
        return cls(**layer_arguments(path, choice, batch_scope, overrides))

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of a full batch of the first record, or with several views that of each.

        Without a crop or a resize, later batches may differ.
        """
        if pipeline := self._pipeline:
            self._shapes = pipeline.shapes(self._epoch)
        return self._shapes[0] if len(self._shapes) == 1 else tuple(self._shapes)

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch of this rank."""
        return self._spec.batch_size

    @property
    def layout(self) -> str:
        """The order of a batch's axes: "NCHW" or "NHWC"."""
        return self._spec.output.layout

    @property
    def source(self) -> Source:
        """The dataset."""
        return self._spec.source

    @property
    def transform(self) -> Transform:
        """What is done to each image; with several transforms, the first."""
        return self._spec.transforms[0]

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self._epoch

    def forward(self) -> Batch:
        """Return the next full batch of the epochs laid end to end."""
        if not self._position:
            self._check_ranks()
        return self._next(endless=True)

    def __len__(self) -> int:
        """Return the number of batches in an epoch, which is the same on every rank."""
        return self._schedule.steps_left(0)

    def __iter__(self) -> Iterator[Batch]:
        """Start a new epoch, or go on with the one that `load_state_dict` restored."""
        self._running()
        self._check_ranks()
        if self._position and not self._restored:
            self._epoch, self._position = self._epoch + 1, 0
        self._pass = _Pass()
        return _Epoch(self, self._pass)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless a restored position lies in it."""
        epoch = checks.whole_number("epoch", epoch, 0)
        if not (self._restored and epoch == self._epoch):
            self._move_to(epoch, 0, restored=False)

    def set_size(self, size: int | None) -> None:
        """Scale the resize and crop so that the next batches have this side. None undoes that."""
        pipeline, before = self._running(), self._size
        try:
            pipeline.size = size if size is None else checks.whole_number("size", size, 1, MAX_SIDE)
            pipeline.shapes(self._epoch)
        except BaseException:
            pipeline.size = before
            raise
        self._size = pipeline.size

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered. It is the same on every rank."""
        return {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "position": self._position,
            "size": self._size,
            **self._identity,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position. Thread counts, batch size and world size may differ."""
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ConfigError(f"not a layer's state of version {_STATE_VERSION}: {state!r:.200}")
        for key, ours in self._identity.items():
            if state.get(key) != ours:
                raise ConfigError(
                    f"the state has {key} {state.get(key)!r}, and this layer has {ours!r}"
                )
        position = checks.whole_number("position", state.get("position"), 0, self._schedule.length)
        self.set_size(state.get("size"))
        self._move_to(checks.whole_number("epoch", state.get("epoch"), 0), position, restored=True)

    def stats(self) -> dict[str, Any]:
        """Return counts, seconds spent in each stage, thread counts, and the limiting stage."""
        pipeline = self._pipeline
        return pipeline.stats() if pipeline else dict(self._last_stats)

    def close(self) -> None:
        """Stop the threads and free the buffers. Batches that are still held stay valid."""
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            self._finaliser.detach()
            if pipeline.workers.process == os.getpid():
                pipeline.close()
            self._last_stats = pipeline.stats()

    def __enter__(self) -> DataLayer:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<DataLayer {self._spec.phase} {self.shape} from {self.source.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._arguments, self.state_dict(), self._restored)

    def _running(self) -> Pipeline:
        pipeline = self._pipeline
        if pipeline is None:
            raise PrefetchError("the layer is closed")
        if pipeline.workers.process == os.getpid():
            return pipeline
        if self._spec.gpu is not None:
            raise DeviceError(
                "CUDA does not survive a fork: make the layer in the child, or spawn it"
            )
        return self._start()  # a fork left the threads behind

    def _check_ranks(self) -> None:
        """Every rank would train on the same batches, with nothing to show it."""
        if (
            self._spec.shard
            and self._arguments["world_size"] is None
            and self._spec.ranks.world_size == 1
            and (ranks := ranks_of_torch())
            and ranks[1] > 1
        ):
            raise ConfigError(
                "torch.distributed was initialised after this layer was made: "
                "make the layer later, or pass rank and world_size"
            )

    def _next(self, endless: bool) -> Batch:
        pipeline, length = self._running(), self._schedule.length
        job = pipeline.wait_for(self._epoch * length + self._position, endless)
        # An epoch lasts until something after its last record is asked for.
        self._epoch, last = divmod(job.next_step.end - 1, length)
        self._position, self._restored = last + 1, False
        return pipeline.take(job, endless)

    def _move_to(self, epoch: int, position: int, restored: bool) -> None:
        self._epoch, self._position, self._restored = epoch, position, restored
        if self._pass.epoch is not None:  # one that has not begun starts from here instead
            self._pass = _Pass()
        self._running().look_ahead(epoch * self._schedule.length + position, endless=False)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        spec, length = self._spec, self._schedule.length
        is_plain = spec.drawn_from is spec.source and spec.sampling.repeats == 1
        return {
            "seed": spec.seed,
            "shuffle": spec.shuffle,
            "records": length,
            "dataset": derived.fingerprint(spec.drawn_from.identity())[:16],
            "sampling": None if is_plain else spec.sampling.digest,
            "shard_window": spec.shard_window or None,
            "world_size": spec.share[1] if spec.shard_window else None,  # shards are dealt by it
        }


def _rebuilt(
    kind: type[DataLayer], arguments: dict[str, Any], state: dict[str, Any], restored: bool
) -> DataLayer:
    layer = kind(**arguments)
    continue_from(layer, state)
    layer._restored = restored
    return layer


def continue_from(layer: DataLayer, state: Mapping[str, Any]) -> None:
    """Load a state of the same layer. At the start of an epoch, it suits any world size."""
    world_size = (state if state["position"] else layer.state_dict())["world_size"]
    layer.load_state_dict({**state, "world_size": world_size})
    layer._restored = bool(state["position"])


@functools.cache
def _argument_names() -> set[str]:
    return {*inspect.signature(DataLayer).parameters, *Options.names()} - {"source_options"}


class _Pass:
    epoch: int | None = None  # until its first batch is asked for


class _Epoch(Iterator[Batch]):
    """One pass over a layer. Unlike a generator, it can go on after raising for a bad record."""

    def __init__(self, layer: DataLayer, own: _Pass) -> None:
        self._layer: DataLayer | None = layer
        self._pass = own

    def __next__(self) -> Batch:
        layer = self._layer
        if layer is None:
            raise StopIteration
        if layer._pass is not self._pass:
            raise PrefetchError("this iterator is stale: the layer has since begun another epoch")
        if self._pass.epoch is None:
            self._pass.epoch = layer._epoch
        if layer._epoch == self._pass.epoch:
            if layer._schedule.steps_left(layer._position):
                return layer._next(endless=False)
            layer._epoch, layer._position, layer._restored = layer._epoch + 1, 0, False
        self._layer = None
        raise StopIteration
