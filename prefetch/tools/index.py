"""Building the JPEG seek index ahead of the first epoch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prefetch.background import in_parallel
from prefetch.errors import RecordError, SourceError
from prefetch.images.decode import whole_windows
from prefetch.images.jpeg.decode import CAUSES, JpegDecoder
from prefetch.images.jpeg.index import SeekIndex
from prefetch.progress import progress_bar
from prefetch.sources import open_source
from prefetch.sources.reading import read_records
from prefetch.tools.common import thread_count

_CHUNK = 16


class IndexReport(NamedTuple):
    """What `build_index` found."""

    path: Path | None  # None if no record needs an index
    index_bytes: int
    jpegs: int  # the records whose scans could be walked
    jpeg_bytes: int
    errors: list[RecordError]


def build_index(source: Any, *, threads: int | None = None, progress: bool = False) -> IndexReport:
    """Walk every JPEG that the dataset's index lacks, and add it."""
    dataset = open_source(source).as_drawn()[0]
    if not dataset.seek_fingerprint:
        raise SourceError(f"{dataset.name} has no fingerprint to keep an index under")
    index = SeekIndex(dataset.seek_fingerprint, len(dataset))
    threads = thread_count(threads)

    def make_work() -> Callable[[range], tuple[int, list[int], dict[int, str]]]:
        decoder = JpegDecoder(index)

        def work(numbers: range) -> tuple[int, list[int], dict[int, str]]:
            records = np.arange(numbers.start, numbers.stop)
            images = read_records(dataset, records).images
            jobs, _ = decoder.prepare(images, whole_windows(images, 1), records)
            verdicts = enumerate(jobs["verdict"].tolist())
            causes = {**images.failures, **{row: CAUSES[v] for row, v in verdicts if v in CAUSES}}
            sizes = images.rows["size"][jobs["walked"] > 0].tolist()
            return len(numbers), sizes, {numbers[row]: causes[row] for row in sorted(causes)}

        return work

    jpegs, jpeg_bytes, errors = 0, 0, []
    with progress_bar(len(dataset), progress) as bar:
        for count, sizes, causes in in_parallel(len(dataset), _CHUNK, threads, make_work):
            if not index.writable:
                raise SourceError(f"cannot write the index {index.path}")
            jpegs, jpeg_bytes = jpegs + len(sizes), jpeg_bytes + sum(sizes)
            errors += [dataset.record_error(n, why) for n, why in causes.items()]
            bar.update(count)
    if not index.path.exists():
        return IndexReport(None, 0, jpegs, jpeg_bytes, errors)
    return IndexReport(index.path, index.path.stat().st_size, jpegs, jpeg_bytes, errors)
