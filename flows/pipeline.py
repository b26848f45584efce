"""The flow: env → expert → demos → students → evaluation → registry."""

import inspect
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ..artifacts.workspace import Workspace
from ..rl_core.errors import InputError
from ..tasks.runtime import runtime
from .display import progress_display
from .execution import Execution, RunFailed, execute
from .experiment import load_experiment
from .prefect_api import prefect_api
from .preflight import check_experiment

MOST_JOBS = 256


class WorkspaceFlow(Flow):
    """A flow that, called with no Prefect server configured, uses its `workspace`'s own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        given = inspect.signature(self.fn).bind_partial(
            *args, **{k: v for k, v in kwargs.items() if k not in ("return_state", "wait_for")}
        )
        with prefect_api(Workspace.find(given.arguments.get("workspace"))):
            return super().__call__(*args, **kwargs)


def _run_name() -> str:
    experiment = flow_run.parameters.get("experiment")
    is_table = isinstance(experiment, dict)
    return str(experiment.get("name", "experiment")) if is_table else Path(str(experiment)).stem


def _run_experiment(
    experiment: str | Path | dict[str, Any],
    *,
    overrides: list[str] | None = None,
    seeds: list[int] | None = None,
    refresh: list[str] | None = None,
    jobs: int = 1,
    workspace: str | Path | None = None,
) -> dict[str, Any]:
    """Run a recipe, an experiment file or a dict of settings. Returns what `--json` prints.

    Args:
        experiment: A recipe's name, a file's path, or the settings themselves.
        overrides: Settings to change, each like `students.bc.lr=3e-4`.
        seeds: In place of the experiment's own.
        refresh: Stages to compute again although they are cached.
        jobs: Stages computed at once.
        workspace: Default: DEMOFLOW_WORKSPACE, else ./.demoflow.
    """
    if not 1 <= jobs <= MOST_JOBS:
        raise InputError(f"jobs must be from 1 to {MOST_JOBS}, not {jobs}.")
    loaded = load_experiment(experiment, overrides or (), seeds)
    check_experiment(loaded)
    execution, home = Execution(loaded, refresh or ()), Workspace.find(workspace)
    home.create()
    with progress_display() as display, runtime(home, display) as here:
        execute([execution], jobs, here)
    if execution.errors:
        raise RunFailed(execution.result(), min(error.exit_status for error in execution.errors))
    return execution.result()


_run_experiment.__name__ = _run_experiment.__qualname__ = "run_experiment"  # its entrypoint
run_experiment = WorkspaceFlow(
    _run_experiment,
    name="demoflow",
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=MOST_JOBS),  # each thread only watches a worker
    persist_result=False,
)
