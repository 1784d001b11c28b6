"""Threads outside a layer's pipeline: passes over a dataset, and work that is done ahead."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from prefetch.errors import PrefetchError

Result = TypeVar("Result")
Member = TypeVar("Member")

POLL_SECONDS = 0.1
_PATIENT_SECONDS, _HASTY_SECONDS = 5.0, 0.3
_this_thread = threading.local()


class CancelledError(PrefetchError):
    """Nobody wants the result of some work any more."""


def never() -> bool:
    """Stand for a condition that does not come true."""
    return False


def stop_when(condition: Callable[[], bool]) -> None:
    """Say when the calling thread's long waits and loops should give up."""
    _this_thread.should_stop = condition


def check_stop() -> None:
    """Raise if nobody wants the calling thread's work any more."""
    if getattr(_this_thread, "should_stop", never)():
        raise CancelledError("the layer is closed, or has moved on")


def pause(seconds: float) -> None:
    """Sleep, unless told to stop meanwhile."""
    for _ in range(round(seconds / POLL_SECONDS)):
        check_stop()
        threading.Event().wait(POLL_SECONDS)


def wait_for(*pending: futures.Future[Any]) -> None:
    """Wait until some work has ended, well or not, unless told to stop meanwhile."""
    while not all(future.done() for future in pending):
        check_stop()
        futures.wait(pending, POLL_SECONDS)


def start(
    work: Callable[[], Result], unwanted: Callable[[], bool] = never
) -> futures.Future[Result]:
    """Do something on a thread of its own. Unlike an executor's, it never delays the exit."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        stop_when(unwanted)
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="prefetch-background", daemon=True).start()
    return future


def in_parallel(
    length: int, chunk: int, threads: int, make_work: Callable[[], Callable[[range], Result]]
) -> Generator[Result, None, None]:
    """Yield the result for each chunk of `range(length)`, in order. Each thread makes a worker."""
    tasks: SimpleQueue[tuple[range, futures.Future[Result]] | None] = SimpleQueue()
    abandoned, ahead = threading.Event(), deque[futures.Future[Result]]()

    def run() -> None:
        work = None
        while (task := tasks.get()) and not abandoned.is_set():
            try:
                work = work or make_work()
                task[1].set_result(work(task[0]))
            except BaseException as error:
                task[1].set_exception(error)

    workers = [start(run, abandoned.is_set) for _ in range(min(threads, -(-length // chunk)))]
    try:
        for first in range(0, length, chunk):
            ahead.append(futures.Future())
            tasks.put((range(first, min(length, first + chunk)), ahead[-1]))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        abandoned.set()
        for _ in workers:
            tasks.put(None)
        futures.wait(workers, _HASTY_SECONDS)


def patience() -> float:
    """Return how long to wait for threads to end. One stuck on a dead disk is left behind."""
    errors = sys.exc_info()[1], getattr(sys, "last_value", None)
    is_interrupted = any(isinstance(error, KeyboardInterrupt) for error in errors)
    return _HASTY_SECONDS if is_interrupted else _PATIENT_SECONDS


class LiveSet(Generic[Member]):
    """A weak set that one thread may iterate over while another changes it, unlike `WeakSet`."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Member]] = set()

    def add(self, member: Member) -> None:
        """Hold a member for as long as something else does."""
        self._references.add(weakref.ref(member, self._references.discard))

    def discard(self, member: Member) -> None:
        """Forget a member."""
        self._references.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[Member]:
        members = (reference() for reference in self._references.copy())
        return (member for member in members if member is not None)
