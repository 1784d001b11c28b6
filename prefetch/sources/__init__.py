"""Record stores, each behind the `Source` protocol."""

from prefetch.images.table import Images, Order
from prefetch.sources.base import Records, Source
from prefetch.sources.detect import open_source

__all__ = ["Images", "Order", "Records", "Source", "open_source"]
