"""What all threads of a layer share, put together from its settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prefetch import derived
from prefetch.config.spec import LayerSpec
from prefetch.engine.reader import DataReader
from prefetch.engine.stats import Meters
from prefetch.images.jpeg.index import SeekIndex
from prefetch.native.jit import Array
from prefetch.order import RecordOrder
from prefetch.sources.views.combined import shard_bounds_of
from prefetch.transform.augment.finish import Finisher
from prefetch.transform.backend import Backend, OutputFormat
from prefetch.transform.cache import PixelCache
from prefetch.transform.cpu.backend import CpuBackend
from prefetch.transform.cuda.backend import CudaBackend
from prefetch.transform.pool import Slot
from prefetch.transform.views import OutputView, ViewPlanner, views_of


@dataclass(frozen=True)
class Resources:
    """The stages of a layer, and what they remember between epochs."""

    reader: DataReader
    backend: Backend
    index: SeekIndex | None
    caches: list[PixelCache]  # the device's, then the host's
    output: OutputFormat
    views: list[OutputView]
    substitutes: bool  # whether another record stands in for a bad one
    meters: Meters
    finishers: list[Finisher] = field(default_factory=list)  # of each view

    def knowing(self, labels: Array | None) -> Resources:
        """Add what depends on the form of the labels, which the first view carries."""
        source = self.reader.source
        finishers = [Finisher(self.views[0], source, labels)]
        finishers += [Finisher(view, source, None, carries_labels=False) for view in self.views[1:]]
        return replace(
            self, finishers=finishers, reader=replace(self.reader, classes=finishers[0].classes)
        )


def gather_resources(spec: LayerSpec, allocate: Callable[[int], Slot] | None) -> Resources:
    """Open or allocate everything that a layer needs, short of its threads and blobs."""
    source, train = spec.drawn_from, spec.phase == "TRAIN"
    views = views_of(spec.transforms, spec.seed, bytes_only=spec.output.dtype == "uint8")
    bounds = shard_bounds_of(source) if spec.shard_window else None
    order = RecordOrder(
        spec.sampling, spec.seed, spec.shuffle, spec.shard_window, bounds, spec.share[1]
    )
    planner_at = functools.lru_cache(8)(functools.partial(ViewPlanner, views, train))
    reader = DataReader(source, order, planner_at, spec.transforms[0].apply_exif)
    index_name = source.seek_fingerprint if spec.seek_index else None
    index = SeekIndex(index_name, len(source)) if index_name else None
    backend = (
        CpuBackend(spec.output, allocate)
        if spec.gpu is None
        else CudaBackend(spec.output, spec.gpu)
    )
    substitutes = train and spec.on_error != "raise"
    return Resources(
        reader,
        backend,
        index,
        _caches(spec, views, backend),
        spec.output,
        views,
        substitutes,
        Meters(),
    )


def _caches(spec: LayerSpec, views: list[OutputView], backend: Backend) -> list[PixelCache]:
    source, first, caches = spec.drawn_from, views[0].transform, []
    varies = first.random_resized_crop or first.resizes_at_random or first.size_schedule
    rules = len(source), not varies and len(views) == 1, spec.phase == "TRAIN"
    if isinstance(backend, CudaBackend) and spec.device_cache:
        arena = backend.gpu.allocate(spec.device_cache, "device_cache")
        caches.append(PixelCache.in_device_memory(arena, *rules))
    if spec.cache:
        # A function is not part of what is kept, and its name differs from rank to rank.
        facts = [(replace(view.transform, function=None), view.norm.channels) for view in views]
        name = source.fingerprint and derived.fingerprint(source.fingerprint, rules, facts)
        budget = None if spec.cache is True else spec.cache
        caches.append(PixelCache.in_host_memory(budget, *rules, name, spec.ranks.local_size))
    return caches
