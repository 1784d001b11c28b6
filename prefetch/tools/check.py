"""Reading and decoding every record, to find the bad ones before a run does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prefetch.background import in_parallel
from prefetch.errors import RecordError
from prefetch.images.decode import Decoder, whole_windows
from prefetch.images.table import Kind
from prefetch.native.jit import Array
from prefetch.progress import progress_bar
from prefetch.sources import Source, open_source
from prefetch.sources.reading import read_records, refuse_empty
from prefetch.tools.common import thread_count
from prefetch.tools.info import KINDS, tally_labels
from prefetch.transform.spec import Transform
from prefetch.transform.views import ViewPlanner, views_of

_PIXELS_AT_ONCE, _MOST_AT_ONCE = 4 << 20, 1024


class CheckReport(NamedTuple):
    """What `check` found. The tallies are of sound records."""

    records: int
    errors: list[RecordError]
    kinds: dict[str, int]
    channels: dict[int, int]
    heights: dict[str, int]  # the least, the median and the most
    widths: dict[str, int]
    labels: dict[Any, int]


def check(
    source: Any, transform: Transform | None = None, *, threads: int | None = None,
    progress: bool = False,
) -> CheckReport:  # fmt: skip
    """Decode all of every record. With a `transform`, one that it does not fit is bad too."""
    dataset = open_source(source, salvage=True).as_drawn()[0]
    refuse_empty(dataset)
    first = read_records(dataset, np.arange(min(8, len(dataset)))).images.rows
    pixels = max(1024, int((first["height"].astype(np.int64) * first["width"]).max()))
    chunk = min(_MOST_AT_ONCE, max(1, _PIXELS_AT_ONCE // pixels))
    errors, tallies = [], [Counter[Any]() for _ in range(5)]
    with progress_bar(len(dataset), progress) as bar:
        parts = in_parallel(
            len(dataset), chunk, thread_count(threads), lambda: _checker(dataset, transform)
        )
        for count, found, own in parts:
            errors += found
            for total, more in zip(tallies, own, strict=True):
                total.update(more)
            bar.update(count)
    kinds, channels, heights, widths, labels = tallies
    named = {KINDS[kind]: count for kind, count in kinds.most_common()}
    return CheckReport(
        len(dataset), errors, named, dict(channels.most_common()), _spread(heights),
        _spread(widths), dict(sorted(labels.items())),
    )  # fmt: skip


def _checker(source: Source, transform: Transform | None) -> Callable[[range], Any]:
    decoder = Decoder()
    planner = transform and ViewPlanner(views_of([transform], 0, False), train=False, size=None)

    def work(numbers: range) -> tuple[int, list[RecordError], list[Any]]:
        records = np.arange(numbers.start, numbers.stop)
        _held = source.hold_shards(records, records[-1:]) if source.is_remote else None
        images, labels, _ = read_records(source, records, bool(transform and transform.apply_exif))
        if planner:
            planner.draw(images, records * 0, records)
        probed, windows = images.copy().rows, whole_windows(images, 3)
        for rows in _runs(probed):
            part = images.part(rows)
            decoder.decode(part, windows[rows], records[rows])
            images.failures.update({rows.start + row: why for row, why in part.failures.items()})
        sound = images.rows["kind"] != Kind.BROKEN
        columns = [probed[name][sound].tolist() for name in ("kind", "channels", "height", "width")]
        errors = [
            source.record_error(numbers[row], images.failures[row])
            for row in sorted(images.failures)
        ]
        return (
            len(numbers),
            errors,
            [*columns, {} if labels is None else tally_labels(labels[sound])],
        )

    return work


def _runs(images: Array) -> list[slice]:
    """Cut some rows into runs that are small enough to decode at once."""
    sizes = np.cumsum(images["height"].astype(np.int64) * images["width"]) // _PIXELS_AT_ONCE
    starts = np.flatnonzero(np.diff(sizes, prepend=-1)).tolist()
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], len(images)], strict=True)]


def _spread(counts: Counter[int]) -> dict[str, int]:
    if not counts:
        return {}
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    median = values[int(np.searchsorted(running, running[-1] / 2))]
    return {"least": values[0], "median": median, "most": values[-1]}
