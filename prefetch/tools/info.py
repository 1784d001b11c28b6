"""What a dataset holds, judged from a sample of its records."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from prefetch.images.table import Kind
from prefetch.native.jit import Array
from prefetch.order import permutation
from prefetch.sources import open_source
from prefetch.sources.reading import read_records, refuse_empty

KINDS = {
    Kind.BROKEN: "unreadable",
    Kind.BYTES: "raw uint8",
    Kind.FLOATS: "raw float32",
    Kind.ENCODED: "image file",
    Kind.JPEG: "JPEG",
}


def describe(source: Any, sample: int = 1000) -> dict[str, Any]:
    """Return the format and size, and the kinds, shapes and labels of `sample` records' headers."""
    source = open_source(source).as_drawn()[0]
    refuse_empty(source)
    bounds = source.shard_bounds()
    near = int(bounds[bounds > 0][0]) if source.is_remote and bounds is not None else len(source)
    records = np.sort(permutation(near, seed=0, count=sample))
    images, labels, _ = read_records(source, records)
    first = next(source.first_samples(8), None)
    sound = images.rows["kind"] != Kind.BROKEN
    shapes = images.rows[sound][["channels", "height", "width"]].tolist()
    return {
        "source": source.name,
        "format": source.format,
        "records": len(source),
        "first_key": source.key(0),
        "last_key": source.key(near - 1),
        "shards": [] if bounds is None else len(bounds) - 1,
        "classes": list(source.classes or ()),
        "fields": [name for name in first if name[:2] != "__"] if isinstance(first, dict) else [],
        "sampled": len(records),
        "kinds": dict(Counter(KINDS[kind] for kind in images.rows["kind"].tolist()).most_common()),
        "shapes": dict(Counter("x".join(map(str, shape)) for shape in shapes).most_common()),
        "labels": {} if labels is None else tally_labels(labels[sound]),
        "errors": [
            f"{source.key(records[row])}: {cause}" for row, cause in images.failures.items()
        ],
    }


def tally_labels(labels: Array) -> dict[Any, int]:
    """Count each class, or else the labels of each form."""
    if labels.ndim > 1 or labels.dtype.kind == "f":
        return {f"{labels.dtype} of shape {labels.shape[1:]}": len(labels)}
    return dict(sorted(Counter(labels.tolist()).items()))
