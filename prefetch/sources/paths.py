"""From what a user names to a list of files: braces, `::`, globs, and the splits of a folder."""

from __future__ import annotations

import glob
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from braceexpand import braceexpand

from prefetch import limits
from prefetch.errors import ConfigError, SourceError
from prefetch.sources.formats.listing import is_hidden
from prefetch.sources.options import Options
from prefetch.sources.storage.locations import is_remote, shown
from prefetch.sources.storage.transport import Transport

log = logging.getLogger("prefetch")

SIDECARS = (".idx", ".index", ".db", ".json", ".lst", ".parquet", ".md", ".html", "-lock")
_SPLITS = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "dev": "val", "eval": "val", "test": "test", "testing": "test", "t10k": "test",
}  # fmt: skip
_USUAL = {"TRAIN": ("train",), "TEST": ("val", "test")}


def expanded(pattern: str, transport: Transport) -> list[str]:
    """Return the paths and URLs that a pattern stands for. A real name stands for itself."""
    if os.path.lexists(home := os.path.expanduser(pattern)):  # noqa: PTH111
        return [home]
    found = []
    for part in re.split(r"::(?![^\[]*\])", pattern):  # but not within an IPv6 address
        for name in _without_braces(part):
            found += _matching(name, transport)
    return found


def _without_braces(pattern: str) -> Iterable[str]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", pattern)
    sizes = [abs(float(a) - float(b)) // max(1, float(step or 1)) + 1 for a, b, step in ranges]
    sizes += [52] * len(re.findall(r"\{[A-Za-z]\.\.", pattern))
    sizes += [group.count(",") + 1 for group in re.split(r"[{}]", pattern)[1:-1]]
    if not math.prod(sizes) <= limits.SHARDS.value or pattern.count("{") > 64:
        raise ConfigError(f"{shown(pattern)[:200]} stands for more than {limits.SHARDS}")
    try:
        names: list[str] = list(braceexpand(pattern, escape=False))
    except ValueError:  # they are unbalanced
        return [pattern]
    return names


def _matching(name: str, transport: Transport) -> list[str]:
    if name.startswith("file://"):
        name = unquote(urlsplit(name).path)
    if not is_remote(name):
        name = os.path.expanduser(name)  # noqa: PTH111
        if os.path.exists(name):  # noqa: PTH110
            return [name]
        if not re.search(r"[*?\[]", name):
            where = "" if Path(name).is_absolute() else f" in {Path.cwd()}"
            raise SourceError(f"{name}: no such file or folder{where}")
        found = sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    elif name.startswith("pipe:") or not ("*" in name.partition("?")[0] or name.endswith("/")):
        return [name]
    else:
        found = transport.glob(f"{name}*" if name.endswith("/") else name)
    found = [each for each in found if name.endswith(SIDECARS) or is_data(each)]
    if not found:
        raise SourceError(f"{shown(name)}: nothing matches this pattern")
    warn_of_gaps(name, found)
    return found


def is_data(path: str) -> bool:
    """Say whether a file is neither hidden, nor one of those that accompany shards."""
    return not (is_hidden(path.rpartition("/")[2]) or path.endswith(SIDECARS))


def warn_of_gaps(name: str, files: Sequence[str]) -> None:
    """Warn if files that are named `-00003-of-00128` are not all there."""
    totals = {int(match[1]) for file in files if (match := re.search(r"\d-of-(\d+)[^/]*$", file))}
    if len(totals) == 1 and len(files) < min(totals):
        log.warning("%s: only %d of its %d shards are there", shown(name), len(files), min(totals))


def split_of(name: str) -> str | None:
    """Return "train", "val" or "test", if a word of a name says so."""
    if name.startswith("data_batch_"):  # CIFAR-10
        return "train"
    found = [_SPLITS[word] for word in re.findall(r"t10k|[a-z]+", name.lower()) if word in _SPLITS]
    return found[-1] if found else None


def with_split(place: str, names: Sequence[str], options: Options) -> list[str]:
    """Return those of a folder's names that are of the wanted split, or all if it has only one."""
    splits = {name: split_of(name.rpartition("/")[2]) for name in names}
    present = sorted({split for split in splits.values() if split})
    if options.split:
        wanted = _SPLITS.get(options.split.lower())
        chosen = [
            n
            for n in names
            if (splits[n] == wanted if wanted else options.split in n.rpartition("/")[2])
        ]
        if not chosen:
            raise ConfigError(f"{place} has no split {options.split!r}; it has {present or 'none'}")
        return chosen
    if len(present) < 2:
        return list(names)
    for usual in _USUAL.get(options.usual_split or "", ()):
        if usual in present:
            log.info("%s: reading the split %r", place, usual)
            return [name for name in names if splits[name] == usual]
    raise ConfigError(f"{place} has the splits {', '.join(present)}: choose one with split=")
