"""Start worker processes, give them jobs, and stop them."""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from ...rl_core.base.errors import DamagedError, InputError, StageError
from ...rl_core.envs.groups import Child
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
        self._all: list[Child] = []
        self._idle: list[Child] = []
        self._guard = threading.Lock()

    def run(self, job: Job, poll: Callable[[], None]) -> dict[str, Any]:
        """The job's Result, as a dict."""
        worker = self._take()
        try:
            reply = _ask(worker, job, poll)
        except BaseException:
            _kill(worker)
            raise
        if reply is None:
            _kill(worker)
            self.check_not_stopped()
            how = worker.exit_cause()
            hint = " It may have run out of memory." if how == "SIGKILL" else ""
            raise TransientError(f"The process that computed it ended with {how}.{hint}")
        if reply.get("traceback"):  # an unexpected error, such as CUDA's, may outlast its stage
            _kill(worker)
        else:
            self._idle.append(worker)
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
            if worker.process.returncode is None:  # else its id may be another process's by now
                _kill(worker)

    def _take(self) -> Child:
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


_early: list[Child] = []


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


def _start() -> Child:
    variables = {
        "PYTHONHASHSEED": "0",  # an env that walks a set of strings still repeats
        "OPENBLAS_NUM_THREADS": "1",
    }
    # In a session of its own, so that stopping it stops its children too.
    return Child.start(f"{__package__}.process", variables, new_session=True)


def _ask(worker: Child, job: Job, poll: Callable[[], None]) -> dict[str, Any] | None:
    """None if the worker died. In JSON, so that a reply cannot import torch or users' code here."""
    with contextlib.suppress(ConnectionError):
        worker.pipe.send(json.dumps(asdict(job)))
    while not worker.pipe.poll(POLL_SECONDS):
        poll()
        if worker.process.poll() is not None:  # a child of its own may hold the pipe open
            _kill(worker)
    try:
        return json.loads(worker.pipe.recv())
    except (EOFError, OSError):
        return None


def _kill(worker: Child) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.process.pid, signal.SIGKILL)
    worker.process.wait()
