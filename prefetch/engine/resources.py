"""What all threads of a layer share, put together from its settings."""

from __future__ import annotations

from dataclasses import dataclass

from prefetch import derived
from prefetch.config.spec import LayerSpec
from prefetch.engine.reader import DataReader
from prefetch.engine.stats import Meters
from prefetch.images.jpeg.index import SeekIndex
from prefetch.order import Order
from prefetch.sources.views.combined import shard_bounds_of
from prefetch.transform.backend import Backend, OutputFormat
from prefetch.transform.cache import PixelCache
from prefetch.transform.cpu.backend import CpuBackend
from prefetch.transform.cuda.backend import CudaBackend
from prefetch.transform.mean import Normalisation
from prefetch.transform.plan import Planner


@dataclass(frozen=True)
class Resources:
    """The stages of a layer, and what they remember between epochs."""

    reader: DataReader
    backend: Backend
    index: SeekIndex | None
    caches: list[PixelCache]  # the device's, then the host's
    output: OutputFormat
    norm: Normalisation
    substitutes: bool  # whether another record stands in for a bad one
    meters: Meters


def gather_resources(spec: LayerSpec) -> Resources:
    """Open or allocate everything that a layer needs, short of its threads and blobs."""
    source, transform, train = spec.drawn_from, spec.transform, spec.phase == "TRAIN"
    records, norm = len(source), Normalisation.of(transform)
    bytes_only = spec.output.dtype == "uint8"
    planner = Planner(transform, norm, train=train, seed=spec.seed, bytes_only=bytes_only)
    bounds = shard_bounds_of(source) if spec.shard_window else None
    order = Order(spec.sampling, spec.seed, spec.shuffle, spec.shard_window, bounds, spec.share[1])
    reader = DataReader(source, order, planner, transform.apply_exif)
    index_name = source.seek_fingerprint if spec.seek_index else None
    index = SeekIndex(index_name, records) if index_name else None
    caches, backend = (
        [],
        CpuBackend(spec.output) if spec.gpu is None else CudaBackend(spec.output, spec.gpu),
    )
    if isinstance(backend, CudaBackend) and spec.device_cache:
        arena = backend.gpu.allocate(spec.device_cache, "device_cache")
        caches.append(PixelCache.in_device_memory(arena, records, transform, train))
    if spec.cache:
        facts = (source.fingerprint, source.pixel_order, transform, train, norm.channels)
        name = derived.fingerprint(*facts) if source.fingerprint else None
        budget, ranks = None if spec.cache is True else spec.cache, spec.ranks.local_size
        caches.append(PixelCache.in_host_memory(budget, records, transform, train, name, ranks))
    substitutes = train and spec.on_error != "raise"
    return Resources(reader, backend, index, caches, spec.output, norm, substitutes, Meters())
