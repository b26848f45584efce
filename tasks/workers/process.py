"""The process that computes stages: it answers each job that comes through its pipe.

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
from typing import Any

from ...artifacts.store.files import NO_ROOM
from ...artifacts.store.journal import Journal
from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.machine import keep_freed_memory
from ...rl_core.base.monitor import warnings_to
from ...rl_core.envs.groups import pipe_to_parent
from ...rl_core.usercode.memo import memoized_lookups
from ...rl_core.usercode.references import is_user_file
from ..watching import hooks
from .job import Job

# Faults of the machine that may have passed by the next try.
TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}
SOON_NEEDED = ("demoflow.rl_core.training.online", "zarr", "scipy.special")  # while no job has come


def serve() -> None:
    pipe = pipe_to_parent()
    # No Ctrl-C reaches its session. Ignoring one would pass on to the programs that an env starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                jobs.put(pipe.recv())
        os.killpg(0, signal.SIGKILL)  # the flow is gone, however it went

    threading.Thread(target=listen, daemon=True).start()
    warm_up()
    for name in SOON_NEEDED:
        if jobs.empty():
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    while True:
        reply = answer(json.loads(jobs.get()))
        sys.stdout.flush()
        pipe.send(json.dumps(reply))


def warm_up() -> None:
    """Import what every stage needs, while the first job may still be on its way."""
    hooks.follow_imports()
    gc.disable()  # it would go through torch's modules again and again as they load
    with contextlib.suppress(Exception):  # the job meets it again, and reports it
        importlib.import_module("torch")
    gc.freeze()
    gc.enable()
    keep_freed_memory()


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """The fields of a Result, as "result". Or else a failure."""
    try:
        return {"result": compute(Job.from_json(request))}
    except (Exception, SystemExit) as error:
        return describe_failure(error)


def describe_failure(error: BaseException) -> dict[str, str]:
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
