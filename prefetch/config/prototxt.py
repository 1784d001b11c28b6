"""From a prototxt's data layer to the arguments of `DataLayer`."""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prefetch import checks, proto
from prefetch.config.layer_types import ARGUMENTS
from prefetch.config.nets import BLOCKS, data_layers, find_data_layer, layer_type, locate
from prefetch.config.outline import Field, parse_known
from prefetch.errors import ConfigError
from prefetch.transform.spec import PHASES, Transform

log = logging.getLogger("prefetch")

_MOVED_TO_TRANSFORM = ("scale", "mean_file", "crop_size", "mirror")
_WITHOUT_EFFECT = ("rand_skip", "force_encoded_color")
_DTYPES = {"FLOAT": "float32", "FLOAT16": "float16"}


def read_prototxt(
    path: str | os.PathLike[str],
    phase: str = "TRAIN",
    *,
    name: str | None = None,
    stages: str | Sequence[str] = (),
    level: int = 0,
) -> dict[str, Any]:
    """Return the settings of a net's, a solver's or a lone data layer, without opening its data.

    The keys are `DataLayer`'s arguments, and `batch_scope`, `dataset_share_per_node` and
    `memory_shape` if the file has them.
    """
    phase, level = (
        checks.one_of("phase", phase, PHASES),
        checks.whole_number("level", level, -(2**31)),
    )
    net, layer = find_data_layer(
        Path(path).expanduser(), phase, name, checks.several(stages), level
    )
    if (kind := layer_type(layer)) not in BLOCKS:
        raise layer.error(f"layers of type {kind} are not supported, only {', '.join(BLOCKS)}")
    known = {*proto.LayerParameter.DESCRIPTOR.fields_by_name} - {*BLOCKS.values()} | {BLOCKS[kind]}
    _refuse_misspelt_blocks(layer, known)
    fields = _values(parse_known(layer, proto.LayerParameter, known))
    data, transform = fields.get(BLOCKS[kind], {}), fields.get("transform_param", {})
    for block in layer.all(BLOCKS[kind]):
        for setting in block.all(*_MOVED_TO_TRANSFORM, *_WITHOUT_EFFECT):
            value = data.pop(setting.name)
            if layer.name == "layers" and setting.name in _MOVED_TO_TRANSFORM:
                transform[setting.name] = value
            elif value:
                log.warning("%s", setting.error(f"{setting.name} has no effect here"))
    for values, key in (
        (data, "source"),
        (data, "root"),
        (data, "root_folder"),
        (data, "counts_file"),
        (transform, "mean_file"),
    ):
        if values.get(key):
            values[key] = locate(values[key], layer.path)
    element = fields.get("forward_type") or _values(parse_known(net, proto.NetParameter)).get(
        "default_forward_type", "FLOAT"
    )
    try:
        arguments = ARGUMENTS[kind](data, transform, fields.get("top", []))
        checked = Transform(**transform)
        views = [
            Transform(**{**transform, "views": 1, **changes})
            for changes in fields.get("view_param", ())
        ]
    except ConfigError as error:
        raise (layer.all("transform_param") or [layer])[0].error(str(error)) from None
    return {
        "shuffle": False,
        **arguments,
        "transform": [checked, *views] if views else checked,
        "phase": fields.get("phase", phase),
        "dtype": _DTYPES.get(element, element),
        "labels": len(fields.get("top", ())) != 1,
    }


def refuse_if_paired(
    path: str | os.PathLike[str], phase: str, stages: str | Sequence[str], level: int
) -> None:
    """Raise if a net has several data layers with one top each, such as images and their labels."""
    layers = data_layers(Path(path).expanduser(), phase.upper(), checks.several(stages), level)[1]
    lone = [layer.word("name") for layer in layers if len(layer.all("top")) == 1]
    if len(lone) > 1:
        raise ConfigError(
            f"{path}: skipping records in one layer would put it out of step with its pair: "
            f"open them together, with name={lone}"
        )


def _refuse_misspelt_blocks(layer: Field, known: set[str]) -> None:
    """Forks add fields to every layer, but a near miss would drop a whole block unnoticed."""
    for field in layer.fields:
        close = difflib.get_close_matches(field.name, known, n=1, cutoff=0.85)
        if close and field.name not in (*known, *BLOCKS.values()):
            raise field.error(f"{field.name} is unknown; the nearest known field is {close[0]}")
        if field.name.endswith("_param") and field.name not in known:
            log.warning("%s", field.error(f"{field.name} has no effect in this layer"))


def _values(message: Any) -> dict[str, Any]:
    """Return the fields that are set, as Python would have been given them."""

    def plain(field: Any, value: Any) -> Any:
        if field.message_type:
            return _values(value)
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT else value

    return {
        field.name: [plain(field, item) for item in value]
        if hasattr(value, "append")
        else plain(field, value)
        for field, value in message.ListFields()
    }
