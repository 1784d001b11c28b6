"""What each command calls and prints. Their docstrings are their help."""

from __future__ import annotations

import json
import re
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from prefetch import DataLayer, Source, Transform, checks, open_source, recipes, tools
from prefetch.config import read_prototxt
from prefetch.config.spec import source_of
from prefetch.errors import ConfigError
from prefetch.tools.demo import draw_shapes
from prefetch.tools.mean import refuse_to_replace

_PROTOTXT_SUFFIXES = (".prototxt", ".pbtxt", ".txtpb", ".txt", ".pt", ".template")
_OVERRIDES = (
    "batch_size",
    "threads",
    "parser_threads",
    "prefetch",
    "device",
    "seed",
    "dtype",
    "layout",
    "cache",
    "on_error",
    "shard_window",
)
_SOURCE_OPTIONS = (
    "format", "split", "image", "label", "label_offset", "shape", "stored_order", "stored_layout",
    "counts", "storage_options", "allow_pipe", "classes", "select_files",
)  # fmt: skip
_ADVICE = {
    "read": "reading records: try more parser_threads, or a faster disk",
    "decode": "decoding images: try more threads, or cache",
    "transform": "transforming pixels: try more threads, or a smaller dtype",
    "consumer": "the consumer: the layer keeps ahead of it",
}
_MOST_LISTED = 5


def demo(options: Namespace) -> None:
    """Make a small dataset, convert it, stream it, and save a picture of a batch."""
    with tempfile.TemporaryDirectory() as scratch:
        images, database = Path(scratch, "images"), Path(scratch, "lmdb")
        print(
            "Drawing 256 JPEGs and converting them to LMDB (a first run also compiles kernels)",
            flush=True,
        )
        draw_shapes(images, 256)
        classes = tools.convert(images, database, encoded=True, progress=True).classes
        with DataLayer(database, 32, recipes.imagenet_train(), rank=0, world_size=1) as layer:
            tools.preview(layer, options.out)
            _print_throughput(layer, tools.measure(layer, options.seconds))
    print(f"Saved a batch as {options.out}")
    _print_labels(classes)


def run(options: Namespace) -> None:
    """Measure a layer's throughput, and name the stage that limits it."""
    with _open_layer(options) as layer:
        stats = tools.measure(layer, options.seconds)
        if options.json:
            print(json.dumps({**stats, "shape": layer.shape}))
        else:
            _print_throughput(layer, stats)


def tune(options: Namespace) -> None:
    """Try thread counts and prefetch depths, and print the best for pasting into a prototxt."""
    names = ("threads", "parser_threads", "prefetch")
    fixed = {name: value for name in names if (value := getattr(options, name)) is not None}
    print(*names, "images/s", "limited by", sep="  ")
    trials = []
    for trial in tools.sweep(partial(_open_layer, options), options.seconds, **fixed):
        counts = (f"{trial[name]:{len(name)}}" for name in names)
        print(
            *counts,
            f"{trial['images_per_second']:8,.0f}",
            trial["bottleneck"],
            sep="  ",
            flush=True,
        )
        trials.append(trial)
    best = tools.best_trial(trials)
    print(f"\nLimited by {_ADVICE[best['bottleneck']]}\nFor data_param:")
    print(*(f"  {name}: {best[name]}" for name in names), sep="\n")


def preview(options: Namespace) -> None:
    """Save a grid of transformed samples, with their labels, as a PNG."""
    order = options.stored_order
    if not order and _is_prototxt(options.config):
        order = read_prototxt(options.config, **_layer_choice(options)).get("stored_order")
    with _open_layer(options) as layer:
        tools.preview(layer, options.out, options.count, stored_order=order)
    print(f"Saved {options.count} samples as {options.out}")


def convert(options: Namespace) -> None:
    """Write an LMDB from a list of images, as convert_imageset does, or from any dataset."""
    settings = {
        name: value
        for name, value in vars(options).items()
        if name not in ("command", "backend", "list_root", "root", *_SOURCE_OPTIONS)
    }
    given = _source_options(options)
    source = options.root if options.list_file else open_source(options.root, **given)
    result = tools.convert(
        source, **settings, **(given if options.list_file else {}), progress=True
    )
    skipped = f"; skipped {len(result.skipped):,} unreadable" if result.skipped else ""
    print(f"Wrote {result.written:,} records to {options.database}{skipped}")
    if result.classes:
        _print_labels(result.classes)


def mean(options: Namespace) -> None:
    """Compute a dataset's mean image, as compute_image_mean does."""
    if options.out:
        refuse_to_replace(Path(options.out))
    transform = Transform(resize=options.resize, force_color=options.force_color)
    image = tools.compute_mean(
        open_source(options.source, **_source_options(options)), transform, progress=True
    )
    for channel, plane in enumerate(image):
        print(f"mean_value: {plane.mean(dtype=float):.4f}  # channel {channel}")
    if options.out:
        tools.save_mean(image, options.out)
        print(f"Saved the {'x'.join(map(str, image.shape))} mean as {options.out}")


