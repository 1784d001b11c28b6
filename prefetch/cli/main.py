"""The command's arguments, and how it ends."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import json
import logging
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from prefetch import __version__, recipes
from prefetch.cli import commands
from prefetch.errors import PrefetchError
from prefetch.sources.formats.known import FORMATS
from prefetch.transform.backend import DTYPES, LAYOUTS

_CAFFE_SWITCHES = "gray|shuffle|check_size|encoded"
_CAFFE_OPTIONS = "backend|resize_width|resize_height|encode_type"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    words = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args([flag for word in words for flag in _from_gflags(word)])
    logging.basicConfig(format="prefetch: %(message)s", level=logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a key may be a name in any encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # a last collection of Numba's objects would take 0.15 s
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that tools tidy up
    try:
        return int(options.command(options) or 0)
    except (PrefetchError, OSError, MemoryError) as error:
        print(f"prefetch: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("prefetch: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)


def _from_gflags(word: str) -> list[str]:
    """Respell Caffe's flags, which take one dash or two, `=false` and a `no` prefix."""
    if switch := re.fullmatch(
        rf"--?(no)?({_CAFFE_SWITCHES})(?:=(?i:(1|t|true|y|yes)|(0|f|false|n|no)))?", word
    ):
        return [] if switch[1] or switch[4] else [f"--{switch[2]}"]
    return [f"-{word}" if re.fullmatch(rf"-({_CAFFE_OPTIONS})(=.*)?", word) else word]


def _flag(parser: Any, name: str, help_text: str, **details: object) -> None:
    """Add an option under both spellings: Caffe's underscores, and hyphens."""
    spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
    parser.add_argument(*spellings, help=help_text, **details)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "prefetch",
        description="A Caffe-style prefetching data engine.",
        epilog="example: prefetch run photos/train --recipe imagenet_train",
    )
    parser.add_argument("--version", action="version", version=f"prefetch {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(
        command: Callable[[argparse.Namespace], int | None], example: str
    ) -> argparse.ArgumentParser:
        name, summary = command.__name__, command.__doc__
        epilog = f"example: prefetch {name} {example}"
        subparser = subparsers.add_parser(name, help=summary, description=summary, epilog=epilog)
        subparser.set_defaults(command=command)
        return subparser

    demo = add(commands.demo, "--out batch.png")
    _flag(demo, "out", "the picture to write (%(default)s)", default="prefetch-demo.png")
    _flag(demo, "seconds", "how long to stream (%(default)s)", type=float, default=2)

    run = add(commands.run, "train_val.prototxt --phase TEST")
    _add_layer_arguments(run)
    _flag(run, "seconds", "how long to measure (%(default)s)", type=float, default=5)
    _flag(run, "json", "print JSON", action="store_true")

    preview = add(commands.preview, "train_lmdb --recipe imagenet_train --out crops.png")
    _add_layer_arguments(preview)
    _flag(preview, "out", "the picture to write (%(default)s)", default="preview.png")
    _flag(preview, "count", "how many samples (%(default)s)", type=int, default=32)

    tune = add(commands.tune, "train_val.prototxt")
    _add_layer_arguments(tune)
    _flag(
        tune, "seconds", "how long to measure each setting (%(default)s)", type=float, default=1.5
    )

    convert = add(
        commands.convert,
        "--encoded train/ train_lmdb; or, with a list: --shuffle images/ train.txt train_lmdb",
    )
    convert.add_argument(
        "root", help="the folder that names are relative to; without a list, any dataset"
    )
    convert.add_argument("list_file", nargs="?", help="lines of `name label`")
    convert.add_argument("database", help="the LMDB to create")
    _flag(convert, "gray", "store one channel instead of BGR", action="store_true")
    _flag(convert, "shuffle", "shuffle the list first", action="store_true")
    _flag(convert, "seed", "the seed of that shuffle (%(default)s)", type=int, default=0)
    _flag(convert, "resize_height", "warp to this height", type=int, default=0)
    _flag(convert, "resize_width", "and this width", type=int, default=0)
    _flag(convert, "check_size", "stop unless all images have one shape", action="store_true")
    _flag(convert, "encoded", "store image files instead of pixels", action="store_true")
    _flag(convert, "encode_type", "in this format, such as jpg or png", default="")
    _flag(convert, "apply_exif", "turn photographs upright", action="store_true")
    _flag(convert, "backend", "only lmdb", type=str.lower, choices=["lmdb"])
    _flag(convert, "threads", "default: the usable cores", type=int)
    _add_source_options(convert)

    mean = add(commands.mean, "train_lmdb mean.binaryproto")
    mean.add_argument("source", help="the dataset")
    mean.add_argument("out", nargs="?", help="the mean file to write")
    _flag(mean, "resize", "give all records this size first", type=int, nargs=2, metavar=("H", "W"))
    _flag(mean, "force_color", "decode grey images to three channels", action="store_true")
    _flag(mean, "backend", "the files decide", type=str.lower, choices=["lmdb", "leveldb"])
    _add_source_options(mean)

    info = add(commands.info, "train_lmdb")
    info.add_argument("source", help="a dataset, or a prototxt for its data layer's settings too")
    _add_layer_choice(info)
    _flag(info, "json", "print JSON", action="store_true")

    index = add(commands.index, "train_lmdb")
    index.add_argument("source", help="a dataset, or a prototxt that names one")
    _add_layer_choice(index)
    _flag(index, "threads", "default: the usable cores", type=int)

    check = add(commands.check, "'shards/train-*.tar' --json")
    check.add_argument("source", help="a dataset, or a prototxt to try its transform too")
    _add_layer_choice(check)
    _flag(check, "threads", "default: the usable cores", type=int)
    _flag(check, "json", "print JSON", action="store_true")
    return parser


