"""What becomes of a batch's bad records when the consumer reaches it."""

from __future__ import annotations

import logging

from prefetch.config.spec import LayerSpec
from prefetch.engine.job import Job
from prefetch.engine.resources import Resources
from prefetch.engine.transformer import MOST_SUBSTITUTES
from prefetch.errors import RecordError, SourceError

log = logging.getLogger("prefetch")

_ALWAYS_ALLOWED = 100
_MOST_KEYS = 10_000


class Skips:
    """Raises, or counts and reports."""

    def __init__(self, spec: LayerSpec, shared: Resources) -> None:
        self._handler, self._limit = spec.on_error, spec.skip_limit
        self._meters, self._substitutes = shared.meters, shared.substitutes
        self.keys: dict[int, str] = {}  # by record

    def report(self, job: Job, rows: range) -> None:
        """Deal with the failures among some rows."""
        for row in sorted(row for row in job.failures if row in rows):
            errors = job.failures[row]
            if self._handler == "raise":
                raise errors[0]
            if row in job.lost and self._substitutes:
                raise SourceError(f"{MOST_SUBSTITUTES} substitutes were bad too for {errors[0]}")
            for error in errors:
                self._skip(error, self._meters.images + job.rows)

    def _skip(self, error: RecordError, samples: int) -> None:
        self._meters.skipped += 1
        count, is_new = self._meters.skipped, error.index not in self.keys
        if len(self.keys) < _MOST_KEYS:
            self.keys[error.index] = error.key
        if callable(self._handler):
            self._handler(error)
        elif is_new and (error.index in self.keys or count % 100 == 0):
            log.warning("skipped (%d so far) %s", count, error)
        if self._limit is not None and count > max(_ALWAYS_ALLOWED, self._limit * samples):
            raise SourceError(
                f"too many bad records to skip ({count} for {samples} samples, and skip_limit is "
                f"{self._limit}), the latest: {error}"
            )
