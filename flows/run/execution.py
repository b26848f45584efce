"""Run experiments: their stages, their records, their results and their promotions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...artifacts.store.results import Variant, save_latest, save_seed
from ...artifacts.tracking.registry import model_names_of
from ...artifacts.tracking.runs import Parent
from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.redaction import redact
from ...tasks.runtime import Runtime
from ...tasks.stage import shown_name
from ..compare.promotion import Promoter, champions
from ..plan.forecast import NOT_RUN, reasons_to_run, remember
from ..plan.graph import Graph
from ..settings.outline import upstream
from ..terminal.documents import Champion, Decision, RunDocument
from ..terminal.monitor import ListeningMonitor
from .command_log import command_in_progress
from .naming import label_of
from .recording import MlflowRecords
from .records import (
    estimate_results,
    evaluations,
    input_refs,
    invocation,
    score_result,
    scored_by,
    seed_record,
    stage_result,
    variant_id,
)
from .stage_queue import Node, run_nodes
from .task_progress import tasks_as_one

ABORT_SECONDS = 2.0  # that an interrupted run waits for the record that is being made


class RunFailed(DemoflowError):
    """A stage failed. `result` holds what did finish."""

    def __init__(self, result: Mapping[str, Any], exit_status: int = 1) -> None:
        super().__init__(result, exit_status)
        self.result: Any = result
        self.exit_status = exit_status

    def __str__(self) -> str:
        return "\n".join(self.result["errors"])


class Execution:
    """One experiment, as it runs.

    In a sweep or a study, `choices` are the last of its overrides, which make it a variant, and
    `stage_labels` those that reach each stage. With `until`, it is a trial: that stage and its
    inputs run, and nothing is registered, promoted or kept for `compare`.
    """

    def __init__(
        self,
        graph: Graph,
        choices: Sequence[str] = (),
        stage_labels: Mapping[str, str] | None = None,
        *,
        grid: Sequence[str] = (),
        until: str | None = None,
    ) -> None:
        self.graph, self.experiment = graph, graph.experiment
        self.label, self.is_trial = redact(", ".join(choices)), until is not None
        self.stage_labels: dict[str, str] = redact(dict(stage_labels or {}))
        source, overrides = self.experiment.origin.source, self.experiment.origin.overrides
        self.invocation = invocation(source, overrides[: len(overrides) - len(choices)], grid)
        self.chains = {seed: self._nodes(seed, until) for seed in self.experiment.seeds}
        self.nodes = [node for chain in self.chains.values() for node in chain.values()]
        self.recording = MlflowRecords(
            self.experiment, self.nodes, overrides, models=not self.is_trial
        )
        self.promotions: list[Decision] = []
        self.champions: list[Champion] | None = None  # until MLflow has said
        self._undecided: dict[DemoflowError, str] = {}
        # A sweep or a study explores; it must not change what is served.
        self._contenders = [] if choices else self.experiment.promoted

    @property
    def parent(self) -> Parent | None:
        return self.recording.parent

    @property
    def recorded(self) -> bool:
        """Whether MLflow has everything, once it has run."""
        return self.recording.whole and self.recording.closed and self.champions is not None

    @property
    def errors(self) -> dict[DemoflowError, str]:
        """Each error once, with where it arose, though several seeds may share that stage."""
        errors: dict[DemoflowError, str] = {}
        for node in self.nodes:
            if node.error:
                errors.setdefault(node.error, node.title)
        return errors | self.recording.errors | self._undecided

    def result(self) -> RunDocument:
        experiment, done = self.experiment, [node for node in self.nodes if node.output]
        result: RunDocument = {
            "name": experiment.name,
            "stages": [stage_result(node, experiment) for node in done],
            "scores": [score_result(node, experiment) for node in evaluations(done)],
            "mlflow_run_id": self.parent and self.parent.run_id,
            "mlflow_experiment_id": self.parent and self.parent.experiment_id,
            "overrides": redact(list(experiment.origin.overrides)),
        }
        if not experiment.has_env:
            result["estimates"] = estimate_results(done)
        if self._contenders:
            result["promotions"] = self.promotions
        if self.champions:
            result["champions"] = self.champions
        if self.errors:
            result["errors"] = [f"{title}: {error}" for error, title in self.errors.items()]
        return result

    @property
    def _noted_as(self) -> str:
        """A sweep's variants must not pass for what the experiment itself last ran."""
        return f"{self.experiment.name}/{self.label}" if self.label else self.experiment.name

    def stage_starts(self, node: Node) -> None:
        home, inputs = self.experiment.workspace, input_refs(node)
        node.reasons = reasons_to_run(
            home, self._noted_as, node.seed, node.stage, inputs, node.refresh
        )
        if node.reasons == [NOT_RUN] and self.label:  # a new variant differs from its experiment
            name = self.experiment.name
            node.reasons = reasons_to_run(home, name, node.seed, node.stage, inputs, False)

    def stage_done(self, node: Node, runtime: Runtime) -> None:
        assert node.output
        remember(runtime.workspace, self._noted_as, node.seed, node.stage, node.output)
        runtime.mlflow.backlog.add(partial(self.recording.stage_done, node, runtime))
        if node.stage.kind == "demos" and not node.stage.task:
            chain = node.chain.values()
            datasets = (n for n in chain if n.stage.kind == "demos" and not n.stage.task)
            self.graph.check_datasets({n.stage.name: n.output.path for n in datasets if n.output})

    def save(self, runtime: Runtime) -> Variant:
        """Its seeds' results. Returns its entry among the experiment's latest."""
        experiment, first = self.experiment, self.chains[self.experiment.seeds[0]]
        variant: Variant = {
            "id": variant_id(experiment, [node.stage for node in first.values()]),
            "label": self.label,
            "stage_labels": self.stage_labels,
            "settings": redact(experiment.model_dump(mode="json")),
            "mlflow_run_id": self.parent and self.parent.run_id,
        }
        if self.invocation:
            variant["invocation"] = self.invocation
        for chain in self.chains.values():
            record = seed_record(list(chain.values()), experiment)
            save_seed(runtime.workspace, experiment.name, variant["id"], record)
        return variant

    def promote(self, runtime: Runtime) -> None:
        """Each policy's best seed meets its champion, on other episodes than it was picked by."""
        for name in self._contenders:
            trained = [node for node in self.nodes if node.stage.name == name and node.output]
            scores = {node: score for node in trained if (score := _score(node)) is not None}
            if not scores:  # its stages' errors say why
                continue
            best = max(scores, key=lambda node: scores[node])
            monitor = ListeningMonitor(runtime.listener, f"promote:{name}")
            try:
                self._challenge(best, monitor, runtime)
                monitor.end()
            except DemoflowError as error:
                monitor.end("failed")
                self._undecided[StageError(f"Not decided. {error}")] = monitor.title

    def find_champions(self, runtime: Runtime) -> None:
        names = model_names_of(node.model_uri for node in self.nodes)
        self.champions = runtime.mlflow.track(lambda tracker: champions(tracker.client, names))

    def _nodes(self, seed: int, until: str | None) -> dict[str, Node]:
        experiment, chain = self.experiment, dict[str, Node]()
        wanted = upstream(experiment.outline, until) if until else experiment.outline
        stages = {stage.name: stage for stage in self.graph.seeded(seed) if stage.name in wanted}
        several, outline = len(experiment.seeds) > 1, experiment.outline
        for name, stage in stages.items():
            parts = [self.stage_labels.get(name, self.label)]
            parts += [f"seed {seed}"] if several else []
            suffix = ", ".join(filter(None, parts))
            title = f"{name} ({suffix})" if suffix else name
            scored = stages[stage.inputs.get("policy", name)]  # an evaluation has no seed itself
            label = label_of(name, scored.seed, outline, experiment.origin.overrides)
            chain[name] = Node(stage, seed, title, label, name in self.graph.refreshed, chain)
            if (group := shown_name(name, len(experiment.tasks))) != name:
                chain[name].group_title = f"{group} (seed {seed})" if several else group
        return chain

    def _challenge(self, policy: Node, monitor: ListeningMonitor, runtime: Runtime) -> None:
        assert self.experiment.promotion
        if (uri := policy.model_uri) is None:
            raise StageError("Its model is not in MLflow's registry yet. Run again.")
        score = self.experiment.evaluation.score
        contest = Promoter(runtime.workspace, self.experiment.promotion, monitor, score=score)
        self.promotions.append(runtime.mlflow.retry(lambda _: contest.promote(uri, by_hand=False)))


