"""From a prototxt or from Python arguments to one checked description of a layer."""

from prefetch.config.prototxt import read_prototxt

__all__ = ["read_prototxt"]
