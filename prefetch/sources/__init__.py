"""Record stores, each behind the `Source` protocol."""

from prefetch.sources.base import Records, Source
from prefetch.sources.detect import open_source

__all__ = ["Records", "Source", "open_source"]
