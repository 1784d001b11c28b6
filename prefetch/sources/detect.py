"""From whatever a user has to the source that reads it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import checks, derived
from prefetch.errors import ConfigError, SourceError
from prefetch.sources import paths, recognise
from prefetch.sources.base import Source
from prefetch.sources.formats import arrays
from prefetch.sources.formats.known import FORMATS
from prefetch.sources.formats.mindrecord import with_siblings
from prefetch.sources.formats.mix_spec import open_mix, parse_spec
from prefetch.sources.formats.plain import ObjectSource
from prefetch.sources.options import Options
from prefetch.sources.samples.stream import Stream
from prefetch.sources.storage.locations import file_name, is_remote, shown
from prefetch.sources.storage.manifest import listed_shards
from prefetch.sources.storage.transport import Transport
from prefetch.sources.views.annotated import annotated


def open_source(source: Any, **options: Any) -> Source:
    """Open a dataset for reading, whatever its format.

    `source` is a path, pattern or URL, or a list of those; an array, an (images, labels) pair or a
    dict of arrays; or any object with `__len__` and `__getitem__`. docs/sources.md has the options.
    """
    checked = Options.of(options)
    try:
        if _is_path(source) or (isinstance(source, list | tuple) and _are_paths(source)):
            places = [os.fspath(place) for place in checks.several(source)]
            return _reopenable(_from_paths(places, checked), places, options)
        return _from_object(source, checked)
    except OSError as error:
        raise SourceError(f"{error.filename or source}: {error.strerror or error}") from error


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _are_paths(values: Sequence[Any]) -> bool:
    is_pair_of_arrays = (
        isinstance(values, tuple) and len(values) == 2 and str(values[1]).endswith(".npy")
    )
    return all(map(_is_path, values)) and not is_pair_of_arrays


def _from_object(given: Any, options: Options) -> Source:
    if isinstance(given, Mapping) and "datasets" in given:
        return _mixed("", given, options)
    if isinstance(given, Source):
        options.refuse_all_but((), "an open Source: pass it to open_source")
        if options.stored_order:
            raise ConfigError("stored_order cannot change an open Source: pass it to open_source")
        source = given
    elif isinstance(given, np.ndarray | dict) or _is_columns(given):
        options.refuse_all_but(arrays.ACCEPTS, "arrays")
        source = arrays.from_memory(given, options)
    elif (
        hasattr(given, "__len__") and hasattr(given, "__getitem__") and not isinstance(given, bytes)
    ):
        options.refuse_all_but(ObjectSource.accepts, "a Python object")
        source = ObjectSource(given, options)
        if type(options.label) is int:  # that position is now called "label"
            options = dataclasses.replace(options, label=None)
    else:
        lost = ", which batched or the like made sequential" if isinstance(given, Stream) else ""
        raise ConfigError(
            "source must be a path, a Source, arrays, or an object with __len__ and __getitem__, "
            f"not {type(given).__name__}{lost}"
        )
    if options.format or options.split:
        raise ConfigError("format and split apply to paths only")
    changes = options.label is not None or options.label_offset or options.fields or options.classes
    return source if source is given and not changes else annotated(source, options)


def _is_columns(given: Any) -> bool:
    first = given[0] if isinstance(given, tuple) and given else given
    if isinstance(first, list) and first is not given and len(given) == 2 and len(first) > 2:
        raise ConfigError("for lists of images and of labels, pass list(zip(images, labels))")
    is_tensor = hasattr(first, "__array__") and hasattr(first, "permute")
    return isinstance(first, np.ndarray) or is_tensor or (first is not given and _is_path(first))


def _from_paths(patterns: list[str], options: Options) -> Source:
    if not patterns:
        raise ConfigError("the list of files is empty")
    name = shown(patterns[0]) + (", ..." if patterns[1:] else "")
    transport = Transport(options.storage_options, options.allow_pipe)
    places = [place for pattern in patterns for place in paths.expanded(pattern, transport)]
    first = file_name(places[0])
    if len(places) == 1 and first.endswith((".yaml", ".yml")):
        return _mixed(places[0], parse_spec(places[0], transport.read_whole(places[0])), options)
    if len(places) == 1 and first.endswith(".json"):
        places, counts = listed_shards(places[0], transport)
        options = dataclasses.replace(options, counts=options.counts or counts)
    kind = options.format and checks.one_of("format", options.format, list(FORMATS))
    if len(places) == 1 and Path(places[0]).is_dir():
        kind, places = recognise.dataset_in(Path(places[0]), kind, options, transport)
    elif patterns[0].endswith("/") or (options.split and not first.endswith(".npz")):
        places = paths.with_split(name, places, options)
    kind = (
        kind or recognise.format_of(places[0], transport) or recognise.refuse(places[0], transport)
    )
    if kind == "mindrecord" and len(patterns) == 1 and Path(patterns[0]).is_file():
        places = with_siblings(places[0])
    if not FORMATS[kind].streams and any(map(is_remote, places)):
        raise SourceError(f"{name}: {kind} cannot be read remotely: copy it to a disk first")
    options.refuse_all_but(FORMATS[kind].accepts, f"the format {kind!r}")
    return annotated(FORMATS[kind].open(places, name, options), options)


def _mixed(location: str, spec: Any, options: Options) -> Source:
    shared = {
        name: value
        for name, value in vars(options).items()
        if value or (value is False and name == "label")
    }

    def open_dataset(shards: list[str], **own: Any) -> Source:
        if any(shard.endswith((".yaml", ".yml")) for shard in shards):
            raise ConfigError(f"{shown(location)}: a spec cannot name another")
        return open_source(shards, **{**shared, **own})

    return open_mix(location, spec, open_dataset)


def _reopenable(source: Source, places: list[str], options: dict[str, Any]) -> Source:
    """Have a pickle hold how the source was opened, rather than its maps and tables."""
    as_it_is = re.compile(r"~|file:|.*::")
    absolute = [p if is_remote(p) or as_it_is.match(p) else str(Path.cwd() / p) for p in places]
    source.reopen = partial(_reopened, absolute, options, _mark(source))
    return source


def _reopened(places: list[str], options: dict[str, Any], mark: object) -> Source:
    source = open_source(places, **options)
    if _mark(source) != mark:
        raise SourceError(f"{source.name}: it has changed since it was pickled")
    return source


def _mark(source: Source) -> object:
    return len(source), len(source) and derived.fingerprint(source.as_drawn()[0].identity())
