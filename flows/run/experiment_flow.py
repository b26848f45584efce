"""The flow that runs an experiment's graph."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext

from ...artifacts.interop.remote.downloads import downloading_once
from ...tasks.runtime import Listener
from ..plan.graph import Graph, load_graph
from ..settings.jobs import check_jobs
from ..terminal.display import progress_display
from ..terminal.documents import RunDocument
from ..terminal.json_values import valid_json
from ..terminal.run_description import describe_run
from .cluster import assuming_gpu
from .execution import Execution, execute
from .receipts import keep_receipt
from .run_page import conclude_run
from .run_result import RunResult
from .startup import run_function
from .workspace_flow import WorkspaceFlow, already_resolved, open_run


class ExperimentFlow(WorkspaceFlow):
    """A plain call from Python resolves the experiment before any server starts."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        given = self.given(args, kwargs)
        for_prefect = {"return_state", "wait_for"} & set(kwargs) or FlowRunContext.get()
        if for_prefect or given.get("cluster"):
            result = super().__call__(*args, **kwargs)
        else:
            graph = _resolve(**self.validate_parameters(given))
            result = run_function(graph, partial(self.call_resolved, graph, *args, **kwargs))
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
        asked = experiment, overrides, seeds, refresh, jobs
        return cast(RunDocument, run_in_flow(*asked, display, workspace, cluster))


def run_in_flow(
    experiment: str | Path | dict[str, Any],
    overrides: Sequence[str] | None,
    seeds: Sequence[int | str] | None,
    refresh: Sequence[str] | None,
    jobs: int | None,
    listener: Listener,
    workspace: str | Path | None = None,
    cluster: str | None = None,
) -> State:
    """Call from inside a flow. Prefect gives that flow's caller the document in this state."""
    graph: Graph = already_resolved() or _resolve(
        experiment, overrides, seeds, refresh, jobs, workspace, cluster
    )
    with open_run(graph, listener, jobs, cluster) as (runtime, jobs):
        execution = Execution(graph.for_present_hardware() if cluster else graph)
        execute([execution], jobs, runtime)
        result = execution.result()
        state = conclude_run([execution], result, describe_run(result), runtime)
    keep_receipt(execution)
    return state


@downloading_once()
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
