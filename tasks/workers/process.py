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

from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.usercode.references import is_users
from ...rl_core.usercode.sources import LAYERS, PROJECT, find_sources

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
    except (Exception, SystemExit) as error:
        return describe_failure(error)


def describe_failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, DemoflowError):
        return {"error": type(error).__name__, "message": str(error)}
    transient = isinstance(error, OSError) and error.errno in TRANSIENT
    return {
        "error": "TransientError" if transient else StageError.__name__,
        "message": explain(error),
        "traceback": "".join(traceback.format_exception(error)),
    }


def compute(request: dict[str, Any]) -> dict[str, Any]:
    from ...artifacts.store.journal import Journal
    from .job import Job

    job = Job.from_json(request)
    job.enter()
    journal = Journal(Path(job.folder), job.stage.checkpoint_seconds)
    # A stage's first reference is the module that computes it.
    module = importlib.import_module(job.stage.references[0].partition(":")[0], "demoflow.rl_core")
    before = set(sys.modules)
    result = module.compute(job, journal)
    keyed = find_sources(list(job.stage.references), Path(job.stage.base)).modules.values()
    keyed_names = {file.name for file in keyed} | {Path(file).name for file in job.stage.files}
    for name in sorted(set(sys.modules) - before):
        file = vars(sys.modules[name]).get("__file__") or ""
        stored = Path(file).is_relative_to(job.workspace) or not Path(file).is_absolute()
        if is_users(file) and not stored and Path(file).name not in keyed_names:
            journal.warn(
                f"{file} was imported in a way that the cache cannot follow, so editing it reruns "
                "nothing. List it in env.files."
            )
    return asdict(result)


def explain(error: BaseException) -> str:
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
