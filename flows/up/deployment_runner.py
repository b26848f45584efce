"""Start the runs that Prefect has scheduled or been asked for, each in a process of its own.

Prefect's own runner starts every late run, gives a cancelled one 30 s, and leaves runs going if it
is killed.
"""

import contextlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Self
from uuid import UUID, uuid4

import httpx
from prefect import get_client, task
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Pending, Scheduled

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...tasks.prefect_adapter import with_retries
from ...tasks.runtime import open_runtime
from ..run import model_flows
from ..run.command_log import close_abandoned
from ..run.events import emit_failure
from ..run.from_terminal import waiting_outcomes
from ..servers.process import ChildProcess, ServerProcess
from .deployments import Deployment, Owner, form_deployments, pause, serve_duplicates
from .experiment_forms import ExperimentForm
from .served_run import is_paused

RESUME_EARLY = timedelta(seconds=3)  # a server that is not ours fails a run at its pause's end
CLAIMED = "`demoflow up` is starting it."
POLLS_PER_LOOK = 5  # for duplicates


@dataclass
class Started:
    run: FlowRun
    child: ChildProcess
    placeholder: UUID | None  # a task that stands in for its first
    is_labelled: bool = False


@dataclass
class Runner:
    workspace: Workspace
    deployments: Sequence[Deployment]
    limit: int
    cluster: str | None
    servers: Mapping[str, ServerProcess]  # those that `up` has started
    running: list[Started] = field(default_factory=list)
    publisher: ChildProcess | None = None
    reachable: bool = True
    polls: int = 0

    def __enter__(self) -> Self:
        self.client = get_client(sync_client=True).__enter__()
        self.owner = Owner.of(self.workspace, has_own_server="prefect" in self.servers)
        self.sources = {deployment.name: deployment.source for deployment in self.deployments}
        files = [deployment.name for deployment in self.deployments if not deployment.is_recipe]
        self.forms = form_deployments(list(self.sources), files[0] if len(files) == 1 else None)
        self.originals = [*self.forms, *self.deployments]
        for each in self.originals:
            each.serve(self.client, self.owner)
        for each in self.originals:  # another `up` may have made it at the same moment
            if not self.owner.owns(self.client.read_deployment(each.id)):
                each.serve(self.client, self.owner)
        self._find_duplicates()
        self._close_abandoned()
        return self

    def __exit__(self, *exception: object) -> None:
        for started in self.running:  # so that all stop side by side
            started.child.stdin.close()
        for started in self.running:
            started.child.stop()
        if self.publisher:
            self.publisher.stop()
        with with_retries(0), contextlib.suppress(httpx.HTTPError):
            self._watch()
            for deployment_id in self.served:
                with contextlib.suppress(ObjectNotFound):
                    pause(self.client, deployment_id)
        self.client.__exit__(None, None, None)

    def poll(self) -> None:
        self.polls += 1
        try:
            with with_retries(0):  # the next poll is the retry
                self._watch()
                self._follow_files()
                if self.polls % POLLS_PER_LOOK == 0:
                    self._find_duplicates()
                self._attend_to_waiting()
                self._start_due()
                self._publish_waiting()
        except httpx.HTTPError as error:
            if self.reachable:
                _log(f"Prefect's server does not answer ({error!r:.200}). Still trying.")
            self.reachable = False
        else:
            self.reachable = True

    def _publish_waiting(self) -> None:
        """What `evaluate` and `promote` did in terminals."""
        is_busy = self.publisher and self.publisher.process.poll() is None
        if not is_busy and waiting_outcomes(self.workspace):
            variables = {"DEMOFLOW_WORKSPACE": str(self.workspace.root)}
            self.publisher = ChildProcess([model_flows.__name__], variables, stdout=sys.stderr)

    def _find_duplicates(self) -> None:
        duplicates = serve_duplicates(self.client, self.owner, self.originals)
        self.served = {each.id: each for each in self.originals} | duplicates

    def _watch(self) -> None:
        """Stop the runs that were cancelled, paused or deleted, and record those that end."""
        for started in list(self.running):
            state = self._state(started.run)
            if not state or state.is_cancelling() or state.is_cancelled() or is_paused(state):
                started.child.stop()
            elif not started.is_labelled:
                self._label(started)
            has_ended = started.child.process.poll() is not None
            if started.placeholder and (has_ended or self._has_stages(started.run)):
                with contextlib.suppress(ObjectNotFound):
                    self.client.delete_task_run(started.placeholder)
                started.placeholder = None
            if has_ended:
                self._record_end(started.run, started.child)
                self.running.remove(started)

    def _has_stages(self, run: FlowRun) -> bool:
        this_run = FlowRunFilter(id=FlowRunFilterId(any_=[run.id]))
        return len(self.client.read_task_runs(flow_run_filter=this_run, limit=2)) > 1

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
            if state.is_crashed():
                emit_failure(run, state, self.workspace)
        self._close_abandoned()
        why = f": {state.message}" if state and state.message else ""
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

    def _attend_to_waiting(self) -> None:
        """Resume paused runs at their timeouts, as the UI's dialog promises. Start those that were
        claimed, if the server's answer to that was lost.
        """
        ours = {"deployment_id": {"any_": list(self.served)}}
        states = {"state": {"type": {"any_": ["PAUSED", "PENDING"]}}}
        waiting = FlowRunFilter.model_validate(ours | states)
        for run in self.client.read_flow_runs(flow_run_filter=waiting):
            assert run.state
            timeout = run.state.is_paused() and run.state.state_details.pause_timeout
            with contextlib.suppress(ObjectNotFound):
                if timeout and timeout - RESUME_EARLY <= datetime.now(UTC):
                    resumed = Scheduled(scheduled_time=timeout, message="Its pause has ended.")
                    self.client.set_flow_run_state(run.id, resumed, force=True)
                elif run.state.message == CLAIMED and not self._has_process(run):
                    self._start(run)

    def _has_process(self, run: Any) -> bool:
        return any(run.id == started.run.id for started in self.running)

    def _start_due(self) -> None:
        now = datetime.now(UTC)
        due = self.client.get_scheduled_flow_runs_for_deployments(list(self.served), now)
        # A run that was paused and resumed is due again, perhaps before its process is stopped.
        due = [run for run in due if not self._has_process(run)]
        newest = {_schedule_of(run): run for run in due}
        for run in due:
            with contextlib.suppress(ObjectNotFound):
                # A schedule has one run going at most, and one waiting: more would do the same.
                if run is not newest[_schedule_of(run)]:
                    skipped = Cancelled(name="Skipped", message="A later run was already due.")
                    self.client.set_flow_run_state(run.id, skipped)
                elif self._has_room_for(run) and self._claim(run):
                    self._start(run)

    def _has_room_for(self, run: Any) -> bool:
        running = [_schedule_of(other.run) for other in self.running]
        return len(running) < self.limit and _schedule_of(run) not in running

    def _claim(self, run: Any) -> bool:
        """False if it was cancelled meanwhile, or another runner has it."""
        answer = self.client.set_flow_run_state(run.id, Pending(message=CLAIMED))
        return answer.status == SetStateStatus.ACCEPT

    def _start(self, run: Any) -> None:
        deployment = self.served[run.deployment_id]
        run.name, form, placeholder = deployment.name_of_run(run), deployment.form, None
        if issubclass(form, ExperimentForm):
            # An open page counts a run's tasks once, as it starts, and may say that it has none.
            with contextlib.suppress(httpx.HTTPError):
                key = str(uuid4())
                placeholder = self.client.create_task_run(
                    _starting, run.id, key, name="starting"
                ).id
        order = [str(run.id), form.flow, self.cluster or "", json.dumps(self.sources)]
        child = ChildProcess(
            [f"{__package__}.served_run", *order],
            {"DEMOFLOW_WORKSPACE": str(self.workspace.root)},
            stdout=sys.stderr,
            # With these held open, the servers outlast a killed `up` until the run has ended.
            pass_fds=[server.stdin.fileno() for server in self.servers.values()],
        )
        self.running.append(started := Started(run, child, placeholder))
        _log(f"{run.name}: started")
        self._label(started)

    def _label(self, started: Started) -> None:
        """Without a pid, the UI has no Cancel button for it."""
        pid = str(started.child.process.pid)
        self.client.update_flow_run(started.run.id, name=started.run.name, infrastructure_pid=pid)
        started.is_labelled = True


@task
def _starting() -> None:
    """Never run: it stands in for a run's first stage."""


def _schedule_of(run: Any) -> object:
    """A deployment may have several. A run that was asked for stands alone."""
    if not run.auto_scheduled:
        return run.id
    return run.deployment_id, run.created_by and run.created_by.id


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)
