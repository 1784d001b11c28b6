"""Which record stands at each position of an epoch: pure functions of seed, epoch and position."""

from prefetch.order.permutation import permutation
from prefetch.order.sampling import Order, Part, Sampling

__all__ = ["Order", "Part", "Sampling", "permutation"]
