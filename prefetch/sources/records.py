"""What one read of a source gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from prefetch.images.table import Images
from prefetch.native.jit import Array

NO_LABEL = -100  # which PyTorch's losses ignore


class Records(NamedTuple):
    """For each record: a row of `images`, an entry of `labels`, and one of each further field."""

    images: Images
    labels: Array | None
    fields: Mapping[str, Array] = MappingProxyType({})


def merged(count: int, parts: Iterable[tuple[Array, Records]]) -> Records:
    """Join reads into one of `count` records. Each comes with the rows that it fills."""
    images, columns = Images.blank(count), dict[str | None, Array]()
    for rows, part in parts:
        images.rows[rows] = part.images.rows
        images.owners.append(part.images.owners)
        for row, cause in part.images.failures.items():
            images.fail(int(rows[row]), cause, part.images.exceptions.get(row))
        for name, values in ((None, part.labels), *part.fields.items()):
            if values is not None:
                if name not in columns:
                    columns[name] = np.zeros_like(values, shape=(count, *values.shape[1:]))
                columns[name][rows] = values
    fields = {name: values for name, values in columns.items() if name is not None}
    return Records(images, columns.get(None), fields)
