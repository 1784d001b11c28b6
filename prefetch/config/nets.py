"""Finding the data layer that a net or solver file uses in a given phase, stage and level."""

from __future__ import annotations

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefetch import proto
from prefetch.config.outline import Field, parse_known, read_outline
from prefetch.errors import ConfigError

log = logging.getLogger("prefetch")

_TRAIN_NETS = ("train_net_param", "train_net", "net_param", "net")
_TEST_NETS = ("test_net_param", "test_net")
_OLD_TYPES = {
    "Data": ("DATA", "5", "data"),
    "HDF5Data": ("HDF5_DATA", "9", "hdf5_data"),
    "ImageData": ("IMAGE_DATA", "12", "images"),
    "WindowData": ("WINDOW_DATA", "24", "window_data"),
    "MemoryData": ("MEMORY_DATA", "29"),
    "DummyData": ("DUMMY_DATA", "32"),
}
_V0_NAMES = {
    "batchsize": "batch_size", "meanfile": "mean_file", "cropsize": "crop_size",
    "shuffle_images": "shuffle",
}  # fmt: skip
BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "HDF5Data": "hdf5_data_param",
    "MemoryData": "memory_data_param",
}


def locate(name: str, prototxt: Path) -> str:
    """Resolve a path as Caffe does, from the working folder; failing that, from the file's own."""
    beside = prototxt.parent / name
    if "://" not in name and not _exists(name) and _exists(str(beside)):
        log.info("%s is not in the working folder; using %s", name, beside)
        return str(beside)
    return name


def _exists(pattern: str) -> bool:
    """Say whether a path exists, or the first of those that a pattern may stand for."""
    loose = re.sub(r"\{.*\}", "*", pattern.partition("::")[0])
    return os.path.exists(pattern) or any(glob.iglob(loose))  # noqa: PTH110, PTH207


def layer_type(layer: Field) -> str:
    """Return a layer's type under its modern name."""
    written = layer.word("type")
    return next((name for name, old in _OLD_TYPES.items() if written in old), written)


def data_layers(
    path: Path, phase: str, stages: Sequence[str], level: int
) -> tuple[Field, list[Field], list[Field], Any]:
    """Return the net, its data layers that meet the conditions, all of them, and its state."""
    net, state = read_outline(path), proto.NetState(phase=phase)
    if net.all(*_TRAIN_NETS, *_TEST_NETS):
        net, state = _net_of_solver(net, phase, stages)
    else:
        state.stage.extend(parse_known(net, proto.NetParameter).state.stage)
    state.stage.extend(stage for stage in stages if stage not in state.stage)
    state.level = level or state.level
    candidates = [layer for layer in _layers(net) if layer_type(layer).endswith("Data")]
    return net, [layer for layer in candidates if _is_kept(layer, state)], candidates, state


def find_data_layer(
    path: Path, phase: str, name: str | None, stages: Sequence[str], level: int
) -> tuple[Field, Field]:
    """Return the net and its one data layer that meets the conditions."""
    net, kept, candidates, state = data_layers(path, phase, stages, level)
    chosen = [layer for layer in kept if name in (None, layer.word("name"))]
    if len(chosen) == 1:
        return net, chosen[0]
    if not candidates:
        raise ConfigError(f"{net.path}: it has no data layer (a deploy file has only inputs)")
    supported = [layer for layer in chosen if layer_type(layer) != "DummyData"]
    if chosen and len(supported) < 2:
        return net, (supported or chosen)[0]
    conditions = f"phase {phase}, stages {list(state.stage)}, level {state.level}"
    listed = "; ".join(map(_describe, chosen or candidates))
    if chosen:
        raise ConfigError(
            f"{net.path}: several data layers suit {conditions}, so pass name=: {listed}"
        )
    named = f" named {name!r}" if name else ""
    raise ConfigError(f"{net.path}: no data layer{named} suits {conditions}; it has: {listed}")


def _net_of_solver(solver: Field, phase: str, stages: Sequence[str]) -> tuple[Field, Any]:
    settings = parse_known(solver, proto.SolverParameter)
    if phase == "TRAIN":
        nets, states = solver.all(*_TRAIN_NETS), [settings.train_state]
        if len(nets) != 1:
            raise ConfigError(
                f"{solver.path}: a solver needs exactly one of {', '.join(_TRAIN_NETS)}"
            )
    else:
        nets = [net for kind in _TEST_NETS for net in solver.all(kind)]
        copies = max(len(settings.test_iter) - len(nets), not nets)
        nets += solver.all("net_param", "net")[:1] * copies
        states = list(settings.test_state) or [proto.NetState()] * len(nets)
        if not nets or len(states) != len(nets):
            raise ConfigError(
                f"{solver.path}: {len(nets)} test net(s) and {len(states)} test_state(s)"
            )
    # Of several test nets, take the first that has the stages asked for.
    number = next((i for i, state in enumerate(states) if set(stages) <= set(state.stage)), 0)
    net = nets[number]
    if net.value is not None:
        lone = parse_known(dataclasses.replace(solver, fields=[net]), proto.SolverParameter)
        file = lone.net or lone.train_net or lone.test_net[0]
        if not Path(file := locate(file, solver.path)).is_file():
            raise net.error(f"its net {file} is not in {Path.cwd()}")
        net = read_outline(Path(file))
    state = proto.NetState(phase=phase)
    state.MergeFrom(parse_known(net, proto.NetParameter).state)
    state.MergeFrom(states[number])
    return net, state


def _layers(net: Field) -> list[Field]:
    if net.all("type") and not net.all("layer", "layers"):  # the bare fields of one layer
        return [dataclasses.replace(net, name="layer")]
    if net.all("layer") and net.all("layers"):
        raise net.all("layers")[0].error("a net cannot have both `layer` and the old `layers`")
    return [_upgraded_from_v0(layer) for layer in net.all("layer", "layers")]


def _upgraded_from_v0(layer: Field) -> Field:
    for old in layer.all("layer"):
        header = old.all("name", "type")
        settings = [
            dataclasses.replace(setting, name=_V0_NAMES.get(setting.name, setting.name))
            for setting in old.fields
            if setting not in header
        ]
        block = dataclasses.replace(
            old, name=BLOCKS.get(layer_type(old), "data_param"), fields=settings
        )
        return dataclasses.replace(layer, fields=[*header, *layer.all("top"), block])
    return layer


def _is_kept(layer: Field, state: Any) -> bool:
    rules = parse_known(layer, proto.LayerParameter, ("include", "exclude"))
    if rules.include and rules.exclude:
        raise layer.error("a layer cannot have both include and exclude rules")
    if rules.include:
        return any(_matches(rule, state) for rule in rules.include)
    return not any(_matches(rule, state) for rule in rules.exclude)


def _matches(rule: Any, state: Any) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or rule.min_level <= state.level)
        and (not rule.HasField("max_level") or rule.max_level >= state.level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _describe(layer: Field) -> str:
    rules = [
        f"{rule.name} {' '.join(f'{part.name}: {part.value}' for part in rule.fields)}"
        for rule in layer.all("include", "exclude")
    ]
    return f"{layer.word('name')!r} ({', '.join([f'line {layer.line}', *rules])})"
