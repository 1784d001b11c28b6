"""What several tools need."""

from __future__ import annotations

import os
from typing import Any

from tqdm import tqdm

from prefetch.sources import Source, open_source

PathLike = str | os.PathLike[str]


def opened(source: PathLike | Source) -> Source:
    """Return a source, opening it if it is a path."""
    return source if isinstance(source, Source) else open_source(source)


def progress_bar(total: int, show: bool) -> tqdm[Any]:
    """Return a bar that counts images, and stays hidden unless stderr is a terminal."""
    return tqdm(total=total, unit=" images", disable=None if show else True, leave=False)
