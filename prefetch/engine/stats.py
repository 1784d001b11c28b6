"""Where a layer's time goes."""

from __future__ import annotations

import threading
import time
from typing import Any

from prefetch.native.scratch import kept_by_this_thread

_STARVED_SHARE = 0.05  # a consumer that waits for less of its time than this sets the pace


class Meters:
    """Running totals, in seconds summed over threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.started = time.perf_counter()
        self.batches = self.images = self.skipped = 0
        self.read_seconds = self.decode_seconds = self.transform_seconds = 0.0
        self.samples_read = self.samples_filled = 0
        self.thread_bytes = 0  # the most host memory that one transformer keeps
        self.seconds_per_sample = 0.0  # a transformer's, lately; 0 until it is known

    def add_read(self, samples: int, seconds: float) -> None:
        """Count a parser's work."""
        with self._lock:
            self.read_seconds += seconds
            self.samples_read += samples

    def add_slice(self, samples: int, decode_seconds: float, transform_seconds: float) -> None:
        """Count a transformer's work."""
        each = (decode_seconds + transform_seconds) / samples
        with self._lock:
            self.samples_filled += samples
            self.thread_bytes = max(self.thread_bytes, kept_by_this_thread.size)
            self.decode_seconds += decode_seconds
            self.transform_seconds += transform_seconds
            # Follow a fall at once, since the first slices include compiling or loading kernels.
            slow_rise = 0.75 * self.seconds_per_sample + 0.25 * each
            self.seconds_per_sample = min(each, slow_rise) if self.seconds_per_sample else each

    def totals(self) -> dict[str, Any]:
        """Return every total."""
        names = ("batches", "images", "skipped")
        stages = ("read_seconds", "decode_seconds", "transform_seconds")
        elapsed = time.perf_counter() - self.started
        return {**{name: getattr(self, name) for name in names + stages}, "seconds": elapsed}


def summarise(totals: dict[str, Any], parsers: int, transformers: int) -> dict[str, Any]:
    """Return the rate over some totals, or a difference of them, and the limiting stage."""
    transformer_stage = max(("decode", "transform"), key=lambda stage: totals[f"{stage}_seconds"])
    transformer_load = (totals["decode_seconds"] + totals["transform_seconds"]) / transformers
    if totals["wait_seconds"] < _STARVED_SHARE * totals["seconds"]:
        bottleneck = "consumer"
    else:
        bottleneck = (
            "read" if totals["read_seconds"] / parsers > transformer_load else transformer_stage
        )
    return {"images_per_second": totals["images"] / totals["seconds"], "bottleneck": bottleneck}
