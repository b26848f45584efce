"""The flow that searches for a policy's best settings.

Trials run in batches of a fixed size, so `jobs` changes no result. A study keeps no state of its
own: run again, it makes the same suggestions, and finds their stages in the cache.
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, cast

from prefect import get_run_logger
from prefect.client.schemas.objects import State

from ...rl_core.base.errors import InputError
from ...rl_core.base.redaction import redact
from ...rl_core.estimation.config import MAX_OOD_SHARE
from ...tasks.follower import warn
from ...tasks.runtime import Listener, Runtime
from ..plan.search import Search
from ..plan.study import Study, as_overrides, load_study
from ..settings.documents import setting_value
from ..settings.experiment import load_experiment
from ..settings.tuning import check_tuning
from ..terminal.display import progress_display
from ..terminal.run_description import describe_tuning
from .cluster import assuming_gpu
from .execution import Execution, RunFailed, execute
from .run_page import conclude_run
from .workspace_flow import WorkspaceFlow, already_resolved, open_run


@dataclass
class Trial:
    number: int
    params: Mapping[str, str]  # as `--set` takes them
    score: float | None = None
    error: str | None = None
    cached: bool = False
    mlflow_run_id: str | None = None

    def as_json(self) -> dict[str, Any]:
        values = {key: setting_value(text) for key, text in self.params.items()}
        return asdict(self) | {"params": redact(values)}


def _run_tuning(
    experiment: str,
    params: list[str],
    trials: int,
    *,
    policy: str | None = None,
    batch: int = 4,
    sampler: str = "tpe",
    search_seed: int = 0,
    overrides: list[str] | None = None,
    seeds: list[int] | None = None,
    jobs: int | None = None,
    workspace: str | None = None,
    cluster: str | None = None,
) -> dict[str, Any]:
    """Search `params`, whose entries are like `students.bc.lr=log:1e-4:1e-2`."""
    with progress_display() as display:
        asked = experiment, params, trials, policy, batch, sampler, search_seed, overrides, seeds
        return cast(dict[str, Any], tune_in_flow(*asked, jobs, display, workspace, cluster))


def tune_in_flow(
    experiment: str,
    params: Sequence[str],
    trials: int,
    policy: str | None,
    batch: int,
    sampler: str,
    search_seed: int,
    overrides: Sequence[str] | None,
    seeds: Sequence[int | str] | None,
    jobs: int | None,
    listener: Listener,
    workspace: str | None = None,
    cluster: str | None = None,
) -> State:
    """Call from inside a flow. Prefect gives that flow's caller the document in this state."""
    check_tuning(trials, batch, search_seed)
    with assuming_gpu(cluster):
        study: Study = already_resolved() or load_study(
            params, policy, experiment, overrides or (), seeds, workspace
        )
    search, base = Search(study.params, search_seed, sampler), study.graph.experiment
    own_seeds = load_experiment(experiment, overrides or (), None, workspace).seeds
    chosen = [] if base.seeds == own_seeds else ["--seeds", ",".join(map(str, base.seeds))]
    command = shlex.join(["demoflow", "run", experiment, *chosen])  # before the best's overrides
    with open_run(study.graph, listener, jobs, cluster) as (runtime, jobs):
        if jobs > (most := batch * len(base.seeds)):
            warn(runtime, f"Only {most} trainings run at once. Raise --batch to use {jobs}.")
        done: list[Trial] = []
        errors: list[str] = []
        while len(done) < trials and not errors:
            asked = [Trial(*search.ask()) for _ in range(min(batch, trials - len(done)))]
            errors = _run_batch(study, asked, jobs, runtime)
            for trial in asked:
                search.tell(trial.number, trial.score)
            done += asked
        scored = [trial for trial in done if trial.score is not None]
        best = max(scored, key=lambda trial: trial.score or 0.0, default=None)  # first of equals
        result: dict[str, Any] = {
            "name": base.name,
            "policy": study.policy,
            "score_name": base.evaluation.score,
            "judged_by": "validation" if base.has_env else "estimated",
            "trials": [trial.as_json() for trial in done],
            "best": None,
            "command": command,
        }
        if errors or best is None:
            errors = errors or [f"Every trial failed. The first: {done[0].error}"]
            raise RunFailed(result | {"errors": errors})
        # The whole experiment, as `run` would with the winner's settings, but with no promotion.
        winner = _execution(study, best, until=None)
        execute([winner], jobs, runtime)
        changes = redact(list(winner.experiment.origin.overrides))
        line = shlex.join(word for change in changes for word in ("--set", change))
        result["best"] = best.as_json() | {"overrides": changes, "set": line}
        result["run"] = winner.result()
        return conclude_run([winner], result, describe_tuning(result, result["command"]), runtime)


def _run_batch(study: Study, trials: Sequence[Trial], jobs: int, runtime: Runtime) -> list[str]:
    """Score them. Gives the errors of stages that all trials share, which end the study."""
    executions: dict[int, Execution] = {}
    for trial in trials:
        try:
            executions[trial.number] = _execution(study, trial, until=study.scored_stage)
        except InputError as error:  # values that are each allowed, but not together
            trial.error = str(error)
    if executions:
        execute(list(executions.values()), jobs, runtime)
    for trial in trials:
        if execution := executions.get(trial.number):
            _read_score(trial, execution, study.scored_stage)
        outcome = trial.error or f"{trial.score:.4g}"
        said = redact(f"trial {trial.number} ({', '.join(as_overrides(trial.params))})")
        runtime.listener.ended(said, outcome)
        get_run_logger().info("%s: %s", said, outcome)
    shared = {
        f"{node.title}: {node.error}": None
        for execution in executions.values()
        for node in execution.nodes
        if node.error and node.stage.name not in study.tuned_stages
    }
    return list(shared)


def _execution(study: Study, trial: Trial, until: str | None) -> Execution:
    graph, choices = study.trial(trial.params), as_overrides(trial.params)
    labels = dict.fromkeys(graph.experiment.outline, "")
    labels |= dict.fromkeys(study.tuned_stages, ", ".join(choices))
    return Execution(graph, choices, labels, until=until)


def _read_score(trial: Trial, execution: Execution, stage: str) -> None:
    """The mean over seeds, of the kept weights' validation score or estimate."""
    nodes = [node for node in execution.nodes if node.stage.name == stage]
    trial.mlflow_run_id = execution.parent and execution.parent.run_id
    trial.cached = all(node.cached for node in nodes)
    if errors := [node.error for node in execution.nodes if node.error]:
        trial.error = str(errors[0])
        return
    metrics = [node.metrics for node in nodes]
    scores = [each.get("validation_score", each.get("estimated_return")) for each in metrics]
    finite = [score for score in scores if score is not None and math.isfinite(score)]
    if any(each.get("straying", 0) > MAX_OOD_SHARE for each in metrics):
        trial.error = "Too many of its steps are out of the logs' distribution for an estimate."
    elif len(finite) == len(scores):
        trial.score = fmean(finite)
    else:
        trial.error = "It has no validation score, and no estimate: that needs logged rewards."


run_tuning = WorkspaceFlow.of(_run_tuning, "demoflow-tune")
