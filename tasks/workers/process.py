"""The process that computes stages: it reads jobs from standard input, one JSON line each.

Stages run apart from the flow so that a crash in an env cannot take the flow down, cancelling is
immediate, and a run with nothing to compute never imports torch.
"""

import contextlib
import errno
import gc
import importlib
import json
import os
import queue
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO, TypedDict

from ...artifacts.store.files import NO_ROOM
from ...artifacts.store.journal import Journal
from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.monitor import warnings_to
from ...rl_core.usercode.memo import memoized_lookups
from ...rl_core.usercode.references import is_user_file
from ..watching.hooks import hooks
from .job import Job

# Faults of the machine that may have passed by the next try.
TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}


class Success(TypedDict):
    result: dict[str, Any]  # the fields of a Result


class Failure(TypedDict):
    error: str  # the name of its class
    message: str
    traceback: str


def main() -> None:
    # Whatever the user's code prints goes to stderr, clear of the replies and of `--json`.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    warm_up()
    while True:
        reply = answer(json.loads(jobs.get()))
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)


def warm_up() -> None:
    """Import what every stage needs, while the first job may still be on its way."""
    hooks.follow_imports()
    gc.disable()  # it would go through torch's modules again and again as they load
    with contextlib.suppress(Exception):  # the job meets it again, and reports it
        importlib.import_module("torch")
    gc.freeze()
    gc.enable()


def _listen(requests: TextIO, jobs: "queue.SimpleQueue[str]") -> None:
    for line in requests:
        jobs.put(line)
    os.killpg(0, signal.SIGKILL)  # the flow is gone, however it went


def answer(request: dict[str, Any]) -> Success | Failure:
    try:
        return {"result": compute(Job.from_json(request))}
    except (Exception, SystemExit) as error:
        return describe_failure(error)


def describe_failure(error: BaseException) -> Failure:
    if isinstance(error, DemoflowError):
        return {"error": type(error).__name__, "message": str(error), "traceback": ""}
    transient = isinstance(error, OSError) and error.errno in TRANSIENT
    return {
        "error": "TransientError" if transient else StageError.__name__,
        "message": explain(error),
        "traceback": "".join(traceback.format_exception(error)),
    }


@memoized_lookups()
def compute(job: Job) -> dict[str, Any]:
    # A stage's first reference is the module that computes it.
    module = importlib.import_module(job.stage.references[0].partition(":")[0], "demoflow.rl_core")
    try:
        job.enter()
        journal = Journal(Path(job.folder), job.stage.checkpoint_seconds)
        with warnings_to(journal):
            return asdict(module.compute(job, journal))
    finally:
        hooks.end()


def explain(error: BaseException) -> str:
    """One line, with the place in the user's own code if the error passed through any."""
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        return f"The disk is full ({error.strerror}). Finished stages are kept."
    if isinstance(error, MemoryError):
        return f"Out of memory: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if is_user_file(f.filename)), frames[-1])
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


if __name__ == "__main__":
    main()
