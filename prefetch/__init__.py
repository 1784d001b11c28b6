"""A Caffe-style prefetching data engine: records in, NCHW blobs out."""

from prefetch import recipes
from prefetch.batch import Batch
from prefetch.errors import ConfigError, DeviceError, PrefetchError, RecordError, SourceError
from prefetch.layer import DataLayer
from prefetch.sources import Source, concat, mix, open_source
from prefetch.transform.spec import Transform

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ConfigError",
    "DataLayer",
    "DeviceError",
    "PrefetchError",
    "RecordError",
    "Source",
    "SourceError",
    "Transform",
    "concat",
    "mix",
    "open_source",
    "recipes",
]
