"""`LayerSpec`: a layer's arguments, checked against each other, with every default decided."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefetch import checks
from prefetch.config.ranks import Ranks, find_ranks
from prefetch.errors import ConfigError, DeviceError, RecordError
from prefetch.order import Sampling
from prefetch.sources import Source, open_source
from prefetch.sources.options import Options
from prefetch.sources.reading import refuse_empty
from prefetch.sources.views.drawn import REMOTE_WINDOW
from prefetch.transform.backend import DTYPES, LAYOUTS, OutputFormat
from prefetch.transform.cuda.device import gpu_count
from prefetch.transform.spec import PHASES, Transform

log = logging.getLogger("prefetch")

_MOST_THREADS = 1024
_USUAL_SKIP_LIMIT = 0.25


@dataclass(frozen=True)
class LayerSpec:
    """Everything that the engine needs to know. The names are those of `DataLayer`'s arguments."""

    source: Source
    drawn_from: Source  # the same, unless that resamples: record numbers are this one's
    sampling: Sampling
    shard_window: int
    batch_size: int
    transforms: tuple[Transform, ...]
    phase: str
    shuffle: bool
    seed: int
    output: OutputFormat
    gpu: int | None
    threads: int | None  # these three are tuned where they are None
    parser_threads: int | None
    prefetch: int | None
    device_cache: int
    cache: bool | int
    precache: bool
    seek_index: bool
    labels: bool
    ranks: Ranks
    shard: bool
    last_batch: str
    on_error: str | Callable[[RecordError], object]
    skip_limit: float | None

    @classmethod
    def resolve(cls, **given: Any) -> LayerSpec:
        """Check `DataLayer`'s arguments, and open the source."""
        transforms = _transforms(given["transform"])
        transform = transforms[0]
        phase = checks.one_of("phase", given["phase"] or transform.phase or "TRAIN", PHASES)
        if transform.phase not in (None, phase):
            raise ConfigError(f"phase is {phase}, but the transform is meant for {transform.phase}")
        train = phase == "TRAIN"

        def switch(name: str, default: bool = False) -> bool:
            return default if given[name] is None else checks.switch(name, given[name])

        def count(name: str) -> int | None:
            value = given[name]
            return None if value is None else checks.whole_number(name, value, 1, _MOST_THREADS)

        ranks = find_ranks(given["rank"], given["world_size"])
        repeats = checks.whole_number("repeats", given["repeats"], 1)
        source = source_of({**given, **given["source_options"], "phase": phase})
        drawn_from, sampling = source.as_drawn()
        shuffle = switch("shuffle", train or sampling.shuffle)
        if repeats > 1 and not shuffle:
            raise ConfigError(
                "repeats needs shuffle, or every epoch would see the same few records"
            )
        if sampling.shuffle and not shuffle:
            raise ConfigError("shuffle is off, but the source was given its own shuffle()")
        if not callable(given["on_error"]):
            checks.one_of("on_error", given["on_error"], ("raise", "skip"))
        last_batch = given["last_batch"] or ("drop" if train and shuffle else "partial")
        on_error, gpu = given["on_error"], _gpu_number(given["device"], transform, ranks)
        device_cache = max(_device_budget(given["device_cache"], gpu, each) for each in transforms)
        spec = cls(
            batch_size=checks.whole_number("batch_size", given["batch_size"], 1),
            transforms=transforms,
            phase=phase,
            shuffle=shuffle,
            seed=checks.whole_number("seed", given["seed"], 0, 2**64 - 1),
            output=_output_format(given["dtype"], given["layout"], transforms, source),
            gpu=gpu,
            device_cache=device_cache,
            threads=count("threads"),
            parser_threads=count("parser_threads"),
            prefetch=count("prefetch"),
            cache=_cache_budget(given["cache"]) or (switch("precache") and not device_cache),
            precache=switch("precache"),
            seek_index=switch("seek_index"),
            labels=switch("labels"),
            ranks=ranks,
            shard=switch("shard", train or given["rank"] is not None),
            last_batch=checks.one_of("last_batch", last_batch, ("drop", "partial", "pad")),
            on_error=on_error,
            skip_limit=_skip_limit(given["skip_limit"], on_error),
            source=source,
            drawn_from=drawn_from,
            sampling=dataclasses.replace(sampling, repeats=repeats),
            shard_window=_shard_window(given["shard_window"], source),
        )
        spec._check_sizes()
        return dataclasses.replace(spec, seed=int(np.uint64(spec.seed).astype(np.int64)))

    @property
    def share(self) -> tuple[int, int]:
        """This process's number among those that split the data, and how many they are."""
        return self.ranks[:2] if self.shard else (0, 1)

    def size_at(self, epoch: int) -> int | None:
        """Return the output size that the schedule gives an epoch, if it gives one."""
        begun = [
            size for start, size in dict(self.transforms[0].size_schedule).items() if start <= epoch
        ]
        return begun[-1] if begun else None

    def _check_sizes(self) -> None:
        records, name = len(self.source), self.source.name
        ranks = self.share[1]
        refuse_empty(self.source)
        if ranks > records:
            raise ConfigError(f"{name} has {records} records, too few for {ranks} ranks")
        if self.last_batch == "drop" and ranks * self.batch_size > records:
            raise ConfigError(
                f"{name} has {records} records, too few to fill a batch_size of {self.batch_size} "
                f'on {ranks} rank(s): lower it, or pass last_batch="partial"'
            )


