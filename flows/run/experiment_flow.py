"""The flow: env → expert → demos → students → evaluation → registry."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ...artifacts.store.workspace import Workspace
from ...tasks.runtime import Listener, open_runtime
from ..plan.preflight import check_experiment
from ..servers.prefect_api import prefect_api
from ..settings.experiment import load_experiment
from ..settings.jobs import MAX_JOBS, check_jobs
from ..terminal.display import progress_display
from .cluster import computing_on
from .execution import Execution, RunFailed, execute
from .run_page import publish_results

TASK_RUNNER: Any = ThreadPoolTaskRunner(max_workers=MAX_JOBS)  # a thread only watches a worker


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
    jobs: int | None = None,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> dict[str, Any]:
    """Run a recipe, an experiment file or a dict of settings. Returns what `--json` prints.

    Args:
        experiment: A recipe's name, a file's path, or the settings themselves.
        overrides: Settings to change, each like `students.bc.lr=3e-4`.
        seeds: In place of the experiment's own.
        refresh: Stages to compute again although they are cached.
        jobs: Stages computed at once, in place of the experiment's `jobs`.
        workspace: Default: DEMOFLOW_WORKSPACE, else ./.demoflow.
        cluster: The address of a Dask scheduler to compute on.
    """
    with progress_display() as display:
        return carry_out(experiment, overrides, seeds, refresh, jobs, display, workspace, cluster)


def carry_out(
    experiment: str | Path | dict[str, Any],
    overrides: Sequence[str] | None,
    seeds: Sequence[int | str] | None,
    refresh: Sequence[str] | None,
    jobs: int | None,
    listener: Listener,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> dict[str, Any]:
    """Call from inside a flow."""
    check_jobs(jobs)
    loaded = load_experiment(experiment, overrides or (), seeds, workspace)
    check_experiment(loaded)
    execution, home = Execution(loaded, refresh or ()), Workspace.find(workspace)
    home.create()
    with open_runtime(home, listener) as runtime, computing_on(cluster, runtime) as places:
        execute([execution], jobs or loaded.jobs or min(places, MAX_JOBS), runtime)
        publish_results([execution], home)
    if execution.errors:
        raise RunFailed(execution.result(), min(error.exit_status for error in execution.errors))
    return execution.result()


_run_experiment.__name__ = _run_experiment.__qualname__ = "run_experiment"  # its entrypoint
run_experiment = WorkspaceFlow(
    _run_experiment,
    name="demoflow",
    flow_run_name=_run_name,
    task_runner=TASK_RUNNER,
    persist_result=False,
)
