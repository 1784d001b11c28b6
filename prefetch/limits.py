"""How much input may claim before it is refused. Each limit has an environment variable."""

from __future__ import annotations

import os
from typing import NamedTuple

from prefetch.errors import ConfigError


class Limit(NamedTuple):
    """A number that the user can change without touching code."""

    variable: str
    default: int
    unit: str
    most: int = 2**62  # that it can be raised to

    @property
    def value(self) -> int:
        """The limit that is in force."""
        setting = os.environ.get(self.variable) or str(self.default)
        if not (setting.isdecimal() and len(setting) < 20 and int(setting) <= self.most):
            raise ConfigError(
                f"{self.variable} must be a number of {self.unit} up to {self.most:,}, "
                f"not {setting!r}"
            )
        return int(setting)

    def __str__(self) -> str:
        return f"the limit of {self.value:,} {self.unit} ({self.variable})"


CACHE_BYTES = Limit("PREFETCH_CACHE_BYTES", 16 << 30, "bytes")
RECORD_BYTES = Limit("PREFETCH_MAX_RECORD_BYTES", 512 << 20, "bytes")
SHARDS = Limit("PREFETCH_MAX_SHARDS", 1_000_000, "shards")
# Deflate cannot pass 1,032, and tars of tiny members reach about 100.
EXPANSION = Limit("PREFETCH_MAX_EXPANSION", 250, "unpacked bytes for each packed one")
PIXELS = Limit("PREFETCH_MAX_PIXELS", 1 << 28, "pixels", 1 << 30)
CONFIG_BYTES = Limit("PREFETCH_MAX_CONFIG_BYTES", 64 << 20, "bytes")
NESTING = Limit("PREFETCH_MAX_NESTING", 64, "levels", 300)  # Python's own limit is not far above
STALL_SECONDS = Limit("PREFETCH_STALL_SECONDS", 60, "seconds")
