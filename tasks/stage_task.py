"""The Prefect task that gives a stage's output, by finding it or by computing it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout
from prefect import Task, get_run_logger, task

from ..artifacts.journal import JournalReader
from ..artifacts.outputs import Output, Ref, Slot, open_output
from ..artifacts.tracking import Parent, StageRun, Tracker
from ..artifacts.workspace import Workspace
from ..rl_core.errors import DamagedError, StageError
from .cache_policy import StageKey, record_folder
from .job import Job
from .runtime import Runtime, runtime
from .stage import Stage, fingerprint
from .workers import Interrupted, TransientError

RETRIES = 2
MLFLOW_SECONDS = 3.0  # between batches of points


@dataclass(frozen=True)
class Request:
    stage: Stage
    inputs: dict[str, Ref]
    title: str
    workspace: Workspace
    parent: Parent | None  # None while MLflow is out of reach
    refresh: bool = False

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


def _transient(task: Any, task_run: Any, state: Any) -> bool:
    return isinstance(state.data, TransientError)


@task(
    cache_policy=StageKey(),
    persist_result=True,
    result_serializer="json",
    retries=RETRIES,
    retry_condition_fn=_transient,
)
def produce(request: Request) -> dict[str, Any]:
    """Returns the id of the computation that made the output, and whether that was this task."""
    slot = request.slot
    with runtime(request.workspace) as here, _holding(slot, request, here):
        try:
            output = None if request.refresh else slot.verified()
        except DamagedError as error:
            _warn(here, f"Rebuilding {request.title}: {error}")
            output = None
        computed = output is None
        output = output or _compute(request, slot, here)
    if output.manifest["failure"]:
        raise StageError(output.manifest["failure"])
    return {"computation": output.manifest["id"], "computed": computed}


def ensure_run(request: Request, output: Output, here: Runtime) -> str | None:
    """The id of the output's MLflow run, which is put back or completed if need be."""

    def ensure(tracker: Tracker) -> str | None:
        with request.slot.lock():
            run = tracker.find(output.manifest["id"])
            if run and "demoflow.digest" in run.data.tags:
                return run.info.run_id
            if stage_run := _open_run(tracker, request, output.manifest["id"]):
                stage_run.finish(output)
                return stage_run.id

    return here.track(ensure)


@contextmanager
def _holding(slot: Slot, request: Request, here: Runtime) -> Iterator[None]:
    """The key's lock, waited for in a way that a stop can interrupt."""
    lock, waited = slot.lock(), 0
    while True:
        try:
            lock.acquire(timeout=0.5)
            break
        except Timeout:
            here.workers.check_not_stopped()
            if (waited := waited + 1) == 4:
                _warn(here, f"Waiting for another run that is computing {request.title}.")
    try:
        yield
    finally:
        lock.release()


def _compute(request: Request, slot: Slot, here: Runtime) -> Output:
    stage, started = request.stage, time.perf_counter()
    here.listener.started(request.title)
    computation = slot.begin()
    run = here.track(lambda tracker: _open_run(tracker, request, computation))
    follower = Follower(request.title, slot.partial, run, here)
    try:
        job = Job(stage, request.inputs, str(request.workspace.root), str(slot.partial))
        try:
            result = here.workers.run(job, follower.look)
        finally:
            follower.look(flush=True)
        if fingerprint(stage.references, stage.files, Path(stage.base))[0] != stage.code:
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
            here.track(lambda _: run.close("KILLED" if killed else "FAILED"))
        raise
    if run:
        here.track(lambda _: run.finish(output))
    return output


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


def _warn(here: Runtime, message: str) -> None:
    get_run_logger().warning(message)
    here.listener.warning(message)


class Follower:
    """Passes a running stage's journal on to the listener and to MLflow."""

    def __init__(self, title: str, folder: Path, run: StageRun | None, here: Runtime) -> None:
        self.title, self.run, self.here = title, run, here
        self.reader = JournalReader(folder)
        self.unsent, _ = self.reader.read()  # an earlier try's warnings have been shown
        self.sent_at = time.monotonic()
        self.latest: dict[str, float] = {}

    def look(self, flush: bool = False) -> None:
        points, warnings = self.reader.read()
        for message in warnings:
            _warn(self.here, f"{self.title}: {message}")
        self.unsent += points
        self.latest |= {point.name: point.value for point in points}
        if progress := self.reader.progress():
            shown = next((n for n in ("validation_return", "loss") if n in self.latest), None)
            note = f"{shown.replace('_', ' ')} {self.latest[shown]:.4g}" if shown else ""
            self.here.listener.progress(self.title, *progress, note)
        if (run := self.run) and (flush or time.monotonic() - self.sent_at >= MLFLOW_SECONDS):
            self.here.track(lambda _: run.log(self.unsent))
            self.unsent, self.sent_at = [], time.monotonic()
