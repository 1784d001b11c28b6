"""What each thread is doing, so that a stall can be reported by stage and record."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prefetch import background, limits
from prefetch.native.jit import Array

log = logging.getLogger("prefetch")

_RECORDS_NAMED = 4
_KEY_SECONDS = 0.5


class _Activity:
    stage: str = ""
    records: Array
    key_of: Callable[[int], str]
    detail: Callable[[], str] | int | None = None


def begin(stage: str, records: Array, key_of: Callable[[int], str]) -> None:
    """Say what the calling thread starts on."""
    activity = vars(threading.current_thread())["prefetch_activity"] = _Activity()
    activity.stage, activity.records, activity.key_of = stage, records, key_of


def is_about(indices: Array) -> bool:
    """Say whether these are all the records that the calling thread began on, row for row."""
    activity = vars(threading.current_thread()).get("prefetch_activity")
    return activity is not None and len(activity.records) == len(indices)


def end() -> None:
    """Say that the calling thread is idle."""
    vars(threading.current_thread()).pop("prefetch_activity", None)


def narrow(detail: Callable[[], str] | int | None) -> None:
    """Say which of its records the calling thread is on, or how to find out where it is."""
    if activity := vars(threading.current_thread()).get("prefetch_activity"):
        activity.detail = detail


def report_stall(name: str, seconds: float, threads: Iterable[threading.Thread]) -> None:
    """Warn of what some threads are doing."""
    found = (vars(thread).get("prefetch_activity") for thread in threads)
    busy = "; ".join(_described(activity) for activity in found if activity)
    log.warning("%s: no batch for %.0f s. Still %s", name, seconds, busy or "starting")


@contextlib.contextmanager
def watched(name: str) -> Iterator[None]:
    """Warn if the calling thread, which has nobody waiting for it, is stalled in this block."""
    seconds = limits.STALL_SECONDS.value
    timer = threading.Timer(seconds, report_stall, (name, seconds, [threading.current_thread()]))
    timer.name, timer.daemon = "prefetch-watch", True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join(2 * _KEY_SECONDS)
        end()


def _described(activity: _Activity) -> str:
    detail, records = activity.detail, activity.records
    if isinstance(detail, int):
        records = records[detail : detail + 1]
    numbers = records[:_RECORDS_NAMED].tolist()
    names: list[Any] = numbers
    with contextlib.suppress(Exception):  # a key may lie on the very disk that has stalled
        keys = background.start(lambda: [*map(activity.key_of, numbers)]).result(_KEY_SECONDS)
        names = [f"{number} (key {key!r})" for number, key in zip(numbers, keys, strict=True)]
    more = f" and {len(records) - len(numbers)} more" if len(records) > len(numbers) else ""
    more += f", at {detail()}" if callable(detail) else ""
    return f"{activity.stage} record {', '.join(map(str, names))}{more}"
