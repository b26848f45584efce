"""The flow that runs a grid of variants of one experiment."""

from collections.abc import Sequence
from typing import Any, cast

from prefect.client.schemas.objects import State

from ...artifacts.store.results import read_results
from ...rl_core.base.machine import usable_cores
from ...rl_core.base.redaction import redact
from ...tasks.follower import warn
from ...tasks.runtime import Listener
from ..compare.comparison_tables import describe_sweep
from ..compare.entries import experiment_entries
from ..compare.ranking import compare
from ..plan.grid import Variant, load_variants, stage_labels
from ..settings.jobs import MAX_JOBS
from ..terminal.display import progress_display
from .execution import Execution, execute
from .run_page import conclude_run
from .workspace_flow import WorkspaceFlow, already_resolved, open_run


def jobs_that_fit(jobs: int, executions: Sequence[Execution], cores: int) -> int:
    threads = max(node.stage.runtime["threads"] for e in executions for node in e.nodes)
    return max(1, min(jobs, cores // threads, MAX_JOBS))


def _run_sweep(
    experiment: str,
    grid: list[str],
    *,
    overrides: list[str] | None = None,
    seeds: list[int] | None = None,
    refresh: list[str] | None = None,
    jobs: int | None = None,
    workspace: str | None = None,
) -> dict[str, Any]:
    """Run every combination of `grid`, whose entries are like `students.bc.lr=1e-3,3e-4`."""
    with progress_display() as display:
        asked = experiment, grid, overrides, seeds, refresh, jobs
        return cast(dict[str, Any], sweep_in_flow(*asked, display, workspace))


def sweep_in_flow(
    experiment: str,
    grid: Sequence[str],
    overrides: Sequence[str] | None,
    seeds: Sequence[int | str] | None,
    refresh: Sequence[str] | None,
    jobs: int | None,
    listener: Listener,
    workspace: str | None = None,
) -> State:
    """Call from inside a flow. Prefect gives that flow's caller the document in this state."""
    variants: list[Variant] = already_resolved() or load_variants(
        experiment, grid, overrides or (), seeds, workspace, refresh or ()
    )
    executions = [
        Execution(variant.graph, variant.choices, labels, grid=grid)
        for variant, labels in zip(variants, stage_labels(variants), strict=True)
    ]
    graph, cores = variants[0].graph, usable_cores()
    name, home = graph.experiment.name, graph.experiment.workspace
    with open_run(graph, listener, jobs) as (runtime, jobs):
        if (fitting := jobs_that_fit(jobs, executions, cores)) < jobs:
            warn(runtime, f"Computing {fitting} at once, not {jobs}, to fit {cores} cores.")
        execute(executions, fitting, runtime)
        result = {
            "name": name,
            "jobs": fitting,
            "overrides": redact(list(overrides or ())),
            "runs": [
                execution.result() | {"overrides": redact(list(variant.choices))}
                for variant, execution in zip(variants, executions, strict=True)
            ],
            "comparison": compare(experiment_entries(read_results(home, name)), home),
        }
        return conclude_run(executions, result, describe_sweep(result), runtime)


run_sweep = WorkspaceFlow.of(_run_sweep, "demoflow-sweep")
