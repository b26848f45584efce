"""Start the runs that Prefect has scheduled or been asked for, each in a process of its own.

Prefect's own runner starts every late run, gives a cancelled one 30 s, and leaves runs going if it
is killed.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Crashed, Pending

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...tasks.runtime import Listener, Runtime
from ..run.command_log import close_abandoned
from ..servers.process import ServerProcess
from .deployments import Deployment, Owner
from .served_run import GRACE_SECONDS


@dataclass
class RunProcess:
    run: Any  # the flow run, as it was when it was claimed
    title: str
    process: "subprocess.Popen[bytes]"
    stopped_at: float | None = None

    def stop(self) -> None:
        """Closing its standard input asks it to stop. If it is slow to, it is killed."""
        assert self.process.stdin
        self.process.stdin.close()
        self.stopped_at = self.stopped_at or time.monotonic()
        if time.monotonic() - self.stopped_at > GRACE_SECONDS:
            self.process.kill()


class Runner:
    def __init__(
        self,
        workspace: Workspace,
        deployments: Sequence[Deployment],
        limit: int,
        cluster: str | None,
        servers: Mapping[str, ServerProcess],
    ) -> None:
        self.workspace, self.deployments, self.limit = workspace, deployments, limit
        self.cluster = cluster
        # Each run holds these too, so the servers outlast a killed `up` until it has ended.
        self.pipes = [s.process.stdin.fileno() for s in servers.values() if s.process.stdin]
        self.owner = Owner.of(workspace, has_own_server="prefect" in servers)
        self.children: dict[UUID, RunProcess] = {}
        self.reachable = True

    def __enter__(self) -> Self:
        self.client = get_client(sync_client=True).__enter__()
        for deployment in self.deployments:
            deployment.serve(self.client, self.owner)
        for deployment in self.deployments:  # another `up` may have made it at the same moment
            if not self.owner.owns(self.client.read_deployment(deployment.id)):
                deployment.serve(self.client, self.owner)
        close_abandoned(Runtime(self.workspace, Listener()))
        return self

    def __exit__(self, *_: object) -> None:
        while waiting := [c for c in self.children.values() if c.process.poll() is None]:
            for child in waiting:
                child.stop()
            time.sleep(0.05)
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
        for run_id, child in list(self.children.items()):
            ended = child.process.poll() is not None
            try:
                state = self.client.read_flow_run(run_id).state
            except ObjectNotFound:  # deleted in the UI
                state = None
            if ended:
                self._record_end(child, state)
                del self.children[run_id]
            elif not state or state.is_cancelling() or state.is_cancelled() or _is_paused(state):
                child.stop()

    def _record_end(self, child: RunProcess, state: Any) -> None:
        if state and not state.is_final() and not _is_paused(state):
            state = (
                Cancelled()
                if child.stopped_at or state.is_cancelling()
                else Crashed(message=f"Its process ended with status {child.process.returncode}.")
            )
            self.client.set_flow_run_state(child.run.id, state, force=True)
        close_abandoned(Runtime(self.workspace, Listener()))
        why = f": {state.message}" if state and state.message and not state.is_completed() else ""
        _log(f"{child.title}: {state.name.lower() if state else 'deleted'}{why}")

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
        due = [run for run in due if run.id not in self.children]
        newest = {_schedule_of(run): run for run in due}
        for run in due:
            with contextlib.suppress(ObjectNotFound):
                # A schedule has one run going at most, and one waiting: more would do the same.
                if run.auto_scheduled and run is not newest[_schedule_of(run)]:
                    skipped = Cancelled(name="Skipped", message="A later run was already due.")
                    self.client.set_flow_run_state(run.id, skipped)
                elif self._has_room_for(run):
                    assert run.deployment_id
                    self._start(run, served[run.deployment_id].name_of_run(run))

    def _has_room_for(self, run: Any) -> bool:
        running = [_schedule_of(child.run) for child in self.children.values()]
        return len(running) < self.limit and not (
            run.auto_scheduled and _schedule_of(run) in running
        )

    def _start(self, run: Any, title: str) -> None:
        if self.client.set_flow_run_state(run.id, Pending()).status != SetStateStatus.ACCEPT:
            return  # cancelled meanwhile, or another runner has it
        module = f"{__package__}.served_run"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(run.id), self.cluster or ""],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            pass_fds=self.pipes,
            start_new_session=True,
            env=os.environ | {"DEMOFLOW_WORKSPACE": str(self.workspace.root)},
        )
        self.children[run.id] = RunProcess(run, title, process)
        # Without a pid, the UI has no Cancel button for it.
        self.client.update_flow_run(run.id, name=title, infrastructure_pid=str(process.pid))
        _log(f"{title}: started")


def _is_paused(state: Any) -> bool:
    """It was paused in the UI. Resume schedules it again, perhaps before its process has ended."""
    return state.is_paused() or state.is_scheduled()


def _schedule_of(run: Any) -> tuple[UUID, UUID | None] | None:
    """A deployment may have several, if some were added in the UI."""
    return (run.deployment_id, run.created_by and run.created_by.id) if run.auto_scheduled else None


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)
