"""Start worker processes, give them jobs, and stop them."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from ...rl_core.base.errors import DamagedError, InputError, StageError
from .job import Job

POLL_SECONDS = 0.25


class TransientError(StageError):
    """A fault that another try may not meet."""


class Interrupted(StageError):
    """The run was stopped from outside."""


_ERRORS = {error.__name__: error for error in (InputError, DamagedError, TransientError)}


class Workers:
    """A worker is started when a job finds none idle, and is kept for the next."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._all: list[subprocess.Popen[str]] = []
        self._idle: list[subprocess.Popen[str]] = []
        self._guard = threading.Lock()

    def run(self, job: Job, poll: Callable[[], None]) -> dict[str, Any]:
        """The job's Result, as a dict."""
        worker = self._take()
        assert worker.stdin and worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(asdict(job)), file=worker.stdin, flush=True)
            while not select.select([worker.stdout], [], [], POLL_SECONDS)[0]:
                poll()
                if worker.poll() is not None:  # a child of its own may hold the pipe open
                    _kill(worker)
            line = worker.stdout.readline()
        except BaseException:
            _kill(worker)
            raise
        if not line.endswith("\n"):
            _kill(worker)
            self.check_not_stopped()
            code = worker.returncode
            how = (
                f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
            raise TransientError(f"The process that computed it {how}.{hint}")
        self._idle.append(worker)
        reply = json.loads(line)
        if "error" in reply:
            error = _ERRORS.get(reply["error"], StageError)(reply["message"])
            error.add_note(reply.get("traceback", ""))  # shown in Prefect's log
            raise error
        return reply["result"]

    def check_not_stopped(self) -> None:
        if self.stopped.is_set():
            raise Interrupted("Interrupted.")

    def stop(self) -> None:
        with self._guard:
            self.stopped.set()
        for worker in self._all:
            _kill(worker)

    def _take(self) -> "subprocess.Popen[str]":
        with self._guard:
            self.check_not_stopped()
            if self._idle:
                return self._idle.pop()
            try:
                worker = _early.pop()
            except IndexError:
                worker = _start()
            self._all.append(worker)
            return worker


_early: "list[subprocess.Popen[str]]" = []


@contextlib.contextmanager
def started_early(count: int) -> Iterator[None]:
    """Workers for a run that is about to begin. They import torch while its servers start."""
    ours = [_start() for _ in range(count)]
    _early.extend(ours)
    try:
        yield
    finally:
        for worker in ours:
            with contextlib.suppress(ValueError):  # the run took it, and has stopped it
                _early.remove(worker)
                _kill(worker)


def _start() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that stopping it stops its children too
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "PYTHONHASHSEED": "0",  # an env that walks a set of strings still repeats
            "OPENBLAS_NUM_THREADS": "1",
        },
    )


def _kill(worker: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()
