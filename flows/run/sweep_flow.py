"""The flow that runs a grid of variants of one experiment."""

from collections.abc import Sequence
from typing import Any

from ...artifacts.store.results import read_results
from ...rl_core.base.machine import usable_cores
from ...rl_core.base.redaction import redact
from ..compare.entries import experiment_entries
from ..compare.ranking import compare
from ..plan.grid import Variant, load_variants, stage_labels
from ..settings.jobs import MAX_JOBS
from ..terminal.display import progress_display
from .execution import Execution, execute, raise_if_failed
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
    variants: list[Variant] = already_resolved() or load_variants(
        experiment, grid, overrides or (), seeds, workspace, refresh or ()
    )
    executions = [
        Execution(variant.graph, variant.choices, labels, grid=grid)
        for variant, labels in zip(variants, stage_labels(variants), strict=True)
    ]
    graph, cores = variants[0].graph, usable_cores()
    with progress_display() as display, open_run(graph, display, jobs) as (runtime, jobs):
        if (fitting := jobs_that_fit(jobs, executions, cores)) < jobs:
            display.warning(f"Computing {fitting} at once, not {jobs}, to fit {cores} cores.")
        execute(executions, fitting, runtime)

    runs = [
        {"overrides": redact(list(variant.choices))} | execution.result()
        for variant, execution in zip(variants, executions, strict=True)
    ]
    name, home = graph.experiment.name, graph.experiment.workspace
    comparison = compare(experiment_entries(read_results(home, name)), home)
    result = {"name": name, "jobs": fitting, "runs": runs, "comparison": comparison}
    raise_if_failed(executions, result)
    return result


run_sweep = WorkspaceFlow.of(_run_sweep, "demoflow-sweep")
