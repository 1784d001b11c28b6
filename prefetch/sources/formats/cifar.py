"""CIFAR-10 and CIFAR-100, in their python and binary versions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import SourceError
from prefetch.native.jit import Array
from prefetch.sources.base import Source
from prefetch.sources.formats.arrays import ArraySource
from prefetch.sources.formats.listing import text_lines
from prefetch.sources.options import Options
from prefetch.sources.samples.pickles import load_plain

FILE_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_PIXELS = 3 * 32 * 32
_COLUMNS = {
    "labels": "label", "fine_labels": "label", "coarse_labels": "coarse_label",
    "filenames": "filename",
}  # fmt: skip


def open_cifar(files: Sequence[str], name: str, options: Options) -> Source:
    """Load some batch files, which together take 150 MB."""
    batches = [_batch(Path(file)) for file in files]
    if len({tuple(batch) for batch in batches}) > 1:
        raise SourceError(f"{name}: its files are of different kinds of CIFAR")
    columns = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    source = ArraySource(name, columns, dataclasses.replace(options, stored_layout="CHW"))
    coarse = options.label == "coarse_label"
    source.format, source.classes = "CIFAR", _classes(Path(files[0]).parent, coarse)
    return source


def _batch(file: Path) -> dict[str, Array]:
    data = file.read_bytes()
    if file.suffix != ".bin" and data[:1] in (b"\x80", b"("):
        try:
            fields = _pickled(data)
            pixels = np.asarray(fields["data"], np.uint8).reshape(-1, 3, 32, 32)
            return {
                "image": pixels,
                **{new: np.array(fields[old]) for old, new in _COLUMNS.items() if old in fields},
            }
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise SourceError(f"{file}: not a CIFAR batch: {error}") from None
    widths = (2, 1) if file.stem in ("train", "test") else (1, 2)  # CIFAR-100 has two labels
    labels = next((width for width in widths if data and len(data) % (width + _PIXELS) == 0), 0)
    if not labels:
        raise SourceError(f"{file}: not CIFAR's rows, or cut short: it has {len(data):,} bytes")
    rows = np.frombuffer(data, np.uint8).reshape(-1, labels + _PIXELS)
    coarse = {"coarse_label": rows[:, 0].astype(np.int64)} if labels == 2 else {}
    pixels = rows[:, labels:].reshape(-1, 3, 32, 32)
    return {"image": pixels, "label": rows[:, labels - 1].astype(np.int64), **coarse}


def _pickled(data: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in dict(load_plain(data)).items()}


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


def _classes(folder: Path, coarse: bool) -> list[str] | None:
    kind = "coarse_label_names" if coarse else "fine_label_names"
    for file in (folder / "batches.meta.txt", folder / f"{kind}.txt"):
        if file.is_file():
            return [line for _, line in text_lines(file)]
    for file in (folder / "batches.meta", folder / "meta"):
        if file.is_file():
            try:
                fields = _pickled(file.read_bytes())
                return [_text(each) for each in fields.get(kind) or fields["label_names"]]
            except (ValueError, LookupError, TypeError) as error:
                raise SourceError(f"{file}: not CIFAR's list of classes: {error}") from None
    return None
