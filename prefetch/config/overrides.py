"""From a prototxt, and what the caller changes in it, to the arguments of `DataLayer`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prefetch import checks
from prefetch.config.layer_types import for_another_source, with_source_opened
from prefetch.config.prototxt import read_prototxt, refuse_if_paired
from prefetch.config.ranks import find_ranks
from prefetch.errors import ConfigError
from prefetch.transform.spec import TRANSFORM_FIELDS, Transform


class LayerChoice(NamedTuple):
    """Which of a file's data layers are meant. Any after the first are read in step with it."""

    phase: str
    names: Sequence[str]
    stages: str | Sequence[str]
    level: int


def layer_arguments(
    path: str | os.PathLike[str],
    choice: LayerChoice,
    batch_scope: str | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Read the chosen layers, and apply the overrides to the first."""

    def read(name: str | None) -> dict[str, Any]:
        return read_prototxt(
            path, choice.phase, name=name, stages=choice.stages, level=choice.level
        )

    settings = read(choice.names[0] if choice.names else None)
    if "source" in overrides:
        settings = for_another_source(settings, overrides["source"])
    settings |= {key: value for key, value in overrides.items() if key not in TRANSFORM_FIELDS}
    if changes := {key: value for key, value in overrides.items() if key in TRANSFORM_FIELDS}:
        transforms = checks.several(settings["transform"]) or [Transform()]
        settings["transform"] = [dataclasses.replace(each, **changes) for each in transforms]
    for required in ("source", "batch_size"):
        if required not in settings:
            raise ConfigError(f"{path}: the data layer has no {required}: pass {required}=")
    scope = settings.pop("batch_scope", None)
    if batch_scope or "batch_size" not in overrides:
        settings["batch_size"] = _batch_of_one_rank(path, settings, batch_scope or scope)
    paired = {name: read(name) for name in choice.names[1:]}
    if not paired and settings.get("on_error", "raise") != "raise" and not settings["labels"]:
        refuse_if_paired(path, choice.phase, choice.stages, choice.level)
    return with_source_opened(settings, paired)


def _batch_of_one_rank(
    path: str | os.PathLike[str], settings: dict[str, Any], scope: str | None
) -> int:
    size = checks.whole_number("batch_size", settings["batch_size"], 1)
    ranks = find_ranks(settings.get("rank"), settings.get("world_size"))
    if scope is None and ranks.world_size > 1:
        raise ConfigError(
            f"{path}: with {ranks.world_size} ranks, say whether batch_size {size} is for each "
            'rank, as in BVLC Caffe, or each host, as in NVCaffe: pass batch_scope="rank" or "host"'
        )
    per_host = checks.one_of("batch_scope", scope or "rank", ("rank", "host")) == "host"
    return -(-size // ranks.local_size) if per_host else size
