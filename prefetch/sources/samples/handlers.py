"""What to do when a step fails on a sample: go on if the handler returns true, else stop."""

from __future__ import annotations

import logging
from collections.abc import Callable

log = logging.getLogger("prefetch")

Handler = Callable[[Exception], object]


def reraise_exception(error: Exception) -> bool:
    """Raise the error. This is the default."""
    raise error


def ignore_and_continue(_error: Exception) -> bool:
    """Leave the sample out."""
    return True


def warn_and_continue(error: Exception) -> bool:
    """Log the error, and leave the sample out."""
    log.warning("left out a sample: %s", error)
    return True


def ignore_and_stop(_error: Exception) -> bool:
    """End the pass."""
    return False


def warn_and_stop(error: Exception) -> bool:
    """Log the error, and end the pass."""
    log.warning("ended the pass early: %s", error)
    return False
