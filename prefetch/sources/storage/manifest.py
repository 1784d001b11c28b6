"""How many records each shard holds, from an argument or from a manifest."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from prefetch import checks
from prefetch.errors import ConfigError, SourceError
from prefetch.sources.storage.locations import file_name, is_remote, shown
from prefetch.sources.storage.transport import Transport


def counts_of(locations: Sequence[str], given: Any, transport: Transport) -> list[int]:
    """Return a count for each location: from one number, a list, a dict by name, or a JSON file."""
    if isinstance(given, str | os.PathLike):
        given = _counts_in(read_json(os.fspath(given), transport), locations)
    if isinstance(given, Mapping):
        by_name = {file_name(name): count for name, count in given.items()}
        counts = [given.get(place, by_name.get(file_name(place))) for place in locations]
        if None in counts:
            raise ConfigError(f"counts has no entry for {shown(locations[counts.index(None)])}")
    else:
        counts = list(checks.several(given)) * (len(locations) if isinstance(given, int) else 1)
    if len(counts) != len(locations):
        raise ConfigError(f"counts has {len(counts)} entries for {len(locations)} shards")
    return [checks.whole_number("a shard's count", count, 0) for count in counts]


def listed_shards(location: str, transport: Transport) -> tuple[list[str], list[int]]:
    """Return the shards and counts of a manifest in the `wids` form."""
    manifest = read_json(location, transport)
    try:
        base = beside(location, manifest.get("base", ""))
        shards = [(shard["url"], shard["nsamples"]) for shard in manifest["shardlist"]]
        places = [url if is_remote(url) else posixpath.join(base, url) for url, _ in shards]
    except (AttributeError, KeyError, TypeError):
        raise SourceError(
            f'{shown(location)}: a manifest has a "shardlist" of "url" and "nsamples". '
            "Other lists of counts go in counts="
        ) from None
    return places, [count for _, count in shards]


def beside(location: str, name: str) -> str:
    """Resolve a name that a file gives, against the file's own place."""
    return name if is_remote(name) else posixpath.join(posixpath.dirname(location), name)


def read_json(location: str, transport: Transport) -> Any:
    """Return the contents of a local or remote JSON file."""
    try:
        return json.loads(transport.read_whole(location))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{shown(location)}: not JSON: {error}") from None


def _counts_in(manifest: Any, locations: Sequence[str]) -> Any:
    """Read a manifest of wids, TensorFlow Datasets or timm; leave a plain one as it is."""
    if not isinstance(manifest, dict) or not manifest.keys() & {"shardlist", "splits"}:
        return manifest
    try:
        if "shardlist" in manifest:
            return {shard["url"]: shard["nsamples"] for shard in manifest["shardlist"]}
        splits = manifest["splits"]
        if isinstance(splits, dict):
            pairs = (zip(s["filenames"], s["shard_lengths"], strict=True) for s in splits.values())
            return dict(pair for each in pairs for pair in each)
        return {
            place: int(length)
            for split in splits
            for number, length in enumerate(split["shardLengths"])
            for place in locations
            if f"-{split['name']}." in file_name(place) and f"-{number:05d}-of-" in file_name(place)
        }
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"counts: the manifest is not in a known form: {error!r}") from None
