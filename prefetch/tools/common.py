"""What several tools need."""

from __future__ import annotations

import os
from typing import Any

from prefetch import checks, machine

PathLike = str | os.PathLike[str]


def thread_count(threads: Any) -> int:
    """Return the number of threads that was asked for, by default one for each usable core."""
    if threads is None:
        return machine.usable_cores()
    return checks.whole_number("threads", threads, 1, 1024)