def source_of(arguments: Mapping[str, Any]) -> Source:
    """Open the source as a layer with these arguments does."""
    source, labels = arguments["source"], arguments.get("labels", True)
    options = {
        "usual_split": arguments.get("phase") or "TRAIN",
        "salvage": arguments.get("on_error", "raise") != "raise",
        **{name: arguments[name] for name in Options.names() & arguments.keys()},
    }
    if not (labels or isinstance(source, Source)):
        options["label"] = False
    return open_source(source, **options)


def _transforms(given: Any) -> tuple[Transform, ...]:
    transforms = checks.several(given) or (Transform(),)
    for transform in transforms:
        if not isinstance(transform, Transform):
            hint = (
                ": call the recipe, or pass Transform(function=...)" if callable(transform) else ""
            )
            raise ConfigError(
                f"transform must be a Transform, not {type(transform).__name__}{hint}"
            )
    return transforms


def _skip_limit(limit: Any, on_error: Any) -> float | None:
    if limit is None:
        return None if callable(on_error) else _USUAL_SKIP_LIMIT
    if on_error == "raise" or checks.real_number("skip_limit", limit) < 0:
        raise ConfigError(
            'skip_limit is a share of the samples, and needs on_error="skip" or a function'
        )
    return float(limit)


def _shard_window(window: Any, source: Source) -> int:
    usual = REMOTE_WINDOW if source.is_remote else 0
    return usual if window is None else checks.whole_number("shard_window", window, 0, 256)


def _cache_budget(cache: Any) -> bool | int:
    if cache is None or isinstance(cache, bool):
        return bool(cache)
    whole = int(cache) if isinstance(cache, float) and cache.is_integer() else cache
    return checks.whole_number("cache (True, or a number of bytes)", whole, 0, 2**48)


def _device_budget(budget: Any, gpu: int | None, transform: Transform) -> int:
    whole = int(budget) if isinstance(budget, float) and budget.is_integer() else budget
    size = checks.whole_number("device_cache (a number of bytes)", whole or 0, 0, 2**48)
    if size and gpu is None:
        raise ConfigError('device_cache needs device="cuda"')
    if size and (transform.has_steps or transform.function):
        raise ConfigError("these augmentations run on the CPU: use cache, not device_cache")
    if transform.resizes_at_random:
        needs_opencv = transform.interpolation_algo_down != "INTER_NEAREST" or (
            transform.allow_upscale and transform.interpolation_algo_up != "INTER_NEAREST"
        )
    else:
        needs_opencv = bool(transform.random_resized_crop) and not transform.antialias
    if size and needs_opencv:
        raise ConfigError(
            "this random resize is OpenCV's, and runs on the CPU: use cache, not device_cache"
        )
    return size


def _gpu_number(device: Any, transform: Transform, ranks: Ranks) -> int | None:
    """Return the GPU to use, or None for the CPU."""
    name = (
        "cuda"
        if device is None and transform.use_gpu_transform
        else str("cpu" if device is None else device)
    )
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)
    if not match:
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if name == "cpu":
        return None
    try:
        count = gpu_count()
    except DeviceError as error:
        if device is not None:
            raise
        log.warning("use_gpu_transform is set, but transforms will run on the CPU: %s", error)
        return None
    # A launcher may show each rank only its own GPU.
    number = int(match[1]) if match[1] else ranks.local_rank % count
    if number >= count:
        raise DeviceError(f"there is no {name}: this process sees {count} GPU(s)")
    return number


def _output_format(
    dtype: Any, layout: Any, transforms: Sequence[Transform], source: Source
) -> OutputFormat:
    # NumPy's and PyTorch's own dtypes are welcome too.
    name = checks.one_of("dtype", getattr(dtype, "__name__", str(dtype)).rpartition(".")[2], DTYPES)
    if name == "uint8" and any(each.normalises or each.erase_noise for each in transforms):
        raise ConfigError(
            "dtype uint8 cannot hold normalised pixels: drop the mean, scale, std and erase_noise"
        )
    return OutputFormat(
        name,
        checks.one_of("layout", layout or transforms[0].forward_packing or "NCHW", LAYOUTS),
        source.sample_shape,
    )
