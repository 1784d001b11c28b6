"""The exceptions that prefetch raises."""

from __future__ import annotations


class PrefetchError(Exception):
    """The base of every error that prefetch raises on purpose."""


class ConfigError(PrefetchError):
    """A setting is unknown, out of range, or at odds with another setting or with the data."""


class SourceError(PrefetchError):
    """A dataset cannot be opened, read or written as a whole."""


class DeviceError(PrefetchError):
    """The requested device is missing or out of memory."""


class RecordError(PrefetchError):
    """One record is unusable. `source`, `key` and `index` say which, and `cause` says why."""

    def __init__(self, source: str, key: str, index: int, cause: str) -> None:
        super().__init__(source, key, index, cause)
        self.source = source
        self.key = key
        self.index = index
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.source}: record {self.index} (key {self.key!r}): {self.cause}"
