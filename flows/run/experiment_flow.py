"""The flow: env → expert → demos → students → evaluation → registry."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect.context import FlowRunContext

from ...artifacts.interop.remote.downloads import downloading_once
from ...artifacts.store.workspace import Workspace
from ...tasks.runtime import Listener, open_runtime
from ...tasks.workers.pool import started_early
from ..plan.preflight import check_experiment
from ..servers.prefect_api import is_watched
from ..settings.experiment import load_experiment
from ..settings.jobs import MAX_JOBS, check_jobs
from ..terminal.display import progress_display
from ..terminal.documents import RunDocument
from ..terminal.json_values import valid_json
from .cluster import computing_on
from .execution import Execution, RunFailed, execute
from .receipts import keep_receipt, look_ahead
from .run_page import publish_results
from .run_result import RunResult
from .workspace_flow import WorkspaceFlow


class ExperimentFlow(WorkspaceFlow):
    """With no server that is watched, a run that has a receipt needs no flow."""

    @downloading_once()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        given, result, workers = self.given(args, kwargs), None, 0
        is_plain = not ({"return_state", "wait_for"} & set(kwargs) or FlowRunContext.get())
        home = Workspace.find(given.get("workspace"))
        if is_plain and not given.get("cluster") and not is_watched(home):
            given = self.validate_parameters(given)
            check_jobs(given.get("jobs"))
            source, overrides = given["experiment"], given.get("overrides") or ()
            loaded = load_experiment(source, overrides, given.get("seeds"), home.root)
            check_experiment(loaded)
            workers = 1
            if not given.get("refresh"):
                with progress_display() as display:
                    outlook = look_ahead(loaded, source, overrides, display)
                result, workers = outlook.result, int(outlook.computes)
        if result is None:
            with started_early(workers):
                result = super().__call__(*args, **kwargs)
        return RunResult(valid_json(result)) if isinstance(result, dict) else result


def _run_experiment(
    experiment: str | Path | dict[str, Any],
    *,
    overrides: list[str] | None = None,
    seeds: list[int] | None = None,
    refresh: list[str] | None = None,
    jobs: int | None = None,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> RunDocument:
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
        return run_in_flow(experiment, overrides, seeds, refresh, jobs, display, workspace, cluster)


@downloading_once()
def run_in_flow(
    experiment: str | Path | dict[str, Any],
    overrides: Sequence[str] | None,
    seeds: Sequence[int | str] | None,
    refresh: Sequence[str] | None,
    jobs: int | None,
    listener: Listener,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> RunDocument:
    """Call from inside a flow."""
    check_jobs(jobs)
    loaded = load_experiment(experiment, overrides or (), seeds, workspace)
    check_experiment(loaded)
    home, overrides = loaded.workspace, overrides or ()
    home.create()
    with open_runtime(home, listener) as runtime, computing_on(cluster, runtime, loaded) as places:
        execution = Execution(loaded, refresh or (), overrides=overrides, source=experiment)
        execute([execution], jobs or loaded.jobs or min(places, MAX_JOBS), runtime)
        publish_results([execution], home)
    if execution.errors:
        raise RunFailed(execution.result(), min(error.exit_status for error in execution.errors))
    keep_receipt(execution, experiment, overrides)
    return execution.result()


run_experiment = ExperimentFlow.of(_run_experiment, "demoflow")
