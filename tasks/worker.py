"""The process that computes stages: it reads jobs from standard input, one JSON line each.

Stages run apart from the flow so that a crash in an env cannot take the flow down, cancelling is
immediate, and a run with nothing to compute never imports torch.
"""

import errno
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
from typing import Any, TextIO

from ..rl_core.errors import DemoflowError, StageError
from ..rl_core.sources import LAYERS, PROJECT

# Faults of the machine that may have passed by the next try.
TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT}


def main() -> None:
    # Whatever the user's code prints goes to stderr, clear of the replies and of `--json`.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    while True:
        reply = answer(json.loads(jobs.get()))
        sys.stdout.flush()
        print(json.dumps(reply), file=replies, flush=True)


def _listen(requests: TextIO, jobs: "queue.SimpleQueue[str]") -> None:
    for line in requests:
        jobs.put(line)
    os.killpg(0, signal.SIGKILL)  # the flow is gone, however it went


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": compute(request)}
    except DemoflowError as error:
        return {"error": type(error).__name__, "message": str(error)}
    except Exception as error:
        transient = isinstance(error, OSError) and error.errno in TRANSIENT
        return {
            "error": "TransientError" if transient else StageError.__name__,
            "message": explain(error),
            "traceback": traceback.format_exc(),
        }


def compute(request: dict[str, Any]) -> dict[str, Any]:
    import torch

    from ..artifacts.journal import Journal
    from .job import Job

    job = Job.from_json(request)
    os.chdir(job.stage.base)
    torch.set_num_threads(job.stage.runtime["threads"])
    journal = Journal(Path(job.folder), job.stage.checkpoint_seconds)
    # A stage's first reference is the module that computes it.
    module = importlib.import_module(job.stage.references[0].partition(":")[0], __package__)
    return asdict(module.compute(job, journal))


def explain(error: Exception) -> str:
    """One line, with the place in the user's own code if the error passed through any."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error.strerror}). Finished stages are kept."
    if isinstance(error, MemoryError):
        return f"Out of memory: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    foreign = (sys.prefix, sys.base_prefix, "<", *(str(PROJECT / layer) for layer in LAYERS))
    frame = next((f for f in reversed(frames) if not f.filename.startswith(foreign)), frames[-1])
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


if __name__ == "__main__":
    main()
