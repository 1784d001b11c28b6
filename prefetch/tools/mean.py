"""The mean image of a dataset, as Caffe's `compute_image_mean` gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError, RecordError, SourceError
from prefetch.images.table import Kind
from prefetch.layer import DataLayer
from prefetch.native.jit import Array, kernel
from prefetch.progress import progress_bar
from prefetch.sources import open_source
from prefetch.sources.reading import read_records, refuse_empty
from prefetch.tools.common import PathLike, scratch_beside
from prefetch.transform.mean import read_mean, serialise_mean
from prefetch.transform.spec import Transform

_BATCH_VALUES = 4 << 20


def compute_mean(
    source: Any, transform: Transform | None = None, *, progress: bool = False
) -> Array:
    """Return the mean of all records as float32 (channels, height, width), in stored order.

    Records of different sizes need a `transform` that gives them one. Sums are in float64.
    """
    source = open_source(source)
    refuse_empty(source)
    first = read_records(source, np.zeros(1, np.int64)).images.rows[0]
    values = max(1, int(first["channels"]) * int(first["height"]) * int(first["width"]))
    in_bytes = first["kind"] != Kind.FLOATS and not (transform and transform.normalises)
    layer = DataLayer(
        source, max(1, _BATCH_VALUES // values), transform, phase="TEST", shard=False,
        dtype="uint8" if in_bytes else "float32",
    )  # fmt: skip
    total = np.zeros(layer.shape[1:])
    with layer, progress_bar(len(source), progress) as bar:
        for batch in layer:
            if batch.data.shape[1:] != total.shape:
                cause = f"its shape is {batch.data.shape[1:]}, and the first record's {total.shape}"
                raise RecordError(source.name, str(batch.keys[0]), int(batch.index[0]), cause)
            _add_rows(batch.data.reshape(len(batch.data), -1), total.reshape(-1))
            bar.update(len(batch.data))
    return (total / len(source)).astype(np.float32)


@kernel
def _add_rows(rows: Array, total: Array) -> None:
    for row in rows:
        for i in range(len(total)):
            total[i] += row[i]


def save_mean(mean: Array, path: PathLike) -> None:
    """Write a mean as a `.binaryproto` file. It may replace another mean, and nothing else."""
    target = Path(path)
    refuse_to_replace(target)
    try:
        with scratch_beside(target) as scratch:
            Path(scratch, "mean").write_bytes(serialise_mean(mean))
            Path(scratch, "mean").replace(target)
    except OSError as error:
        raise SourceError(f"cannot write {target}: {error.strerror}") from error


def refuse_to_replace(target: Path) -> None:
    """Raise if `target` holds anything but a mean."""
    try:
        if target.exists() and target.stat().st_size:
            read_mean(target)
    except ConfigError:
        raise SourceError(
            f"{target} exists and is not a mean file, so it is left as it is"
        ) from None