def _add_layer_choice(parser: argparse.ArgumentParser) -> None:
    _flag(
        parser,
        "phase",
        "default: TRAIN, or that of any recipe",
        type=str.upper,
        choices=["TRAIN", "TEST"],
    )
    _flag(parser, "name", "which of a prototxt's data layers")
    _flag(parser, "stage", "a stage of the net; may be repeated", action="append", default=[])
    _flag(parser, "level", "the level of the net", type=int, default=0)
    _add_source_options(parser)


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read the dataset")
    _flag(group, "format", "instead of detecting it", type=str.lower, choices=list(FORMATS))
    _flag(group, "split", "which of a folder's splits, such as train or val")
    _flag(group, "image", "the field that holds the image")
    _flag(group, "label", "the field that holds the label")
    _flag(group, "no_label", "there are no labels", dest="label", action="store_const", const=False)
    _flag(
        group,
        "classes",
        "their names, in the order of labels",
        type=lambda word: word.split(","),
        metavar="A,B",
    )
    _flag(group, "select_files", "which members of a tar to read, such as '*.jpg;*.cls'")
    _flag(group, "label_offset", "what to add to each label", type=int)
    _flag(group, "root", "the folder that a list's names are relative to", dest="list_root")
    _flag(group, "shape", "of bare pixels: H W [C]", type=int, nargs="+")
    _flag(
        group,
        "stored_order",
        "the channel order of raw records",
        type=str.upper,
        choices=["BGR", "RGB"],
    )
    _flag(group, "stored_layout", "the axes of arrays", type=str.upper, choices=["HWC", "CHW"])
    _flag(
        group,
        "counts",
        "records in each remote shard: a number, or a manifest",
        type=_number_or_text,
    )
    _flag(group, "storage_options", "for fsspec, as a JSON object", type=json.loads)
    _flag(
        group,
        "allow_pipe",
        "let pipe: sources run shell commands",
        action="store_true",
        default=None,
    )


def _number_or_text(word: str) -> int | str:
    return int(word) if word.isdecimal() else word


def _add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a net, solver or layer prototxt, or a dataset")
    _add_layer_choice(parser)
    _flag(parser, "source", "a dataset to use instead of the prototxt's")
    _flag(parser, "recipe", "a transform to use instead of the prototxt's", choices=recipes.__all__)
    _flag(parser, "shard_window", "shard-wise order, within this many shards", type=int)
    _flag(parser, "batch_size", "default: the prototxt's, else 64", type=int)
    _flag(parser, "threads", "transformer threads", type=int)
    _flag(parser, "parser_threads", "parser threads", type=int)
    _flag(parser, "prefetch", "how many batches to keep ahead", type=int)
    _flag(parser, "device", "cpu, cuda or cuda:N")
    _flag(parser, "seed", "the seed of order and augmentation", type=int)
    _flag(parser, "dtype", "the element type of batches", choices=DTYPES)
    _flag(parser, "layout", "the order of their axes", type=str.upper, choices=LAYOUTS)
    _flag(parser, "cache", "keep decoded pixels", action="store_true", default=None)
    _flag(parser, "on_error", "what to do with a bad record", choices=["raise", "skip"])
