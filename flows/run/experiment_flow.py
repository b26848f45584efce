"""The flow that runs an experiment's graph."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect.context import FlowRunContext

from ...artifacts.interop.remote.downloads import downloading_once
from ...tasks.runtime import Listener, open_runtime
from ..plan.graph import Graph, load_graph
from ..settings.jobs import MAX_JOBS, check_jobs
from ..terminal.display import progress_display
from ..terminal.documents import RunDocument
from ..terminal.json_values import valid_json
from .cluster import assuming_gpu, computing_on
from .execution import Execution, RunFailed, execute
from .handover import handed_over, handing_over
from .receipts import keep_receipt
from .run_page import publish_results
from .run_result import RunResult
from .startup import run_function
from .workspace_flow import WorkspaceFlow


class ExperimentFlow(WorkspaceFlow):
    """A plain call from Python resolves the experiment before any server starts."""

    @downloading_once()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        given, flow = self.given(args, kwargs), partial(super().__call__, *args, **kwargs)
        is_plain = not ({"return_state", "wait_for"} & set(kwargs) or FlowRunContext.get())
        if is_plain and not (handed_over() or given.get("cluster")):
            graph = _resolve(**self.validate_parameters(given))
            with handing_over(graph):
                result = run_function(graph, flow)
        else:
            result = flow()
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
    graph: Graph = handed_over() or _resolve(
        experiment, overrides, seeds, refresh, jobs, workspace, cluster
    )
    home = graph.experiment.workspace
    home.create()
    with open_runtime(home, listener) as runtime, computing_on(cluster, runtime, graph) as places:
        execution = Execution(graph.for_present_hardware() if cluster else graph)
        execute([execution], jobs or graph.experiment.jobs or min(places, MAX_JOBS), runtime)
        publish_results([execution], home)
    if execution.errors:
        raise RunFailed(execution.result(), min(error.exit_status for error in execution.errors))
    keep_receipt(execution)
    return execution.result()


def _resolve(
    experiment: str | Path | dict[str, Any],
    overrides: Sequence[str] | None = None,
    seeds: Sequence[int | str] | None = None,
    refresh: Sequence[str] | None = None,
    jobs: int | None = None,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> Graph:
    check_jobs(jobs)
    with assuming_gpu(cluster):
        return load_graph(experiment, overrides or (), seeds, workspace, refresh or ())


run_experiment = ExperimentFlow.of(_run_experiment, "demoflow")
