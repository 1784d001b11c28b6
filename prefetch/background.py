"""Threads outside a layer's pipeline: passes over a dataset, and work that is done ahead."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any, TypeVar

from tqdm import tqdm

from prefetch.errors import PrefetchError

Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_this_thread = threading.local()


class CancelledError(PrefetchError):
    """Nobody wants the result of some work any more."""


def stop_when(condition: Callable[[], bool]) -> None:
    """Say when the calling thread's long waits and loops should give up."""
    _this_thread.should_stop = condition


def check_stop() -> None:
    """Raise if nobody wants the calling thread's work any more."""
    if getattr(_this_thread, "should_stop", bool)():
        raise CancelledError("the layer is closed, or has moved on")


def pause(seconds: float) -> None:
    """Sleep, unless told to stop meanwhile."""
    for _ in range(round(seconds / _POLL_SECONDS)):
        check_stop()
        threading.Event().wait(_POLL_SECONDS)


def wait_for(*pending: futures.Future[Any]) -> None:
    """Wait until some work has ended, well or not, unless told to stop meanwhile."""
    while not all(future.done() for future in pending):
        check_stop()
        futures.wait(pending, _POLL_SECONDS)


def start(work: Callable[[], Result], unwanted: Callable[[], bool]) -> futures.Future[Result]:
    """Do something on a thread of its own. Unlike an executor's, it never delays the exit."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        stop_when(unwanted)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="prefetch-fetcher", daemon=True).start()
    return future


def in_parallel(
    length: int, chunk: int, threads: int, make_work: Callable[[], Callable[[range], Result]]
) -> Generator[Result, None, None]:
    """Yield the result for each chunk of `range(length)`, in order. Each thread makes a worker."""
    local, abandoned = threading.local(), threading.Event()

    def run(first: int) -> Result:
        if not hasattr(local, "work"):
            stop_when(abandoned.is_set)
            local.work = make_work()
        result: Result = local.work(range(first, min(length, first + chunk)))
        return result

    with futures.ThreadPoolExecutor(threads, "prefetch-pass") as pool:
        ahead = []
        try:
            for first in range(0, length, chunk):
                ahead.append(pool.submit(run, first))
                if len(ahead) > 2 * threads:
                    yield ahead.pop(0).result()
            yield from (future.result() for future in ahead)
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)


def progress_bar(
    total: int | None, show: bool = True, unit: str = " images", title: str | None = None
) -> tqdm[Any]:
    """Return a bar that appears only on a terminal, and only if the work takes a moment."""
    hidden, scaled = None if show else True, unit == "B"
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=scaled,
        disable=hidden,
        leave=False,
        delay=0.5,
    )
