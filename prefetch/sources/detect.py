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
from prefetch.sources import paths
from prefetch.sources.base import Source
from prefetch.sources.formats import arrays
from prefetch.sources.formats.known import FORMATS
from prefetch.sources.formats.listing import holds_images, is_hidden
from prefetch.sources.formats.mindrecord import with_siblings
from prefetch.sources.formats.mix_spec import open_mix, parse_spec
from prefetch.sources.formats.plain import ObjectSource
from prefetch.sources.formats.tfrecord import TfRecordSource
from prefetch.sources.options import Options
from prefetch.sources.samples.decoding import IMAGE_SUFFIXES, is_image_file
from prefetch.sources.samples.stream import Stream
from prefetch.sources.storage.manifest import listed_shards
from prefetch.sources.storage.transport import Transport, file_name, is_remote, shown
from prefetch.sources.views.annotated import annotated

_FILES_LOOKED_INTO = 16  # of each suffix, before the rest are taken to be like them


def open_source(source: Any, **options: Any) -> Source:
    """Open a dataset for reading, whatever its format.

    `source` is a path, pattern or URL, or a list of those; an array, an (images, labels) pair or a
    dict of arrays; or any object with `__len__` and `__getitem__`. docs/sources.md has the options.
    """
    checked = Options.of(options)
    try:
        if _is_path(source) or (isinstance(source, list | tuple) and _are_paths(source)):
            return _reopenable(
                _from_paths([os.fspath(x) for x in checks.several(source)], checked),
                source,
                options,
            )
        return _from_object(source, checked)
    except OSError as error:
        raise SourceError(f"{error.filename or source}: {error.strerror or error}") from error


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _are_paths(values: Sequence[Any]) -> bool:
    is_pair_of_arrays = isinstance(values, tuple) and str(values[-1:]).rstrip("',)").endswith(
        ".npy"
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
        lost = ", which has lost random access to batched or the like" * isinstance(given, Stream)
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
    name = shown(patterns[0]) + ", ..." * (len(patterns) > 1)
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
        kind, places = _in_folder(Path(places[0]), kind, options, transport)
    elif patterns[0].endswith("/") or (options.split and not first.endswith(".npz")):
        places = paths.with_split(name, places, options)
    kind = kind or _kind_of(places[0], transport) or _refuse(places[0], transport)
    if (
        kind == "mindrecord"
        and places == patterns
        and len(places) == 1
        and not is_remote(places[0])
    ):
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


def _start_of(place: str, transport: Transport) -> bytes:
    try:
        return transport.start_of(place, TfRecordSource.recognises)
    except ValueError as error:
        raise SourceError(f"{shown(place)}: {error}") from None


def _kind_of(place: str, transport: Transport) -> str | None:
    if Path(place).is_dir():
        marks = (("data.mdb", "lmdb"), ("CURRENT", "leveldb"))
        return next((kind for mark, kind in marks if Path(place, mark).is_file()), "folder")
    name, start = file_name(place), _start_of(place, transport)
    return next((kind for kind, known in FORMATS.items() if known.recognises(name, start)), None)


def _refuse(place: str, transport: Transport) -> str:
    start = _start_of(place, transport)
    if not start:
        cause = "the file is empty"
    elif is_image_file(start):
        cause = "this is one image: give a folder of classes, or a list file"
    elif start.startswith(b"PK"):
        cause = "this is a zip archive: unpack it first"
    elif not paths.is_data(place):
        cause = "this only accompanies a dataset: give the file or folder of records"
    else:
        cause = f"not a known format ({', '.join(FORMATS)}): it starts {start[:12]!r}"
    raise SourceError(f"{shown(place)}: {cause}")


def _in_folder(
    folder: Path, kind: str | None, options: Options, transport: Transport
) -> tuple[str, list[str]]:
    """Return the format of the one dataset in a folder, and its files."""
    own = _kind_of(str(folder), transport)
    if own != "folder" or kind in ("lmdb", "leveldb"):
        if options.split:
            raise ConfigError(f"{folder} is one database, and has no splits")
        return kind or str(own), [str(folder)]
    with os.scandir(folder) as entries:
        visible = sorted(
            (entry.path, entry.is_dir()) for entry in entries if not is_hidden(entry.name)
        )
    folders = [path for path, is_folder in visible if is_folder]
    if kind != "folder" and (splits := _splits_among(folders, bool(options.split))):
        chosen = paths.with_split(str(folder), splits, options)
        return _in_folder(
            Path(chosen[0]), kind, dataclasses.replace(options, split=None), transport
        )
    files = [path for path, is_folder in visible if not is_folder and paths.is_data(path)]
    found = (
        {} if kind == "folder" else _by_format([*files, *folders[:_FILES_LOOKED_INTO]], transport)
    )
    if kind and kind != "folder":
        found = {kind: found.get(kind) or files}
    if len(found) > 1 or (found and not kind and _has_images(folders)):
        held = [f"{each} ({file_name(members[0])})" for each, members in found.items()]
        held += ["folder (images in class folders)"] * _has_images(folders)
        raise SourceError(f"{folder} holds {' and '.join(held)}: name the files, or pass format=")
    if not any(found.values()):
        if len(folders) == 1 and not _has_images(folders) and not files:  # as an archive unpacks
            return _in_folder(Path(folders[0]), kind, options, transport)
        if options.split:
            raise ConfigError(f"{folder} has no split {options.split!r}")
        return "folder", [str(folder)]
    ((kind, members),) = found.items()
    if kind == "mnist":  # torchvision keeps both the packed and the unpacked file
        members = [
            m
            for m in members
            if "labels" not in file_name(m) and m.removesuffix(".gz") not in {*members} - {m}
        ]
    members = paths.with_split(str(folder), members, options)
    if not members or (kind in ("numpy", "lmdb", "leveldb") and len(members) > 1):
        raise SourceError(f"{folder} holds {len(members)} {kind} datasets: name the one to read")
    paths.warn_of_gaps(str(folder), members)
    return kind, members


def _splits_among(folders: list[str], is_asked_for: bool) -> list[str]:
    """Return the folders that are splits of one dataset. A class too may be called "train"."""
    named = [path for path in folders if paths.split_of(Path(path).name)]
    if (
        len(named) == len(folders)
        and all(Path(path).name.isalpha() for path in named)
        and (len(named) > 1 or is_asked_for)
    ):
        return named
    is_set = (
        len({paths.split_of(Path(path).name) for path in named}) > 1
        or len(folders) == 1
        or is_asked_for
    )
    return named if is_set and not any(holds_images(Path(path)) for path in named) else []


def _by_format(places: list[str], transport: Transport) -> dict[str, list[str]]:
    """Group files by format. One that is named like the rest is kept, whatever it holds."""
    alike: dict[str, list[str]] = {}
    for place in places:
        if not place.lower().endswith(IMAGE_SUFFIXES):
            alike.setdefault("".join(c for c in file_name(place) if not c.isdigit()), []).append(
                place
            )
    found: dict[str, list[str]] = {}
    for group in alike.values():
        kinds = (_kind_of(place, transport) for place in group[:_FILES_LOOKED_INTO])
        kind = next((kind for kind in kinds if kind), None)
        if kind not in (None, "list", "folder") and not (
            kind == "hdf5" and group[0].endswith(".txt")
        ):
            found.setdefault(str(kind), []).extend(group)
    return {kind: sorted(members) for kind, members in found.items()}


def _has_images(folders: list[str]) -> bool:
    walks = (os.walk(folder) for folder in folders[:_FILES_LOOKED_INTO])
    names = (name for walk in walks for _, _, files in walk for name in files)
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in names)


def _reopenable(source: Source, given: Any, options: dict[str, Any]) -> Source:
    """Have a pickle hold how the source was opened, rather than its maps and tables."""
    places = [os.fspath(place) for place in checks.several(given)]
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
