"""The unit of prefetching: one batch, or several small ones, on their way to the consumer."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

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
    plans: list[Array]  # of each view
    windows: Array
    uniform: bool  # whether all are sound and give one shape

    def shapes(self, row: int) -> list[Shape]:
        """Return the shape of each of a sample's outputs."""
        plans = (view[row] for view in self.plans)
        return [(int(plan["channels"]), int(plan["height"]), int(plan["width"])) for plan in plans]

    def emptied(self) -> Samples:
        """Return no samples, with labels and fields of the same form."""
        nothing, labels = self.epochs[:0], None if self.labels is None else self.labels[:0]
        fields = {name: values[:0] for name, values in self.fields.items()}
        images, plans = Images.blank(0), [view[:0] for view in self.plans]
        return Samples(
            nothing, nothing, nothing, labels, fields, images, plans, self.windows[:0], False
        )

    def take(self, row: int, other: Samples) -> None:
        """Let another's first sample stand in a row."""
        self.records[row] = other.records[0]
        if self.labels is not None and other.labels is not None:
            self.labels[row] = other.labels[0]
        for name, values in other.fields.items():
            self.fields[name][row] = values[0]


@dataclass(eq=False, repr=False)
class Step:
    """One batch of a job."""

    shapes: list[Shape]  # these two have an entry for each view
    blobs: list[Blob]
    index: Array = field(init=False)  # these two are set when it is sealed
    fields: dict[str, Array] = field(init=False)


@dataclass(eq=False, repr=False)
class Job:
    """A parser fills in the samples and blobs; transformers then fill the blobs, a slice each."""

    span: Span
    rows: int  # samples in each batch
    size: int | None  # of the output, if that is not the transform's own
    endless: bool  # whether it is for `forward`, rather than for iteration
    pad: bool  # whether a short batch is filled up
    urgent: bool  # whether no job is ahead of it, so that the consumer is waiting
    samples: Samples = field(init=False)
    steps: list[Step] = field(default_factory=list)
    failures: dict[int, list[RecordError]] = field(default_factory=dict)  # by row
    lost: set[int] = field(default_factory=set)  # the rows for which nothing stands in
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
        return self.span.after(self.taken)
