"""How fast a layer runs when nothing else does, and with which counts."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from prefetch import machine
from prefetch.engine.stats import summarise
from prefetch.layer import DataLayer

_WARM_UP_SECONDS = 0.3
_NOISE = 0.03  # a setting must beat a leaner one by more than this
_COUNTS = ("threads", "parser_threads", "prefetch")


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


def sweep(
    open_layer: Callable[..., DataLayer], seconds: float = 1.5, **fixed: int
) -> Iterator[dict[str, Any]]:
    """Yield `measure` of `open_layer(**counts)`, varying in turn each count that is not `fixed`."""
    cores = machine.usable_cores()
    doublings = sorted({*(2**power for power in range(cores.bit_length())), cores})
    choices = {"threads": doublings, "parser_threads": doublings[:4], "prefetch": [2, 4, 8]}
    best = {"threads": cores, "parser_threads": 1, "prefetch": 4, **fixed}
    with open_layer(**best) as layer:  # so that no setting pays for a cold disk or seek index
        _drain(layer, 2 * seconds)
    trials: dict[tuple[int, ...], dict[str, Any]] = {}
    for name in _COUNTS:
        for value in [best[name]] if name in fixed else choices[name]:
            counts = {**best, name: value}
            if tuple(counts.values()) not in trials:
                with open_layer(**counts) as layer:
                    trial = trials[tuple(counts.values())] = measure(layer, seconds)
                yield trial
        winner = best_trial(list(trials.values()))
        best = {count: winner[count] for count in _COUNTS}


def best_trial(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the leanest trial that is as fast as any, within the noise of a measurement."""
    fastest = max(trial["images_per_second"] for trial in trials)
    good = (trial for trial in trials if trial["images_per_second"] >= (1 - _NOISE) * fastest)
    return min(good, key=lambda trial: [trial[name] for name in _COUNTS])


def _drain(layer: DataLayer, seconds: float) -> None:
    end = time.perf_counter() + seconds
    layer.forward()
    while time.perf_counter() < end:
        layer.forward()
