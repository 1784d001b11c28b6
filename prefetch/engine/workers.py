"""Every thread and queue of the engine.

    submit ─► jobs ─► parsers ─► a queue for each transformer ─► transformers ─► wait

The pipeline submits a job only when the consumer has finished one, and that bounds every queue.
So nobody ever blocks to put, and no cycle of waits can form.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from prefetch import activity, background, forks, limits
from prefetch.engine import gil
from prefetch.engine.job import Job
from prefetch.errors import PrefetchError

Parse = Callable[[Job], list[slice]]
Queue = SimpleQueue[tuple[Job, slice] | None]

_POLL_SECONDS = 0.25


class Fill(Protocol):
    """The work of one transformer thread."""

    def finish(self) -> None:
        """Wait for whatever was left to a device."""

    def __call__(self, job: Job, rows: slice) -> None:
        """Fill some rows of a job."""


class Workers:
    """Parser and transformer threads. They refer to nothing that would keep a layer alive."""

    def __init__(
        self,
        name: str,
        parse: Parse,
        make_fill: Callable[[], Fill],
        bind_thread: Callable[[], None],
    ) -> None:
        self._parse, self._make_fill, self._bind_thread = parse, make_fill, bind_thread
        self._name, self._parsers, self._deadline = name, 0, math.inf
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._queues: list[Queue] = []  # replaced under the lock; never changed in place
        self._owned: list[Queue] = []  # those too that an interrupt kept out of the other list
        self._turns, self._numbers = itertools.count(), itertools.count()
        self._lock = threading.Lock()
        self._stopping = False
        self._waiting = 0.0, 0.0  # the total of past waits, and when the present one began
        self.process = os.getpid()
        self._threads: list[threading.Thread] = []
        _running.add(self)

    def resize(self, parsers: int, transformers: int) -> None:
        """Start or retire threads. One that retires first finishes all that it was dealt."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while self._parsers < parsers:
            self._start("parser", self._run_parser)
            self._parsers += 1
        while self._parsers > parsers:
            self._parsers -= 1  # first, so that an interrupt leaves one too many, never too few
            self._jobs.put(None)
        while len(self._queues) < transformers:
            queue: Queue = SimpleQueue()
            self._owned.append(queue)
            self._start("transformer", partial(self._run_transformer, self._make_fill(), queue))
            with self._lock:
                self._queues = [*self._queues, queue]
        with self._lock:
            self._queues = self._queues[:transformers]
        for queue in self._owned:
            if queue not in self._queues:
                queue.put(None)
        self._owned = list(self._queues)
        if self._stopping:  # closed from another thread meanwhile
            self.stop()

    def submit(self, job: Job) -> None:
        """Start work on a job."""
        job.signal.acquire()
        self._jobs.put(job)

    def wait(self, job: Job) -> None:
        """Return once all work on a job has ended, well or not."""
        waited, warn_after = self.consumer_waited(), float(limits.STALL_SECONDS.value)
        try:
            self._waiting = waited, time.perf_counter()
            while job.unfinished:
                if self._stopping:
                    raise PrefetchError("the layer is closed")
                job.signal.acquire(timeout=_POLL_SECONDS)
                if job.unfinished and (seconds := self.consumer_waited() - waited) > warn_after:
                    activity.report_stall(self._name, seconds, self._threads)
                    warn_after = 2 * seconds + 1
        finally:
            self._waiting = self.consumer_waited(), 0.0

    def consumer_waited(self) -> float:
        """Return the seconds spent in `wait` so far."""
        earlier, since = self._waiting
        return earlier + (time.perf_counter() - since if since else 0)

    def stop(self) -> None:
        """Tell the threads to end. Takes no lock, so a finaliser may call it."""
        self._stopping = True
        self._jobs.put(None)  # each parser passes it on
        for queue in self._owned:
            queue.put(None)

    def join(self) -> None:
        """Stop the threads, and wait for each to finish the slice that it is on."""
        self.stop()
        self._deadline = min(self._deadline, time.monotonic() + background.patience())
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, self._deadline - time.monotonic()))

    def _start(self, role: str, target: Callable[[], None]) -> None:
        name = f"prefetch-{role}-{next(self._numbers)}"
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run_parser(self) -> None:
        while job := self._jobs.get():
            self._attempt(job, partial(self._deal, job))
            del job  # or its blobs would stay out of the pool while this thread sleeps
        if self._stopping:
            self._jobs.put(None)
        gil.restore(after_hold=not self._stopping)

    def _deal(self, job: Job) -> None:
        slices = self._parse(job)
        with self._lock:
            for rows in slices:
                self._queues[next(self._turns) % len(self._queues)].put((job, rows))
                job.unfinished += 1  # afterwards, so that no error leaves a count without a task

    def _run_transformer(self, fill: Fill, queue: Queue) -> None:
        while task := self._next_task(queue):
            self._attempt(task[0], partial(fill, *task))
            del task
        gil.restore(after_hold=not self._stopping)
        fill.finish()

    def _next_task(self, own: Queue) -> tuple[Job, slice] | None:
        while not self._stopping:
            # Helping out keeps one slow image, or one descheduled thread, from stalling the rest.
            queue = own if own.qsize() else max(self._queues, key=SimpleQueue.qsize, default=own)
            with contextlib.suppress(Empty):
                if queue is own or not queue.qsize():
                    return own.get(timeout=gil.HOLD_SECONDS if gil.is_shortened() else None)
                if task := queue.get_nowait():
                    return task
                queue.put(None)  # that was another thread's notice to retire
            gil.restore(after_hold=True)
        return None

    def _attempt(self, job: Job, work: Callable[[], None]) -> None:
        if self._stopping:
            return
        if not job.cancelled:
            try:
                clock = gil.read_clock(self.consumer_waited())
                self._bind_thread()
                background.stop_when(lambda: self._stopping or job.cancelled)
                with forks.at_work():
                    work()
                gil.report_work(clock, gil.read_clock(self.consumer_waited()))
            except BaseException as error:  # handed to the consumer
                job.error = job.error or error
            background.stop_when(background.never)  # or these would keep the job
            activity.end()
        with self._lock:
            job.unfinished -= 1
            if not job.unfinished:
                job.signal.release()


_running = background.LiveSet[Workers]()


@atexit.register
def _join_all() -> None:
    """Keep kernels from running on while the interpreter frees their memory."""
    for workers in _running:
        workers.stop()
    for workers in _running:
        if workers.process == os.getpid():
            workers.join()
