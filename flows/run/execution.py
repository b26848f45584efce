"""Carry experiments out: their MLflow runs, their stages, their models and their results."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...artifacts.store.files import read_json
from ...artifacts.store.results import save_latest, save_seed
from ...artifacts.tracking.registry import Candidate, register
from ...artifacts.tracking.runs import Parent, Tracker
from ...rl_core.base.comparison import normalized
from ...rl_core.base.errors import DemoflowError, InputError, suggest
from ...tasks.runtime import Runtime
from ..compare.promotion import Contest
from ..plan.chain import build_chain, stages_to_refresh
from ..plan.forecast import remember
from ..settings.experiment import Experiment
from ..terminal.playing import ListeningMonitor
from .command_log import Command, command_in_progress
from .records import baselines, score_record, seed_record, variant_id
from .stage_queue import Node, run_nodes


class RunFailed(DemoflowError):
    """A stage failed. `result` holds what did finish."""

    def __init__(self, result: dict[str, Any], exit_status: int = 1) -> None:
        super().__init__(result, exit_status)
        self.result, self.exit_status = result, exit_status

    def __str__(self) -> str:
        return "\n".join(self.result["errors"])


class Execution:
    """One experiment, as it runs.

    In a sweep, `label` names the variant, and `stage_labels` the part of it that each stage feels.
    """

    def __init__(
        self,
        experiment: Experiment,
        refresh: Sequence[str],
        label: str = "",
        stage_labels: Mapping[str, str] | None = None,
    ) -> None:
        self.experiment, self.label, self.stage_labels = experiment, label, stage_labels or {}
        self.parent: Parent | None = None
        self.chains: dict[int, dict[str, Node]] = {}
        self.model_uris: dict[Node, str | None] = {}  # by the node that made the policy
        self.promotions: list[dict[str, Any]] = []
        self._promotion_errors: dict[DemoflowError, str] = {}
        for seed in experiment.seeds:
            stages, chain = build_chain(experiment, seed), self.chains.setdefault(seed, {})
            refreshed = stages_to_refresh(stages, refresh)
            for stage in stages:
                parts = [self.stage_labels.get(stage.name, label)]
                parts += [f"seed {seed}"] if len(experiment.seeds) > 1 else []
                suffix = ", ".join(filter(None, parts))
                title = f"{stage.name} ({suffix})" if suffix else stage.name
                chain[stage.name] = Node(stage, seed, title, None, stage.name in refreshed, chain)
        self.nodes = [node for chain in self.chains.values() for node in chain.values()]
        self._contenders = self._policies_to_promote()

    def begin(self, runtime: Runtime, command: Command) -> None:
        experiment, tags = self.experiment, {"prefect.flow_run_id": command.flow_run_id}
        settings = experiment.model_dump(mode="json")
        self.parent = runtime.track(
            lambda t: t.start_parent(experiment.name, settings, command.id, tags, self.label)
        )
        for node in self.nodes:
            node.parent = self.parent

    def stage_done(self, node: Node, runtime: Runtime) -> None:
        assert node.output
        # A sweep's variants must not pass for what the experiment itself last ran.
        name = f"{self.experiment.name}/{self.label}" if self.label else self.experiment.name
        remember(runtime.workspace, name, node.seed, node.stage.name, node.output)
        self._register_ready(node.chain, runtime, wait=True)

    def conclude(self, runtime: Runtime) -> dict[str, Any]:
        """Once no stage is left to run. Returns this variant's entry in the workspace's results."""
        experiment = self.experiment
        first = self.chains[experiment.seeds[0]]
        variant = variant_id(experiment, [node.stage for node in first.values()])
        for seed, chain in self.chains.items():
            self._register_ready(chain, runtime, wait=False)
            record = seed_record(list(chain.values()), self.model_uris)
            save_seed(runtime.workspace, experiment.name, variant, seed, record)
        return {
            "id": variant,
            "label": self.label,
            "stage_labels": dict(self.stage_labels),
            "settings": experiment.model_dump(mode="json"),
            "mlflow_run_id": self.parent and self.parent.run_id,
        }

    def promote(self, runtime: Runtime) -> None:
        """Each policy's best seed meets its champion, on other episodes than it was picked by."""
        for name in self._contenders:
            nodes = [n for n in self.nodes if n.stage.name == name and self.model_uris.get(n)]
            if nodes:
                uri, title = str(self.model_uris[max(nodes, key=_mean_return)]), f"promote:{name}"
                runtime.track(lambda _, uri=uri, title=title: self._challenge(uri, title, runtime))

    def end(self, runtime: Runtime, status: str) -> None:
        def close(tracker: Tracker) -> None:
            if self.parent:
                returns: dict[str, list[float]] = {}
                for score in self.result()["scores"]:
                    name = f"{score['policy']}.{score['protocol']}".removesuffix(".default")
                    returns.setdefault(name, []).append(score["mean_return"])
                means = {f"{name}.mean_return": sum(v) / len(v) for name, v in returns.items()}
                tracker.log_metrics(self.parent.run_id, means)
                tracker.client.set_terminated(self.parent.run_id, status)

        runtime.track(close)

    @property
    def errors(self) -> dict[DemoflowError, str]:
        """Each error once, with where it arose, though several seeds may share that stage."""
        errors: dict[DemoflowError, str] = {}
        for node in self.nodes:
            if node.error:
                errors.setdefault(node.error, node.title)
        return errors | self._promotion_errors

    def result(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        stages, scores = [], []
        for node in self.nodes:
            if (output := node.output) is None:
                continue
            stages.append(
                {
                    "name": node.stage.name,
                    "kind": node.stage.kind,
                    "seed": node.seed,
                    "cached": node.cached,
                    "seconds": round(node.seconds, 3),
                    "path": str(output.path),
                    "digest": output.ref.digest,
                    "mlflow_run_id": node.run_id,
                    "metrics": output.metrics,
                }
                | ({"model_uri": self.model_uris[node]} if node in self.model_uris else {})
            )
            if node.stage.kind == "evaluation":
                details, policy = node.stage.details, node.inputs.get("policy")
                about = {"policy": details["policy"], "seed": node.seed}
                uri = self.model_uris.get(policy) if policy else None
                where = {"protocol": details["protocol"], "model_uri": uri}
                scores.append(about | read_json(output.path / "score.json") | where)
        result = {"name": self.experiment.name, "stages": stages, "scores": scores}
        result["mlflow_run_id"] = self.parent and self.parent.run_id
        if self._contenders:
            result["promotions"] = self.promotions
        errors = [f"{title}: {error}" for error, title in self.errors.items()]
        return result | ({"errors": errors} if errors else {})

    def _register_ready(self, chain: Mapping[str, Node], runtime: Runtime, wait: bool) -> None:
        """A policy is registered with its default score, or at once if there is no env to score in.

        The score is normalised by the random policy's and the expert's, which are worth a `wait`.
        """
        for node in chain.values():
            if node.stage.details.get("protocol") == "default" and "policy" in node.inputs:
                policy, scored = node.inputs["policy"], node
                if wait and not all(other.output for other in baselines(node).values()):
                    continue
            elif node.stage.kind == "student" and self.experiment.env is None:
                policy, scored = node, None
            else:
                continue
            if node.output and policy not in self.model_uris:
                candidate, name = _candidate(policy, scored), self.experiment.name
                self.model_uris[policy] = candidate and runtime.track(
                    lambda tracker, c=candidate, name=name: register(tracker, name, c)
                )

    def _policies_to_promote(self) -> list[str]:
        if (config := self.experiment.promotion) is None:
            return []
        known = {n.stage.name: None for n in self.nodes if n.stage.kind in ("expert", "student")}
        for name in config.policies or ():
            if name not in known:
                hint = suggest(name, known)
                raise InputError(f"promotion.policies: there is no policy '{name}'. {hint}")
        if self.label:  # a sweep explores; it must not change what is served
            return []
        return list(dict.fromkeys(config.policies or self.experiment.students or known))

    def _challenge(self, uri: str, title: str, runtime: Runtime) -> None:
        assert self.experiment.promotion
        monitor = ListeningMonitor(runtime.listener, title)
        contest = Contest(runtime.workspace, self.experiment.promotion, monitor)
        try:
            self.promotions.append(contest.promote(uri, by_hand=False))
        except DemoflowError as error:
            self._promotion_errors[error] = title
        finally:
            monitor.end("failed" if title in self._promotion_errors.values() else "done")


def _mean_return(policy: Node) -> float:
    evaluation = policy.chain.get(f"evaluate:{policy.stage.name}")
    return evaluation.output.metrics["mean_return"] if evaluation and evaluation.output else 0.0


def _candidate(policy: Node, evaluation: Node | None) -> Candidate | None:
    """None if the policy has no MLflow run."""
    assert policy.output
    if policy.run_id is None:
        return None
    params, metrics, score = policy.stage.params, {}, None
    lineage = {"algo": params["algo"], "seed": str(policy.stage.seed)}
    for name, tag in (("demos", "dataset"), ("expert", "expert")):
        source = policy.chain.get(name)
        if policy.stage.kind == "student" and source and source.output:
            lineage[f"{tag}_digest"] = source.output.ref.digest
            lineage[f"{tag}_run_id"] = str(source.run_id)
            params = params | {name: source.stage.settings.get(name, {})}
    if evaluation and evaluation.output:
        score = score_record(evaluation)
        ends = score.get("random_return"), score.get("expert_return")
        metrics = evaluation.output.metrics | {
            "normalized_score": normalized(score["mean_return"], *ends)
        }
    acting = policy.stage.details.get("acting", {})
    return Candidate(
        policy.stage.name, policy.output, policy.run_id, params, lineage, acting, score, metrics
    )


def execute(executions: Sequence[Execution], jobs: int, runtime: Runtime) -> None:
    """Call from inside a flow. Stages that the experiments share run once."""
    owners = {node: execution for execution in executions for node in execution.nodes}
    with command_in_progress(runtime) as command:
        try:
            for execution in executions:
                execution.begin(runtime, command)
            run_nodes(
                list(owners), jobs, runtime, lambda node: owners[node].stage_done(node, runtime)
            )
            variants: dict[str, list[dict[str, Any]]] = {}
            for execution in executions:
                variants.setdefault(execution.experiment.name, []).append(
                    execution.conclude(runtime)
                )
            for name, latest in variants.items():
                save_latest(runtime.workspace, name, latest)
            for execution in executions:
                execution.promote(runtime)
        except BaseException as error:
            runtime.workers.stop()
            for execution in executions:
                execution.end(runtime, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        for execution in executions:
            execution.end(runtime, "FAILED" if execution.errors else "FINISHED")
