"""Telling from their contents what a file or a folder holds."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import NoReturn

from prefetch.errors import ConfigError, SourceError
from prefetch.sources import paths
from prefetch.sources.formats.known import FORMATS
from prefetch.sources.formats.listing import holds_images, is_hidden
from prefetch.sources.formats.tfrecord import TfRecordSource
from prefetch.sources.options import Options
from prefetch.sources.samples.decoding import IMAGE_SUFFIXES, is_image_file
from prefetch.sources.storage.locations import file_name, shown
from prefetch.sources.storage.transport import Transport

_LOOKED_INTO = 16  # of each kind of name, before the rest are taken to be like them
_DATABASES = {"lmdb": "data.mdb", "leveldb": "CURRENT"}
_ALSO_KEPT_BESIDE_IMAGES = ("numpy", "hdf5")  # as means and features are


def format_of(place: str, transport: Transport) -> str | None:
    """Return the format of a file, or of a folder that is one dataset, if it has a known one."""
    if Path(place).is_dir():
        return next(
            (kind for kind, mark in _DATABASES.items() if Path(place, mark).is_file()), "folder"
        )
    name, start = file_name(place), _start_of(place, transport)
    return next((kind for kind, known in FORMATS.items() if known.recognises(name, start)), None)


def refuse(place: str, transport: Transport) -> NoReturn:
    """Say what a file of no known format is."""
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


def dataset_in(
    folder: Path, kind: str | None, options: Options, transport: Transport
) -> tuple[str, list[str]]:
    """Return the format and the files of the one dataset in a folder, which may be of `kind`."""
    own = format_of(str(folder), transport)
    if own in _DATABASES or kind in _DATABASES:
        if options.split:
            raise ConfigError(f"{folder} is one database, and has no splits")
        return kind or str(own), [str(folder)]
    with os.scandir(folder) as entries:
        visible = sorted((e.path, e.is_dir()) for e in entries if not is_hidden(e.name))
    folders = [path for path, is_folder in visible if is_folder]
    files = [path for path, is_folder in visible if not is_folder and paths.is_data(path)]
    if kind != "folder" and (splits := _splits_among(folders, bool(options.split))):
        chosen, *others = paths.with_split(str(folder), splits, options)
        if others:
            names = ", ".join(file_name(path) for path in (chosen, *others)[:4])
            raise SourceError(
                f"{folder} has that split in several folders ({names}): list those to read, "
                "with classes= if they hold different ones"
            )
        return dataset_in(Path(chosen), kind, dataclasses.replace(options, split=None), transport)
    found = _candidates(files, folders, kind, transport)
    if len(found) > 1:
        held = (f"{each} ({file_name(members[0])})" for each, members in found.items())
        raise SourceError(f"{folder} holds {' and '.join(held)}: name the files, or pass format=")
    if not found and len(folders) == 1 and not files:  # as an archive unpacks
        return dataset_in(Path(folders[0]), kind, options, transport)
    kind, members = next(iter(found.items()), ("folder", []))
    if kind != "folder":
        return kind, _chosen_files(folder, kind, members, options)
    if options.split:
        raise ConfigError(f"{folder} has no split {options.split!r}")
    return kind, [str(folder)]


def _start_of(place: str, transport: Transport) -> bytes:
    try:
        return transport.start_of(place, TfRecordSource.recognises)
    except ValueError as error:
        raise SourceError(f"{shown(place)}: {error}") from None


def _splits_among(folders: list[str], is_asked_for: bool) -> list[str]:
    """Return the folders that are splits of one dataset. A class too may be called "train"."""
    named = [path for path in folders if paths.split_of(file_name(path))]
    are_bare = named == folders and all(file_name(path).isalpha() for path in named)
    if are_bare and (len(named) > 1 or is_asked_for):
        return named
    splits = {paths.split_of(file_name(path)) for path in named}
    is_set = len(splits) > 1 or len(folders) == 1 or is_asked_for
    return named if is_set and not any(holds_images(Path(path)) for path in named) else []


def _candidates(
    files: list[str], folders: list[str], kind: str | None, transport: Transport
) -> dict[str, list[str]]:
    """Return the entries of each dataset that a folder seems to hold."""
    if kind == "folder":
        return {kind: folders}
    found = _by_format([*files, *folders[:_LOOKED_INTO]], transport)
    if kind:
        return {kind: members} if (members := found.get(kind) or files) else {}
    walks = (os.walk(folder) for folder in folders[:_LOOKED_INTO])
    names = (name for walk in walks for _, _, below in walk for name in below)
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        rivals = {k: members for k, members in found.items() if k not in _ALSO_KEPT_BESIDE_IMAGES}
        return {**rivals, "folder": folders}
    return found


def _by_format(places: list[str], transport: Transport) -> dict[str, list[str]]:
    """Group files by format. One that is named like the rest is kept, whatever it holds."""
    alike: dict[str, list[str]] = {}
    for place in places:
        if not place.lower().endswith((*IMAGE_SUFFIXES, ".txt")):
            alike.setdefault(re.sub(r"\d", "", file_name(place)), []).append(place)
    found: dict[str, list[str]] = {}
    for group in alike.values():
        kinds = (format_of(place, transport) for place in group[:_LOOKED_INTO])
        if (kind := next(filter(None, kinds), "list")) not in ("list", "folder"):
            found.setdefault(kind, []).extend(group)
    return {kind: sorted(members) for kind, members in found.items()}


def _chosen_files(folder: Path, kind: str, members: list[str], options: Options) -> list[str]:
    if kind == "mnist":  # torchvision keeps both the packed and the unpacked file
        unwanted = {f"{member}.gz" for member in members}
        members = [m for m in members if "labels" not in file_name(m) and m not in unwanted]
    members = paths.with_split(str(folder), members, options)
    if not members or (kind in ("numpy", *_DATABASES) and len(members) > 1):
        raise SourceError(f"{folder} holds {len(members)} {kind} datasets: name the one to read")
    paths.warn_of_gaps(str(folder), members)
    return members
