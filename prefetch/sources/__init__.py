"""Datasets behind one protocol.

`detect` opens them, `formats` has a file for each, and `storage` gets at their bytes. `views`
rearranges a source, and `samples` is its records as plain Python values.
"""

from prefetch.images.table import Images, Order
from prefetch.sources.base import Source
from prefetch.sources.detect import open_source
from prefetch.sources.records import Records
from prefetch.sources.samples import handlers
from prefetch.sources.samples.stream import Stream
from prefetch.sources.views.combined import concat
from prefetch.sources.views.drawn import mix

__all__ = [
    "Images",
    "Order",
    "Records",
    "Source",
    "Stream",
    "concat",
    "handlers",
    "mix",
    "open_source",
]