def info(options: Namespace) -> int:
    """Show a dataset's format and size, and the shapes and labels of a sample of its records."""
    settings = _settings(options)
    if settings and not options.json:
        print(
            *(f"{name + ':':12} {value}" for name, value in settings.items() if name != "source"),
            sep="\n",
        )
    facts = tools.describe(_source(options, settings))
    if options.json:
        print(json.dumps({**facts, "layer": settings or None}, default=repr))
    else:
        _print_facts(facts)
    return bool(facts["errors"])


def check(options: Namespace) -> int:
    """Decode every record, list the bad ones, and summarise sizes and labels."""
    settings = _settings(options)
    transform = next(iter(checks.several(settings.get("transform"))), None)
    source = _source(options, settings, salvage=True)
    report = tools.check(source, transform, threads=options.threads, progress=True)
    facts = report._asdict()
    if options.json:
        bad = [{"index": e.index, "key": e.key, "cause": e.cause} for e in report.errors]
        print(json.dumps({"source": source.name, "format": source.format, **facts, "errors": bad}))
    else:
        for error in report.errors:
            print(error)
        sides = {
            n: ", ".join(f"{k} {v}" for k, v in facts[n].items()) for n in ("heights", "widths")
        }
        _print_facts({**facts, **sides, "errors": len(report.errors)})
    return bool(report.errors)


def index(options: Namespace) -> int:
    """Build the JPEG seek index now, rather than during the first epoch."""
    report = tools.build_index(
        _source(options, _settings(options)), threads=options.threads, progress=True
    )
    for error in report.errors:
        print(error)
    if report.path:
        share = report.index_bytes / report.jpeg_bytes
        print(
            f"Indexed {report.jpegs:,} JPEGs in {report.index_bytes:,} bytes ({share:.1%}): "
            f"{report.path}"
        )
    else:
        print("Nothing to index: only baseline JPEGs of 4 KB or more gain from it")
    return bool(report.errors)


def _is_prototxt(path: str) -> bool:
    suffixes = {suffix.lower() for suffix in Path(path).suffixes} & {*_PROTOTXT_SUFFIXES}
    if suffixes == {".txt"} and Path(path).is_file():  # or else a list of files
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return bool(
                re.search(r"^\s*\w+\s*(:\s|[{<]|:[\"'{<])", file.read(1 << 16), re.MULTILINE)
            )
    return bool(suffixes) and not Path(path).is_dir()


def _layer_choice(options: Namespace) -> dict[str, Any]:
    recipe = getattr(options, "recipe", None)
    phase = options.phase or (getattr(recipes, recipe)().phase if recipe else "TRAIN")
    return {"phase": phase, "name": options.name, "stages": options.stage, "level": options.level}


def _settings(options: Namespace) -> dict[str, Any]:
    return (
        read_prototxt(options.source, **_layer_choice(options))
        if _is_prototxt(options.source)
        else {}
    )


def _source(options: Namespace, settings: dict[str, Any], **more: Any) -> Source:
    if settings and "source" not in settings:
        raise ConfigError(f"{options.source}: the data layer has no source")
    usual = {"source": options.source, "phase": options.phase}
    return source_of(usual | settings | _source_options(options) | more)


def _source_options(options: Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _SOURCE_OPTIONS} | {"root": options.list_root}
    return {name: value for name, value in given.items() if value is not None}


def _open_layer(options: Namespace, **counts: int) -> DataLayer:
    given = {name: value for name in _OVERRIDES if (value := getattr(options, name)) is not None}
    given |= {**counts, "rank": 0, "world_size": 1}  # the command is one process, even inside a job
    if options.recipe:
        given["transform"] = getattr(recipes, options.recipe)()
    if _is_prototxt(options.config):
        given |= {
            **_source_options(options),
            **({"source": options.source} if options.source else {}),
        }
        return DataLayer.from_prototxt(options.config, **_layer_choice(options), **given)
    if options.source or options.name or options.stage or options.level:
        raise ConfigError(
            f"--source, --name, --stage and --level need a prototxt, not {options.config}"
        )
    given["phase"] = _layer_choice(options)["phase"]
    source = source_of({"source": options.config, **given, **_source_options(options)})
    return DataLayer(source, **{"batch_size": min(64, len(source) or 1), **given})


def _print_throughput(layer: DataLayer, stats: dict[str, Any]) -> None:
    threads = f"{stats['parser_threads']} parser(s) and {stats['threads']} transformer(s)"
    print(f"{stats['images_per_second']:,.0f} images/s in batches of {layer.shape}, with {threads}")
    for stage in ("read", "decode", "transform"):
        each = 1e6 * stats[f"{stage}_seconds"] / max(1, stats["images"])
        print(f"  {stage:9} {each:9.1f} us per image")
    print(f"Limited by {_ADVICE[stats['bottleneck']]}")


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if isinstance(value, dict):
            value = [f"{key} ({count:,})" for key, count in value.items()]
        if value != []:
            print(f"{name + ':':12} {_abridged(value) if isinstance(value, list) else value}")


def _print_labels(classes: list[str]) -> None:
    print("Labels:", _abridged([f"{label} is {name}" for label, name in enumerate(classes)]))


def _abridged(items: list[str]) -> str:
    more = f", and {len(items) - _MOST_LISTED:,} more" if len(items) > 2 * _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED] if more else items) + more
