"""Which record stands at each position of an epoch: pure functions of seed, epoch and position."""

from prefetch.order.permutation import permutation
from prefetch.order.sampling import Part, RecordOrder, Sampling

__all__ = ["Part", "RecordOrder", "Sampling", "permutation"]
