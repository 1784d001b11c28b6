"""The output of a `pipe:` command."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import IO, cast

from prefetch import background
from prefetch.forks import no_fork


class Command:
    """The output of a shell command, whose end is an error unless the command succeeded."""

    def __init__(self, command: str, silent_seconds: float) -> None:
        self._silent_seconds = silent_seconds
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with no_fork:  # a child would keep the pipe open
            self._process = subprocess.Popen(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                stderr=self._errors, start_new_session=True,
            )  # fmt: skip
        self._output = cast("IO[bytes]", self._process.stdout)
        self._poll = select.poll()  # select() refuses descriptors from 1024 up
        self._poll.register(self._output, select.POLLIN)

    def read(self, count: int) -> bytes:
        """Return some output; none once the command has succeeded."""
        self._wait_until(lambda: self._poll.poll(100))
        chunk = os.read(self._output.fileno(), count)
        if not chunk:
            self._wait_until(self._has_ended)
        if not chunk and (status := self._process.returncode):
            self._errors.seek(0)
            said = self._errors.read()[-300:].decode(errors="replace").strip()
            kind = FileNotFoundError if status in (126, 127) else OSError  # no such program
            raise kind(f"the command ended with status {status}: {said}")
        return chunk

    def close(self) -> None:
        """End the command, and all that it started."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        self._errors.close()

    def _has_ended(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        return self._process.returncode is not None

    def _wait_until(self, brief_wait: Callable[[], object]) -> None:
        deadline = time.monotonic() + self._silent_seconds
        while not brief_wait():
            background.check_stop()
            if time.monotonic() > deadline:
                raise TimeoutError(f"the command gave nothing for {self._silent_seconds} s")
