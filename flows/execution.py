"""Carry experiments out: their MLflow runs, their stages, their models and their results."""

from collections.abc import Sequence
from typing import Any

from ..artifacts.files import read_json
from ..artifacts.registry import Candidate, register
from ..artifacts.tracking import Parent, Tracker
from ..rl_core.errors import DemoflowError
from ..tasks.runtime import Runtime
from .chain import build_chain, stages_to_refresh
from .command_log import Command, command_in_progress
from .experiment import Experiment
from .plan import remember
from .scheduler import Node, run_nodes


class RunFailed(DemoflowError):
    """A stage failed. `result` holds what did finish."""

    def __init__(self, result: dict[str, Any], exit_status: int = 1) -> None:
        super().__init__(result, exit_status)
        self.result, self.exit_status = result, exit_status

    def __str__(self) -> str:
        return "\n".join(self.result["errors"])


class Execution:
    """One experiment, as it runs."""

    def __init__(self, experiment: Experiment, refresh: Sequence[str], label: str = "") -> None:
        self.experiment, self.label = experiment, label
        self.parent: Parent | None = None
        self.nodes: list[Node] = []
        self.model_uris: dict[Node, str | None] = {}  # by the node that made the policy
        for seed in experiment.seeds:
            stages, chain = build_chain(experiment, seed), dict[str, Node]()
            refreshed = stages_to_refresh(stages, refresh)
            suffix = ", ".join(filter(None, [label, f"seed {seed}" * (len(experiment.seeds) > 1)]))
            for stage in stages:
                title = f"{stage.name} ({suffix})" if suffix else stage.name
                chain[stage.name] = Node(stage, seed, title, None, stage.name in refreshed, chain)
            self.nodes += chain.values()

    def begin(self, here: Runtime, command: Command) -> None:
        experiment, tags = self.experiment, {"prefect.flow_run_id": command.flow_run_id}
        settings = experiment.model_dump(mode="json")
        self.parent = here.track(
            lambda t: t.start_parent(experiment.name, settings, command.id, tags)
        )
        for node in self.nodes:
            node.parent = self.parent

    def stage_done(self, node: Node, here: Runtime) -> None:
        assert node.output
        remember(here.workspace, self.experiment.name, node.seed, node.stage.name, node.output)
        # A policy is registered with its default score, or at once if there is no env to score in.
        if node.stage.details.get("protocol") == "default" and "policy" in node.inputs:
            policy = node.inputs["policy"]
            self.model_uris[policy] = here.track(lambda t: self._register(t, policy, node))
        elif node.stage.kind == "student" and self.experiment.env is None:
            self.model_uris[node] = here.track(lambda t: self._register(t, node, None))

    def end(self, here: Runtime, status: str) -> None:
        def close(tracker: Tracker) -> None:
            if self.parent:
                returns: dict[str, list[float]] = {}
                for score in self.result()["scores"]:
                    name = f"{score['policy']}.{score['protocol']}".removesuffix(".default")
                    returns.setdefault(name, []).append(score["mean_return"])
                means = {f"{name}.mean_return": sum(v) / len(v) for name, v in returns.items()}
                tracker.log_metrics(self.parent.run_id, means)
                tracker.client.set_terminated(self.parent.run_id, status)

        here.track(close)

    @property
    def errors(self) -> dict[DemoflowError, Node]:
        """Each error once, though several seeds may share the stage that raised it."""
        return {node.error: node for node in reversed(self.nodes) if node.error}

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
        errors = [f"{node.title}: {error}" for error, node in reversed(self.errors.items())]
        return result | ({"errors": errors} if errors else {})

    def _register(self, tracker: Tracker, policy: Node, evaluation: Node | None) -> str | None:
        assert policy.output
        if policy.run_id is None:
            return None
        lineage = {"algo": policy.stage.params["algo"], "seed": str(policy.stage.seed)}
        for name, tag in (("demos", "dataset"), ("expert", "expert")):
            source = policy.chain.get(name)
            if policy.stage.kind == "student" and source and source.output:
                lineage[f"{tag}_digest"] = source.output.ref.digest
                lineage[f"{tag}_run_id"] = str(source.run_id)
        candidate = Candidate(
            name=policy.stage.name,
            policy=policy.output,
            run_id=policy.run_id,
            params=policy.stage.params,
            lineage=lineage,
            acting=policy.stage.details.get("acting", {}),
            evaluation=evaluation and evaluation.output,
        )
        return register(tracker, self.experiment.name, candidate)


def execute(executions: Sequence[Execution], jobs: int, here: Runtime) -> None:
    """Call from inside a flow. Stages that the experiments share run once."""
    owners = {node: execution for execution in executions for node in execution.nodes}
    with command_in_progress(here) as command:
        try:
            for execution in executions:
                execution.begin(here, command)
            run_nodes(list(owners), jobs, here, lambda node: owners[node].stage_done(node, here))
        except BaseException as error:
            here.workers.stop()
            for execution in executions:
                execution.end(here, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        for execution in executions:
            execution.end(here, "FAILED" if execution.errors else "FINISHED")
