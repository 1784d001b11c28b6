"""How fast a layer runs when nothing else does."""

from __future__ import annotations

import time
from typing import Any

from prefetch.engine.stats import summarise
from prefetch.layer import DataLayer

_WARM_UP_SECONDS = 0.3


def measure(layer: DataLayer, seconds: float = 5.0) -> dict[str, Any]:
    """Drain a layer for some time after a warm-up, and return `stats()` for that time alone."""
    layer.forward()
    _drain(layer, min(seconds, _WARM_UP_SECONDS))
    before = layer.stats()
    _drain(layer, seconds)
    stats = layer.stats()
    for name in stats:
        if name in ("batches", "images", "skipped") or name.endswith("seconds"):
            stats[name] -= before[name]
    return {**stats, **summarise(stats, stats["parser_threads"], stats["threads"])}


def _drain(layer: DataLayer, seconds: float) -> None:
    end = time.perf_counter() + seconds
    layer.forward()
    while time.perf_counter() < end:
        layer.forward()
