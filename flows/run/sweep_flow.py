"""The flow that runs a grid of variants of one experiment."""

from collections.abc import Sequence
from typing import Any

from ...artifacts.store.results import read_results
from ...rl_core.base.machine import usable_cores
from ...rl_core.base.redaction import redact
from ...tasks.runtime import open_runtime
from ..compare.entries import experiment_entries
from ..compare.ranking import compare
from ..plan.grid import Variant, load_variants, stage_labels
from ..settings.jobs import MAX_JOBS
from ..terminal.display import progress_display
from .execution import Execution, RunFailed, execute
from .handover import handed_over
from .workspace_flow import WorkspaceFlow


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
    variants: list[Variant] = handed_over() or load_variants(
        experiment, grid, overrides or (), seeds, workspace, refresh or ()
    )
    executions = [
        Execution(variant.graph, variant.choices, labels, grid=grid)
        for variant, labels in zip(variants, stage_labels(variants), strict=True)
    ]
    first, cores = variants[0].graph.experiment, usable_cores()
    name, home, jobs = first.name, first.workspace, jobs or first.jobs or 1
    home.create()
    with progress_display() as display, open_runtime(home, display) as runtime:
        if (fitting := jobs_that_fit(jobs, executions, cores)) < jobs:
            runtime.listener.warning(
                f"Computing {fitting} at once, not {jobs}: more would overfill {cores} cores."
            )
        execute(executions, fitting, runtime)

    runs = [
        {"overrides": redact(list(variant.choices))} | execution.result()
        for variant, execution in zip(variants, executions, strict=True)
    ]
    result: dict[str, Any] = {"name": name, "jobs": fitting, "runs": runs}
    result["comparison"] = compare(experiment_entries(read_results(home, name)), home)
    # Variants that share a stage share its error.
    if errors := {error: title for e in executions for error, title in e.errors.items()}:
        result["errors"] = [f"{title}: {error}" for error, title in errors.items()]
        raise RunFailed(result, min(error.exit_status for error in errors))
    return result


run_sweep = WorkspaceFlow.of(_run_sweep, "demoflow-sweep")
