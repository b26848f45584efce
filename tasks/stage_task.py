"""The Prefect task that gives a stage's output, by finding it or by computing it."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout
from prefect import Task, task
from prefect.runtime import task_run
from prefect.states import Cancelled

from ..artifacts.store.outputs import Output, Ref, Slot, open_output
from ..artifacts.store.workspace import Workspace
from ..artifacts.tracking.runs import Parent, StageRun, Tracker
from ..rl_core.base.errors import DamagedError, StageError
from .cache_policy import StageKey, record_folder
from .follower import Follower, warn
from .remote import runtime_for
from .runtime import Origin, Runtime, open_runtime
from .stage import Stage, fingerprint
from .workers.job import Job
from .workers.pool import Interrupted, TransientError
from .workers.process import TRANSIENT

RETRIES, RETRY_SECONDS = 2, 1


@dataclass(frozen=True)
class Request:
    stage: Stage
    inputs: dict[str, Ref]
    title: str
    workspace: Workspace
    parent: Parent | None  # None while MLflow is out of reach
    refresh: bool = False
    origin: Origin | None = None  # on a cluster

    @property
    def slot(self) -> Slot:
        return Slot(self.workspace, self.stage.kind, self.stage.key(self.inputs))


def task_for(request: Request) -> Task:
    return produce.with_options(
        name=request.stage.kind,
        # Prefect formats this name, so a brace in it must be doubled.
        task_run_name=request.title.replace("{", "{{").replace("}", "}}"),
        result_storage=record_folder(request.workspace),
        refresh_cache=request.refresh,
    )


def _is_transient(error: object) -> bool:
    return isinstance(error, TransientError) or (
        isinstance(error, OSError) and error.errno in TRANSIENT
    )


@task(
    cache_policy=StageKey(),
    persist_result=True,
    result_serializer="json",
    retries=RETRIES,
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=lambda task, task_run, state: _is_transient(state.data),
)
def produce(request: Request) -> Any:
    """Returns the id of the computation that made the output, and whether that was this task."""
    origin, workspace = request.origin, request.workspace
    with (
        nullcontext(runtime_for(origin, workspace))
        if origin
        else open_runtime(workspace) as runtime
    ):
        try:
            return _find_or_compute(request, runtime)
        except Interrupted:
            return Cancelled(message="The run was stopped.")
        except Exception as error:
            if _is_transient(error) and task_run.run_count <= RETRIES:
                warn(runtime, f"{request.title}: {str(error).rstrip('.')}. Trying again.")
            raise


def _find_or_compute(request: Request, runtime: Runtime) -> dict[str, Any]:
    slot = request.slot
    with _holding(slot, request, runtime):
        try:
            output = None if request.refresh else slot.verified()
        except DamagedError as error:
            warn(runtime, f"Rebuilding {request.title}: {error}")
            output = None
        computed = output is None
        output = output or _compute(request, slot, runtime)
    if output.manifest["failure"]:
        raise StageError(output.manifest["failure"])
    return {"computation": output.manifest["id"], "computed": computed}


def ensure_run(request: Request, output: Output, runtime: Runtime) -> str | None:
    """The id of the output's MLflow run, which is put back or completed if need be."""

    def ensure(tracker: Tracker) -> str | None:
        with request.slot.lock():
            run = tracker.find(output.manifest["id"])
            if run and "demoflow.digest" in run.data.tags:
                return run.info.run_id
            if stage_run := _open_run(tracker, request, output.manifest["id"]):
                stage_run.finish(output)
                return stage_run.id

    return runtime.track(ensure)


@contextmanager
def _holding(slot: Slot, request: Request, runtime: Runtime) -> Iterator[None]:
    """The key's lock, waited for in a way that a stop can interrupt."""
    lock, waited = slot.lock(), 0
    while True:
        try:
            lock.acquire(timeout=0.5)
            break
        except Timeout:
            runtime.workers.check_not_stopped()
            if (waited := waited + 1) == 4:
                warn(runtime, f"Waiting for another run that is computing {request.title}.")
    try:
        yield
    finally:
        lock.release()


def _compute(request: Request, slot: Slot, runtime: Runtime) -> Output:
    stage, started = request.stage, time.perf_counter()
    if request.origin and (differences := _differences(stage)):
        raise StageError(
            f"The cluster's machine {socket.gethostname()} differs from this one in "
            f"{', '.join(differences[:5])}. Install the same versions on both."
        )
    runtime.listener.started(request.title)
    computation = slot.begin()
    run = runtime.track(lambda tracker: _open_run(tracker, request, computation))
    follower = Follower(request.title, slot.partial, run, runtime)
    if stage.kind != "evaluation":  # which is mostly over in a moment, and would crowd the page
        follower.show(0, "")
    try:
        job = Job(stage, request.inputs, str(request.workspace.root), str(slot.partial))
        try:
            result = runtime.workers.run(job, follower.look)
        finally:
            follower.look(flush=True)
        if _differences(stage):
            slot.abandon()
            raise StageError(
                "Its code changed while it ran, so the result was not kept. Run again."
            )
        about = {"identity": stage.identity(request.inputs), "created": time.time()}
        output = slot.commit(result | about | {"seconds": time.perf_counter() - started})
    except BaseException as error:
        if isinstance(error, DamagedError):  # damage that left no trace in a file's times
            for ref in request.inputs.values():
                Slot(request.workspace, ref.kind, ref.key).distrust()
        killed = isinstance(error, Interrupted) or not isinstance(error, Exception)
        if run:
            runtime.track(lambda _: run.close("KILLED" if killed else "FAILED"))
        raise
    if run:
        runtime.track(lambda _: run.finish(output))
    follower.finish(output)
    return output


def _differences(stage: Stage) -> list[str]:
    """The code and libraries that are not, here and now, what the stage's key says."""
    code, libraries = fingerprint(stage.references, stage.files, Path(stage.base))
    keyed, found = stage.code | stage.libraries, code | libraries
    return [name for name in keyed | found if keyed.get(name) != found.get(name)]


def _open_run(tracker: Tracker, request: Request, computation: str) -> StageRun | None:
    if request.parent is None:
        return None
    stage, inputs = request.stage, request.inputs
    tags = {
        "demoflow.kind": stage.kind,
        "demoflow.stage": stage.name,
        "demoflow.key": request.slot.key,
    }
    tags |= {f"demoflow.input.{role}": ref.digest for role, ref in inputs.items()}
    dataset = open_output(request.workspace, inputs["demos"]) if "demos" in inputs else None
    return tracker.open_stage(
        request.parent, computation, request.title, tags, stage.params, dataset
    )
