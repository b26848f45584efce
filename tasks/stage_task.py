"""The Prefect task that gives a stage's output, by finding it or by computing it."""

import json
import socket
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypedDict

from filelock import Timeout
from prefect import Task, task
from prefect.runtime import task_run
from prefect.states import Cancelled

from ..artifacts.store.files import write_atomically
from ..artifacts.store.journal import earlier_seconds
from ..artifacts.store.outputs import Output, Ref, Slot, outside_policy
from ..artifacts.store.results import Input, datasets_of
from ..artifacts.store.workspace import Workspace
from ..artifacts.tracking.runs import Parent, StageRecord
from ..rl_core.base.errors import DamagedError, StageError
from ..rl_core.base.redaction import redact
from .cache import commit_output, differences, drop_if_stale, find_slot
from .cache_policy import StageKey, record_folder
from .follower import Follower, warn
from .remote import runtime_for
from .runtime import Origin, Runtime, open_runtime
from .stage import Stage, is_task_role
from .workers.job import Job, Result
from .workers.pool import Interrupted, TransientError
from .workers.process import TRANSIENT

RETRIES, RETRY_SECONDS = 2, 1


@dataclass(frozen=True)
class Request:
    stage: Stage
    inputs: dict[str, Ref]
    title: str
    workspace: Workspace
    parent: Future[Parent | None] | Parent | None  # None while MLflow is out of reach
    refresh: bool = False
    origin: Origin | None = None  # on a cluster

    @property
    def slot(self) -> Slot:
        """Where its output is, or would go, as things are now."""
        return find_slot(self.workspace, self.stage, self.inputs).slot


def stage_record(
    stage: Stage, inputs: dict[str, Ref], workspace: Workspace, computation: str
) -> StageRecord:
    """Without its parent."""
    edges, key = made_from(stage, inputs, workspace), stage.key(inputs)
    edges = [edge for edge in edges if not is_task_role(edge["role"])]  # they have no runs
    return StageRecord(computation, stage.name, stage.kind, key, stage.params, inputs, None, edges)


def made_from(stage: Stage, inputs: Mapping[str, Ref], workspace: Workspace) -> list[Input]:
    """Its inputs, as the records of lineage name them."""
    edges = [Input(role=r, name=stage.inputs[r], digest=ref.digest) for r, ref in inputs.items()]
    if stage.kind == "student":
        datasets = {edge["role"]: edge for edge in datasets_of(edges)}
        weights = stage.shares or {  # pooled, so that every step is equally likely
            role: Slot(workspace, "demos", inputs[role].key).read().metrics["steps"]
            for role in datasets
        }
        for role, edge in datasets.items():
            edge["share"] = weights[role] / sum(weights.values())
    if digest := outside_policy(stage.settings):
        edges.append(Input(role="init", name=redact(stage.details["source"]), digest=digest))
    return [edge for edge in edges if edge["role"] != "snapshots"]  # which are the expert's


class Produced(TypedDict):
    """The task's result, which Prefect stores."""

    computation: str  # the id of the one that made the output
    key: str  # the output's
    computed: bool  # by this task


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
    """Returns a Produced, or the state Cancelled."""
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


def _find_or_compute(request: Request, runtime: Runtime) -> Produced:
    with _locked(request, runtime):
        slot = request.slot
        try:
            output = slot.verified()
        except DamagedError as error:
            if not request.refresh:
                warn(runtime, f"Rebuilding {request.title}: {error}")
            output = None
        # A paused run starts again under its own id, and must not refresh a stage twice.
        if request.refresh and output and output.manifest.get("run") != request.stage.run:
            output = None
        computed = output is None
        output = output or _compute(request, slot, runtime)
    if output.manifest["failure"]:
        raise StageError(output.manifest["failure"])
    return {"computation": output.manifest["id"], "key": slot.key, "computed": computed}


@contextmanager
def _locked(request: Request, runtime: Runtime) -> Iterator[None]:
    """The key's lock, waited for in a way that a stop can interrupt."""
    lock, waited = request.workspace.lock(request.stage.key(request.inputs)), 0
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
    stage = request.stage
    if request.origin and (different := differences(stage, request.workspace)):
        raise StageError(
            f"The cluster's machine {socket.gethostname()} differs from this one in "
            f"{', '.join(different[:5])}. Install the same versions on both."
        )
    if changed := drop_if_stale(slot, stage):
        warn(runtime, f"{request.title}: starting again: {changed[0].reason}.")
    started = time.perf_counter() - earlier_seconds(slot.partial)
    runtime.listener.started(request.title)
    record = stage_record(stage, request.inputs, request.workspace, slot.begin())
    parent = request.parent if stage.has_mlflow_run else None
    follower = Follower(runtime, request.title, record, parent, slot.partial, stage.has_mlflow_run)
    try:
        # So that `gc` keeps the inputs that a checkpoint needs.
        write_atomically(
            slot.partial / "identity", json.dumps(stage.identity(request.inputs)).encode()
        )
        job = Job(stage, request.inputs, str(request.workspace.root), str(slot.partial))
        try:
            result = runtime.workers.run(job, follower.poll)
        finally:
            follower.read()
        output = commit_output(
            slot, stage, request.inputs, Result(**result), time.perf_counter() - started
        )
    except BaseException as error:
        if isinstance(error, DamagedError):  # damage that left no trace in a file's times
            for ref in request.inputs.values():
                Slot(request.workspace, ref.kind, ref.key).distrust()
        follower.fail(killed=isinstance(error, Interrupted) or not isinstance(error, Exception))
        raise
    follower.finish(output)
    return output
