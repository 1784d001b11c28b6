"""What a dataset holds, judged from a sample of its records."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from prefetch.engine.order import shuffled_order
from prefetch.engine.reader import read_records
from prefetch.images.table import Kind
from prefetch.sources import Source
from prefetch.tools.common import PathLike, opened

_KINDS = {
    Kind.BROKEN: "unreadable",
    Kind.BYTES: "raw uint8",
    Kind.FLOATS: "raw float32",
    Kind.ENCODED: "image file",
    Kind.JPEG: "JPEG",
}


def describe(source: PathLike | Source, sample: int = 1000) -> dict[str, Any]:
    """Return the format and size, and the kinds, shapes and labels of `sample` records' headers."""
    source = opened(source)
    positions = np.arange(min(sample, len(source)))
    records = np.sort(shuffled_order(0, positions * 0, positions, len(source)))
    images, labels = read_records(source, records)
    sound = images.rows["kind"] != Kind.BROKEN
    shapes = images.rows[sound][["channels", "height", "width"]].tolist()
    return {
        "source": source.name,
        "format": source.format,
        "records": len(source),
        "first_key": source.key(0),
        "last_key": source.key(len(source) - 1),
        "sampled": len(records),
        "kinds": dict(Counter(_KINDS[kind] for kind in images.rows["kind"].tolist()).most_common()),
        "shapes": dict(Counter("x".join(map(str, shape)) for shape in shapes).most_common()),
        "labels": {} if labels is None else dict(sorted(Counter(labels[sound].tolist()).items())),
        "errors": [
            f"{source.key(records[row])}: {cause}" for row, cause in images.failures.items()
        ],
    }
