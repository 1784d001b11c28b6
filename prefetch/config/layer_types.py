"""What each of Caffe's data layers means in `DataLayer`'s arguments."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

from prefetch.config.spec import source_of
from prefetch.errors import ConfigError
from prefetch.sources import Source
from prefetch.sources.formats.arrays import ArraySource
from prefetch.sources.options import Options
from prefetch.transform.spec import Transform

log = logging.getLogger("prefetch")

Settings = dict[str, Any]


def _data(block: Settings, _transform: Settings, _tops: list[str]) -> Settings:
    arguments = {name: value for name, value in block.items() if name != "backend"}
    if not arguments.get("prefetch"):
        arguments.pop("prefetch", None)
    if len(block.get("counts", ())) == 1:
        arguments["counts"] = block["counts"][0]
    for ours, theirs in (("cache", "cache_bytes"), ("counts", "counts_file")):
        if theirs in block:
            arguments[ours] = arguments.pop(theirs)
    counts = ("threads", "parser_threads")
    if any(name in block for name in counts):  # NVCaffe's manual mode
        arguments.update({name: block.get(name) or 1 for name in counts})
    return arguments


def _image_data(block: Settings, transform: Settings, _tops: list[str]) -> Settings:
    """Its resize and its colour become part of the transform."""
    size, short_side = (
        (block.pop("new_height", 0), block.pop("new_width", 0)),
        block.pop("short_side", 0),
    )
    if bool(size[0]) != bool(size[1]):
        raise ConfigError("new_height and new_width must be set together")
    if short_side or size[0]:
        if transform.keys() & {"resize", "resize_shorter", "random_resized_crop"}:
            raise ConfigError("image_data_param and transform_param cannot both resize")
        transform |= {"resize_shorter": short_side} if short_side else {"resize": size}
        transform |= {"antialias": False, "round_crop_down": True}
    if not transform.keys() & {"force_color", "force_gray"} or "is_color" in block:
        transform["force_color" if block.pop("is_color", True) else "force_gray"] = True
    if not block.get("threads"):
        block.pop("threads", None)
    return {"batch_size": 1, "format": "list", "root": block.pop("root_folder", None), **block}


def _hdf5_data(block: Settings, _transform: Settings, tops: list[str]) -> Settings:
    """Each top names a dataset."""
    named = dict(zip(("image", "label"), tops, strict=False))
    return {"format": "hdf5", "stored_layout": "CHW", **named, "fields": tops[2:], **block}


def _memory_data(block: Settings, _transform: Settings, _tops: list[str]) -> Settings:
    shape = tuple(block.pop(name, 0) for name in ("channels", "height", "width"))
    if not all(shape):
        raise ConfigError("memory_data_param needs channels, height and width")
    return {"memory_shape": shape, **block}


ARGUMENTS: dict[str, Callable[[Settings, Settings, list[str]], Settings]] = {
    "Data": _data,
    "ImageData": _image_data,
    "HDF5Data": _hdf5_data,
    "MemoryData": _memory_data,
}


def for_another_source(settings: Settings, source: Any) -> Settings:
    """Drop what a file says of its own source, as far as that cannot hold for this one."""
    is_path = isinstance(source, str | os.PathLike)
    dropped = {"counts", "format"} if is_path else Options.names()
    if is_path and not os.path.isfile(source):  # noqa: PTH113
        dropped.add("root")
    return {name: value for name, value in settings.items() if name not in dropped}


def with_source_opened(settings: Settings, paired: dict[str, Settings]) -> Settings:
    """Apply the settings that are not arguments of `DataLayer`, which takes opening the source."""
    rest = dict(settings)
    shape, share = rest.pop("memory_shape", None), rest.pop("dataset_share_per_node", 1)
    share = max(1, share) if rest["phase"] == "TRAIN" else 1
    if shape is None and share == 1 and not paired:
        return rest
    if shape and not isinstance(rest["source"], Source | str | os.PathLike | list):
        rest.setdefault("stored_layout", "CHW")
    source = source_of(rest)
    rest = {name: value for name, value in rest.items() if name not in Options.names()}
    if shape and isinstance(source, ArraySource):
        _check_memory_data(source, shape)
        if rest["transform"] != Transform():
            log.warning("MemoryData does not transform plain arrays, as in Caffe")
        rest["transform"] = None
    if paired:
        columns = {name: _paired_source(name, other) for name, other in paired.items()}
        label = None if rest["labels"] else columns.pop(next(iter(columns)))
        source, rest["labels"] = source.zip(label, **columns), True
    return {**rest, "source": source if share == 1 else source.slice(round(len(source) / share))}


def _paired_source(name: str, settings: Settings) -> Source:
    if settings["transform"] != Transform() or "source" not in settings:
        raise ConfigError(
            f"the layer {name!r} has a transform, or no source, so it cannot be read as a column "
            "of another: open it by itself, with the same seed and shuffle"
        )
    return source_of(settings)


def _check_memory_data(source: Source, shape: tuple[int, ...]) -> None:
    if len(source):
        height, width, channels = (*source[0]["image"].shape, 1, 1)[:3]
        if (channels, height, width) != shape and source.sample_shape is None:
            raise ConfigError(
                f"memory_data_param says {shape}, and the arrays hold {(channels, height, width)}"
            )
