"""Start the runs that Prefect has scheduled or been asked for, each in a process of its own.

Prefect's own runner starts every late run, gives a cancelled one 30 s, and leaves runs going if it
is killed.
"""

import contextlib
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

import httpx
from prefect import get_client
from prefect.client.schemas.objects import State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Crashed, Pending

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...tasks.runtime import open_runtime
from ..run.command_log import close_abandoned
from ..servers.process import ChildProcess, ServerProcess
from .deployments import Deployment, Owner
from .served_run import is_paused


@dataclass
class Runner:
    workspace: Workspace
    deployments: Sequence[Deployment]
    limit: int
    cluster: str | None
    servers: Mapping[str, ServerProcess]  # those that `up` has started
    running: list[tuple[Any, ChildProcess]] = field(default_factory=list)  # each with its flow run
    reachable: bool = True

    def __enter__(self) -> Self:
        self.client = get_client(sync_client=True).__enter__()
        self.owner = Owner.of(self.workspace, has_own_server="prefect" in self.servers)
        for deployment in self.deployments:
            deployment.serve(self.client, self.owner)
        for deployment in self.deployments:  # another `up` may have made it at the same moment
            if not self.owner.owns(self.client.read_deployment(deployment.id)):
                deployment.serve(self.client, self.owner)
        self._close_abandoned()
        return self

    def __exit__(self, *exception: object) -> None:
        for _, child in self.running:  # so that all stop side by side
            child.stdin.close()
        for _, child in self.running:
            child.stop()
        with temporary_settings({"client.max_retries": 0}), contextlib.suppress(httpx.HTTPError):
            self._watch()
            for deployment in self.deployments:
                with contextlib.suppress(ObjectNotFound):
                    deployment.pause(self.client)
        self.client.__exit__(None, None, None)

    def poll(self) -> None:
        try:
            with temporary_settings({"client.max_retries": 0}):  # the next poll is the retry
                self._watch()
                self._follow_files()
                self._start_due()
        except httpx.HTTPError as error:
            if self.reachable:
                _log(f"Prefect's server does not answer ({error!r:.200}). Still trying.")
            self.reachable = False
        else:
            self.reachable = True

    def _watch(self) -> None:
        """Stop the runs that were cancelled, paused or deleted, and record those that end."""
        for run, child in list(self.running):
            state = self._state(run)
            if not state or state.is_cancelling() or state.is_cancelled() or is_paused(state):
                child.stop()
            if child.process.poll() is not None:
                self._record_end(run, child)
                self.running.remove((run, child))

    def _state(self, run: Any) -> State | None:
        """None if it was deleted in the UI."""
        with contextlib.suppress(ObjectNotFound):
            return self.client.read_flow_run(run.id).state
        return None

    def _record_end(self, run: Any, child: ChildProcess) -> None:
        state = self._state(run)
        if state and not state.is_final() and not is_paused(state):
            crashed = Crashed(message=f"Its process ended with status {child.process.returncode}.")
            state = Cancelled() if child.stdin.closed else crashed
            self.client.set_flow_run_state(run.id, state, force=True)
        self._close_abandoned()
        why = f": {state.message}" if state and state.message and not state.is_completed() else ""
        _log(f"{run.name}: {str(state.name).lower() if state else 'deleted'}{why}")

    def _close_abandoned(self) -> None:
        with open_runtime(self.workspace) as runtime:
            close_abandoned(runtime)

    def _follow_files(self) -> None:
        for deployment in self.deployments:
            try:
                if deployment.reread():
                    deployment.serve(self.client, self.owner)
                    _log(f"{deployment.title}: its file has changed")
            except InputError as error:
                _log(f"Warning: {error}")

    def _start_due(self) -> None:
        served = {deployment.id: deployment for deployment in self.deployments}
        due = self.client.get_scheduled_flow_runs_for_deployments(list(served), datetime.now(UTC))
        # A run that was paused and resumed is due again, perhaps before its process is stopped.
        due = [run for run in due if all(run.id != other.id for other, _ in self.running)]
        newest = {_schedule_of(run): run for run in due}
        for run in due:
            with contextlib.suppress(ObjectNotFound):
                # A schedule has one run going at most, and one waiting: more would do the same.
                if run is not newest[_schedule_of(run)]:
                    skipped = Cancelled(name="Skipped", message="A later run was already due.")
                    self.client.set_flow_run_state(run.id, skipped)
                elif self._has_room_for(run):
                    assert run.deployment_id
                    run.name = served[run.deployment_id].name_of_run(run)
                    self._start(run)

    def _has_room_for(self, run: Any) -> bool:
        running = [_schedule_of(other) for other, _ in self.running]
        return len(running) < self.limit and _schedule_of(run) not in running

    def _start(self, run: Any) -> None:
        if self.client.set_flow_run_state(run.id, Pending()).status != SetStateStatus.ACCEPT:
            return  # cancelled meanwhile, or another runner has it
        child = ChildProcess(
            [f"{__package__}.served_run", str(run.id), self.cluster or ""],
            {"DEMOFLOW_WORKSPACE": str(self.workspace.root)},
            stdout=sys.stderr,
            # With these held open, the servers outlast a killed `up` until the run has ended.
            pass_fds=[server.stdin.fileno() for server in self.servers.values()],
        )
        self.running.append((run, child))
        # Without a pid, the UI has no Cancel button for it.
        pid = str(child.process.pid)
        self.client.update_flow_run(run.id, name=run.name, infrastructure_pid=pid)
        _log(f"{run.name}: started")


def _schedule_of(run: Any) -> object:
    """A deployment may have several. A run that was asked for stands alone."""
    if not run.auto_scheduled:
        return run.id
    return run.deployment_id, run.created_by and run.created_by.id


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)
