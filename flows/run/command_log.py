"""Close the runs that a killed command left `Running`, in Prefect and in MLflow.

A running command keeps a note in the workspace and holds its lock. A note whose lock is free was
left by a command that died.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from filelock import Timeout
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed

from ...artifacts.store.workspace import Workspace
from ...tasks.runtime import Runtime
from .events import emit_failure


@dataclass(frozen=True)
class Command:
    id: str
    flow_run_id: str
    started: float


def close_abandoned(runtime: Runtime) -> None:
    for note in runtime.workspace.root.glob("running/*"):
        with contextlib.suppress(Timeout), runtime.workspace.lock(note.name).acquire(timeout=0):
            command, _, flow_run_id = note.name.partition("_")
            if flow_run_id != str(flow_run.id):  # a paused run starts again under its own id
                _close_flow_run(flow_run_id, runtime.workspace)
            if _close_runs(command, runtime):
                note.unlink(missing_ok=True)


@contextlib.contextmanager
def command_in_progress(runtime: Runtime) -> Iterator[Command]:
    folder = runtime.workspace.root / "running"
    folder.mkdir(exist_ok=True)
    command = Command(uuid.uuid4().hex, str(flow_run.id), time.time())
    note = folder / f"{command.id}_{command.flow_run_id}"
    with runtime.workspace.lock(note.name):
        note.touch()
        runtime.note = note
        close_abandoned(runtime)
        yield command
        # Only after a clean end with MLflow in reach; otherwise the next command looks again.
        if _close_runs(command.id, runtime):
            note.unlink()


def _close_runs(command: str, runtime: Runtime) -> bool:
    """Whether MLflow was in reach."""
    return bool(runtime.mlflow.track(lambda tracker: tracker.close_abandoned(command) or True))


def _close_flow_run(flow_run_id: str, workspace: Workspace) -> None:
    died = Crashed(message="The command that ran this was killed.")
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectNotFound, ValueError):
        run = client.read_flow_run(uuid.UUID(flow_run_id))
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[run.id]))
        for task_run in client.read_task_runs(flow_run_filter=this_run):
            if not (task_run.state and task_run.state.is_final()):
                client.set_task_run_state(task_run.id, died, force=True)
        if run.state and (run.state.is_running() or run.state.is_cancelling()):
            client.set_flow_run_state(run.id, died, force=True)
            emit_failure(run, died, workspace)
