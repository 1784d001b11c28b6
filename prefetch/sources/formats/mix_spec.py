"""A YAML file that mixes datasets: WebDataset's multi-dataset spec, with weights added."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from prefetch import checks, limits
from prefetch.errors import ConfigError
from prefetch.sources.base import Source
from prefetch.sources.options import Options
from prefetch.sources.storage.locations import is_remote, shown
from prefetch.sources.storage.manifest import beside
from prefetch.sources.views.combined import shard_bounds_of
from prefetch.sources.views.drawn import mix

_TOP = ("datasets", "prefix", "buckets", "length")
_OWN = ("name", "shards", "buckets", "weight", "choose", "resample")
_NOT_FROM_A_FILE = ("allow_pipe", "storage_options", "usual_split", "thread_safe")


def parse_spec(location: str, text: bytes) -> Any:
    """Return the contents of a YAML file."""
    try:
        if len(text) > limits.CONFIG_BYTES.value >> 6:  # YAML is that much slower to parse
            raise ConfigError(f"{shown(location)}: it is over a 64th of {limits.CONFIG_BYTES}")
        spec = yaml.safe_load(text)
        if _values_in(spec, {}) > 16 * len(text) + 1000:
            raise ConfigError(f"{shown(location)}: its aliases repeat each other too often")
        return spec
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{shown(location)}: not YAML: {error}") from None


def _values_in(value: Any, known: dict[int, int]) -> int:
    if id(value) not in known:
        inner = list(value.values()) if isinstance(value, dict) else value
        parts = inner if isinstance(inner, list | tuple) else ()
        known[id(value)] = 1 + sum(_values_in(part, known) for part in parts)
    return known[id(value)]


def open_mix(location: str, spec: Any, open_dataset: Callable[..., Source]) -> Source:
    """Open each dataset of a spec, and mix them."""
    name = shown(location) or "the spec"
    _check_keys(name, spec, _TOP)
    if not isinstance(datasets := spec.get("datasets"), list) or not datasets:
        raise ConfigError(f"{name}: it needs a list of datasets")
    sources, weights, sizes = [], [], []
    for dataset in datasets:
        _check_keys(name, dataset, (*_OWN, *(Options.names() - {*_NOT_FROM_A_FILE})))
        options = {key: value for key, value in dataset.items() if key not in _OWN}
        for key in ("counts", "root"):
            if isinstance(options.get(key), str):
                options[key] = beside(location, options[key])
        source = open_dataset(_shards(name, location, spec, dataset), **options)
        shards, drawn = (
            len(shard_bounds_of(source)) - 1,
            dataset.get("choose", dataset.get("resample")),
        )
        if len(dataset.keys() & {"weight", "choose", "resample"}) > 1:
            raise ConfigError(f"{name}: a dataset has one of weight, choose and resample")
        most = shards if "choose" in dataset else 2**31
        count = (
            shards if drawn is None else checks.whole_number("choose or resample", drawn, 1, most)
        )
        sources.append(source.resample() if "resample" in dataset else source)
        sizes.append(round(len(source) * count / max(1, shards)))
        weights += [dataset["weight"]] if "weight" in dataset else []
    if len(weights) not in (0, len(sources)):
        raise ConfigError(f"{name}: give every dataset a weight, or none")
    mixed = mix(sources, weights or sizes, spec.get("length", sum(sizes)))
    mixed.name = name
    return mixed


def _check_keys(name: str, given: Any, known: tuple[str, ...]) -> None:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name}: expected keys such as {known[0]}, not a {type(given).__name__}")
    checks.refuse_unknown(given, known, f"{name}: ")


def _shards(
    name: str, location: str, spec: Mapping[str, Any], dataset: Mapping[str, Any]
) -> list[str]:
    buckets = checks.several(dataset.get("buckets", spec.get("buckets"))) or ("",)
    patterns, prefix = checks.several(dataset.get("shards")), spec.get("prefix", "")
    if (
        len(buckets) > 1
        or not patterns
        or not all(isinstance(x, str) for x in (prefix, *buckets, *patterns))
    ):
        raise ConfigError(f"{name}: a dataset needs shards, as text, and has at most one bucket")
    places = [prefix + posixpath.join(buckets[0], pattern) for pattern in patterns]
    return [_resolved(location, place) for place in places]


def _resolved(location: str, place: str) -> str:
    # Variables are not expanded in a URL, where they would send secrets to whoever wrote it.
    if not (is_remote(place) or is_remote(location)):
        place = os.path.expanduser(os.path.expandvars(place))  # noqa: PTH111
    return beside(location, place)
