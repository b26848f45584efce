"""One run of a deployment, in the process that the runner starts for it."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from typing import Any
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.flow_engine import load_flow_run, run_flow
from prefect.states import Cancelled, Failed
from prefect.utilities.callables import get_call_parameters

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import DemoflowError, InputError, suggest
from ...tasks.runtime import Listener
from ..run.experiment_flow import TASK_RUNNER, carry_out
from ..servers.prefect_api import quiet_prefect_api

GRACE_SECONDS = 5.0  # from being asked to stop to being killed

# Not the form's to choose. Nor a ContextVar: Dask pickles the flow with the globals that it uses.
_cluster: str | None = None


class RunLog(Listener):
    def warning(self, message: str) -> None:
        print(f"Warning: {message}", file=sys.stderr)


class Stop(BaseException):
    """The run was cancelled, or `demoflow up` is stopping."""


@flow(name="demoflow", task_runner=TASK_RUNNER, persist_result=False, validate_parameters=False)
def run_deployment(
    experiment: Any = None,
    seeds: Any = None,
    overrides: Any = None,
    refresh: Any = None,
    jobs: Any = None,
    **unknown: Any,
) -> Any:
    """Run an experiment as its form was filled. The UI sends text; a script may send lists."""
    try:
        if unknown:
            name, known = next(iter(unknown)), ("seeds", "overrides", "refresh", "jobs")
            raise InputError(f"There is no parameter '{name}'. {suggest(name, known)}")
        if not isinstance(experiment, str):
            raise InputError("experiment: should be a recipe's name, or a file's path.")
        if jobs not in (None, "") and not re.fullmatch(r"-?[0-9]{1,9}", str(jobs).strip()):
            raise InputError(f"jobs: should be a whole number, not {jobs!r:.100}.")
        carry_out(
            experiment.strip(),
            _items(overrides, r"[\r\n]"),
            _items(seeds, r"[\s,\[\]]"),
            _items(refresh, r"[\s,]"),
            None if jobs in (None, "") else int(jobs),
            RunLog(),
            cluster=_cluster,
        )
    except DemoflowError as error:
        get_run_logger().error(str(error))
        return Failed(message=str(error))
    except Stop:
        return Cancelled(message="Running it again resumes from the last checkpoint.")


def _items(value: Any, separator: str) -> list[str]:
    if value is not None and not isinstance(value, list):
        value = re.split(separator, str(value))
    return [text for item in value or () if (text := str(item).strip())]


def _stop_with_runner() -> None:
    while os.read(0, 1):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    time.sleep(GRACE_SECONDS)
    os._exit(1)  # the runner may not be there to kill it


def _raise_stop(*_: object) -> None:
    raise Stop


def main() -> None:
    global _cluster
    signal.signal(signal.SIGUSR1, _raise_stop)
    _cluster = sys.argv[2] or None
    # Outside the flow's own code, these leave it to the runner to record the end.
    with contextlib.suppress(Stop, DemoflowError):
        threading.Thread(target=_stop_with_runner, daemon=True).start()
        with quiet_prefect_api(Workspace.find()):
            run = load_flow_run(UUID(sys.argv[1]))
            form = get_call_parameters(run_deployment.fn, (), run.parameters)
            run_flow(run_deployment, flow_run=run, parameters=form, return_type="state")
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        os._exit(0)  # all is sent, and tearing the interpreter down takes a second
    os._exit(1)


if __name__ == "__main__":
    main()