def _score(policy: Node) -> float | None:
    """None if its evaluation or estimate failed. With neither, all seeds are level."""
    if (evaluation := scored_by(policy)) is None:
        return 0.0
    metrics = evaluation.metrics
    return evaluation.output and metrics.get("mean_score", metrics.get("estimated_return", 0))


def execute(executions: Sequence[Execution], jobs: int, runtime: Runtime) -> None:
    """Call from inside a flow, with variants of one experiment. Their shared stages run once."""
    owners = {node: execution for execution in executions for node in execution.nodes}
    with command_in_progress(runtime) as command, tasks_as_one(runtime, list(owners)):
        try:
            for execution in executions:
                runtime.mlflow.backlog.add(partial(execution.recording.begin, runtime, command))
            for node in run_nodes(list(owners), jobs, runtime, lambda n: owners[n].stage_starts(n)):
                owners[node].stage_done(node, runtime)
            _save(executions, runtime)  # first, as waiting for MLflow may be interrupted
            runtime.mlflow.backlog.catch_up()
            for execution in executions:
                execution.recording.complete(runtime)
            _save(executions, runtime)
            for execution in executions:
                execution.promote(runtime)
                execution.find_champions(runtime)
        except BaseException as error:
            runtime.workers.stop()
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            if runtime.mlflow.backlog.drop(ABORT_SECONDS):  # else the next command closes its runs
                for execution in executions:
                    execution.recording.abort(runtime, status)
            raise
        for execution in executions:
            execution.recording.end(runtime, "FAILED" if execution.errors else "FINISHED")


def _save(executions: Sequence[Execution], runtime: Runtime) -> None:
    if latest := [execution.save(runtime) for execution in executions if not execution.is_trial]:
        save_latest(runtime.workspace, executions[0].experiment.name, latest)


def raise_if_failed(executions: Sequence[Execution], result: Mapping[str, Any]) -> None:
    # Variants that share a stage share its error.
    if errors := {error: title for each in executions for error, title in each.errors.items()}:
        lines = [f"{title}: {error}" for error, title in errors.items()]
        raise RunFailed({**result, "errors": lines}, min(error.exit_status for error in errors))
