"""One run of a deployment, in a process of its own: `python -m … RUN_ID FLOW CLUSTER SOURCES`."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.objects import State
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import print_warning
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import DemoflowError, InputError
from ...tasks import prefect_adapter
from ...tasks.follower import LOG_SECONDS
from ...tasks.runtime import Listener
from ..run.events import emit_run_failed
from ..run.full_disk import explaining_a_full_disk
from ..run.workspace_flow import TASK_RUNNER
from ..servers.prefect_api import quiet_prefect_api
from ..servers.process import GRACE_SECONDS, collect_garbage_less_often
from .form_actions import read_form, run_form
from .model_forms import ModelForm

# An open page fetches a run's logs every 5 s, and only while it sees the run Running.
PAGE_POLL_SECONDS = 5.5


class RunLog(Listener):
    def warning(self, message: str) -> None:
        print_warning(message)


class EpisodeLog(Listener):
    """For a form with no stages, as those write to the run's log themselves."""

    logged_at = -LOG_SECONDS

    def progress(self, title: str, done: int, total: int, note: str) -> None:
        if time.monotonic() - self.logged_at >= LOG_SECONDS:
            self.logged_at = time.monotonic()
            get_run_logger().info("%s: %s", title, f"{done:,}/{total:,}  {note}")

    def warning(self, message: str) -> None:
        get_run_logger().warning(message)


class Stop(BaseException):
    """The run was cancelled or paused, or `demoflow up` is stopping."""


def is_paused(state: State) -> bool:
    """In the UI. Resume schedules it again, perhaps before its process has ended."""
    return state.is_paused() or state.is_scheduled()


@flow(
    name="demoflow",
    task_runner=TASK_RUNNER,
    persist_result=False,
    validate_parameters=False,
    on_failure=[emit_run_failed],
)
def run_deployment(**parameters: Any) -> State:
    """Do what its form asks for."""
    started = time.monotonic()
    try:
        state = _run(parameters)
    except Stop:
        with get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(flow_run.id)).state
        if state and is_paused(state):
            get_run_logger().info("Paused. It goes on from the last checkpoint when it resumes.")
            raise Pause(state=state) from None
        return Cancelled(message="Running it again resumes from the last checkpoint.")
    with contextlib.suppress(Stop):  # its work is done
        prefect_adapter.drain()
        # A page must see it Running at two polls: it asks for the logs from the second on.
        time.sleep(max(PAGE_POLL_SECONDS, 2 * PAGE_POLL_SECONDS - (time.monotonic() - started)))
    return state


def _run(parameters: dict[str, Any]) -> State:
    form, workspace = None, Workspace.find()
    flow_name, cluster, sources = sys.argv[2:]  # not the form's to choose
    try:
        form = read_form(flow_name, parameters, json.loads(sources))
        listener = EpisodeLog() if isinstance(form, ModelForm) else RunLog()
        with explaining_a_full_disk(workspace):
            return run_form(form, workspace, listener, cluster or None)
    except DemoflowError as error:
        reason = form.reword(str(error)) if form and isinstance(error, InputError) else str(error)
        get_run_logger().error(reason)
        return Failed(message=reason)


def _ask_to_stop() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    time.sleep(GRACE_SECONDS)


def _raise_stop(*_: object) -> None:
    raise Stop


def main() -> None:
    collect_garbage_less_often()
    signal.signal(signal.SIGUSR1, _raise_stop)
    # Outside the flow's own code, these leave it to the runner to record the end.
    with contextlib.suppress(Stop, DemoflowError):
        exit_with_parent(_ask_to_stop)
        with quiet_prefect_api(Workspace.find()):
            with contextlib.suppress(Pause):
                prefect_adapter.run_flow_run(run_deployment, UUID(sys.argv[1]))
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        os._exit(0)  # all is sent, and tearing the interpreter down takes a second
    os._exit(1)


if __name__ == "__main__":
    main()
