"""The unit of prefetching: one batch, or several small ones, on their way to the consumer."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from prefetch.engine.schedule import Span
from prefetch.errors import RecordError
from prefetch.images.table import Images
from prefetch.native.jit import Array
from prefetch.transform.backend import Blob, Shape


@dataclass
class Samples:
    """Records that have been read, probed and planned, and whose pixels are still untouched."""

    epochs: Array
    positions: Array
    records: Array
    labels: Array | None
    fields: dict[str, Array]
    images: Images
    plans: Array
    windows: Array
    uniform: bool  # whether all are sound and give one shape

    def shape(self, row: int) -> Shape:
        """Return the shape of a sample's output."""
        plan = self.plans[row]
        return int(plan["channels"]), int(plan["height"]), int(plan["width"])


@dataclass(eq=False)
class Job:
    """A parser fills in the samples and blobs; transformers then fill the blobs, a slice each."""

    span: Span
    rows: int  # samples in each batch
    endless: bool  # whether it is for `forward`, rather than for iteration
    pad: bool  # whether a short batch is filled up
    urgent: bool  # whether no job is ahead of it, so that the consumer is waiting
    samples: Samples = field(init=False)
    blobs: list[Blob] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    failures: dict[int, list[RecordError]] = field(default_factory=dict)  # by row
    lost: set[int] = field(default_factory=set)  # the rows for which nothing stands in
    indices: list[Array] = field(default_factory=list)  # each sealed blob's record numbers
    fields: list[dict[str, Any]] = field(default_factory=list)  # and further fields
    shards: object = None  # what keeps the shards around its records at hand
    slices_left: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)  # guards that count

    taken: int = 0  # batches already delivered
    cancelled: bool = False
    error: BaseException | None = None
    unfinished: int = 1  # pieces of work
    signal: threading.Lock = field(default_factory=threading.Lock)

    @property
    def next_step(self) -> Span:
        """The first step that has not been delivered."""
        return Span(self.span.start + self.taken * self.span.size, self.span.size, 1)
