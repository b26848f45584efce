"""One experiment's records in MLflow: its parent run, its stages' runs and its models."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from ...artifacts.tracking.failures import Outage
from ...artifacts.tracking.registering import Candidate, register, version_link
from ...artifacts.tracking.runs import Parent, StageRecord, Tracker
from ...artifacts.tracking.text import markdown_text
from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.redaction import redact
from ...tasks.runtime import Runtime
from ..settings.experiment import Experiment
from ..terminal.tables import estimate_words, number, score_words
from .command_log import Command
from .naming import run_name, stage_label
from .records import baselines, estimate_record, normalized_score, score_record
from .stage_queue import Node

MAX_LINKS = 12  # of each sort, in a parent's description


class Recording:
    """Each record is tried as soon as its stage ends, and those that are missing again at the end.

    It leaves `parent`, `run_id` and `model_uri` on the nodes.
    """

    def __init__(
        self, experiment: Experiment, nodes: Sequence[Node], overrides: Sequence[str], models: bool
    ) -> None:
        self.models = models  # whether its policies are registered
        self.experiment, self.nodes, self.overrides = experiment, nodes, overrides
        self.parent: Parent | None = None
        self.errors: dict[DemoflowError, str] = {}  # each with what it kept from being recorded
        self.closed = False
        self._command: Command | None = None

    def begin(self, runtime: Runtime, command: Command) -> None:
        self._command = command
        runtime.mlflow.track(self._open_parent)

    def stage_done(self, node: Node, runtime: Runtime) -> None:
        """A score is normalised by the baselines', so a model waits for them."""
        track = runtime.mlflow.track
        if self.parent or track(self._open_parent):
            track(partial(self._record_stage, node))
        for policy in self._unregistered(list(node.chain.values())):
            needed = [policy, *policy.ancestors]
            needed += [judge, *baselines(judge).values()] if (judge := policy.judge) else []
            if all(other.run_id for other in needed):
                track(partial(self._register, policy))

    @property
    def whole(self) -> bool:
        return next(self._missing(), None) is None

    def complete(self, runtime: Runtime) -> None:
        """An outage that outlasts the wait is left to the next run. Any other fault is an error."""
        faults: dict[str, str] = {}  # one that stops every record is named once
        for title, record in self._missing():
            try:
                runtime.mlflow.retry(record)
            except Outage:
                break
            except DemoflowError as error:
                faults.setdefault(str(error), title)
        for fault, title in faults.items():
            way_on = "The results are kept in the workspace, and a later run records them."
            self.errors[StageError(f"{fault} {way_on}")] = title

    def end(self, runtime: Runtime, status: str) -> None:
        try:
            if self.parent:
                runtime.mlflow.retry(partial(self._close, status))
        except DemoflowError as error:
            if not isinstance(error, Outage):  # which has been told of
                runtime.listener.warning(f"The parent run has no summary. {error}")

    def abort(self, runtime: Runtime, status: str) -> None:
        """Without waiting. The next command closes what this leaves open."""
        runtime.mlflow.track(partial(self._close, status))

    def _close(self, status: str, tracker: Tracker) -> None:
        if self.parent:
            run_id = self.parent.run_id
            tracker.log_metrics(run_id, self._means())
            tracker.describe(tracker.client.get_run(run_id), self._contents(tracker))
            tracker.client.set_terminated(run_id, status)
            self.closed = True

    def _missing(self) -> Iterator[tuple[str, Callable[[Tracker], object]]]:
        """Each is looked for once those before it have been tried."""
        if self.parent is None:
            yield "tracking", self._open_parent
        for node in self.nodes if self.parent else ():
            if node.output and node.run_id is None:
                yield f"track:{node.title}", partial(self._record_stage, node)
        for policy in self._unregistered(self.nodes):
            if policy.run_id:
                yield f"register:{policy.title}", partial(self._register, policy)

    def _open_parent(self, tracker: Tracker) -> Parent:
        assert self._command
        experiment, command = self.experiment, self._command
        self.parent = tracker.start_parent(
            experiment.name,
            redact(experiment.model_dump(mode="json")),
            command.id,
            {"prefect.flow_run_id": command.flow_run_id},
            run_name(experiment.name, experiment.seeds, self.overrides),
        )
        for node in self.nodes:
            node.parent = replace(self.parent, label=self._label(node))
        return self.parent

    def _label(self, node: Node) -> str:
        scored = node.inputs.get("policy", node)  # an evaluation has no seed of its own
        return stage_label(node.stage.name, node.stage.kind, scored.stage.seed, self.overrides)

    def _record_stage(self, node: Node, tracker: Tracker) -> None:
        assert node.output
        stage, output = node.stage, node.output
        inputs = {role: other.output.ref for role, other in node.inputs.items() if other.output}
        key = stage.key(inputs)
        record = StageRecord(
            output.manifest["id"], stage.name, stage.kind, key, stage.params, inputs, node.parent
        )
        with tracker.workspace.lock(key):  # another command may be at it
            node.run_id = tracker.ensure_stage(record, output)

    def _unregistered(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Policies whose default evaluations or estimates, if they have any, are done."""
        for node in nodes if self.models else ():
            waiting = node.stage.kind in ("expert", "student") and not node.model_uri
            if waiting and node.output and (node.judge is None or node.judge.output):
                yield node

    def _register(self, policy: Node, tracker: Tracker) -> None:
        assert policy.output and policy.run_id
        stage, params = policy.stage, policy.stage.params
        lineage = {"algo": params["algo"], "seed": str(stage.seed)}
        for source in policy.ancestors:
            assert source.output
            name = source.stage.name
            tag = "dataset" if name == "demos" else name
            lineage[f"{tag}_digest"] = source.output.ref.digest
            lineage |= {f"{tag}_run_id": source.run_id} if source.run_id else {}
            params = params | {name: source.stage.settings.get(name, {})}
        candidate = Candidate(
            name=stage.name,
            policy=policy.output,
            run_id=policy.run_id,
            title=f"{stage.name} ({self._label(policy)})",
            params=params,
            lineage=lineage,
            acting=stage.details.get("acting", {}),
            score_words="none, as there is no env to play in",
        )
        if (judge := policy.judge) and judge.stage.kind == "evaluation":
            score = score_record(judge, self.experiment)
            candidate = replace(
                candidate,
                score=score,
                score_run_id=judge.run_id,
                score_words=score_words(score),
                metrics=judge.metrics | {"normalized_score": normalized_score(score)},
            )
        elif judge and (estimate := estimate_record(judge)):
            candidate = replace(
                candidate,
                estimate=estimate,
                score_run_id=judge.run_id,
                score_words=estimate_words(estimate),
                metrics=judge.metrics,
            )
        policy.model_uri = register(tracker, self.experiment.name, candidate)

    def _means(self) -> dict[str, float]:
        """Over the seeds: each policy's scores, or else its estimates and validations."""
        values: dict[str, list[float]] = defaultdict(list)
        scored = [node for node in self.nodes if node.stage.kind == "evaluation"]
        for node in scored or self.nodes:
            name = node.stage.name.removeprefix("evaluate:").removeprefix("estimate:")
            name = name.replace(":", ".")
            unscored = ("estimated_", "validation_", "held_out_")
            wanted = ("mean_score", "mean_return") if scored else unscored
            for metric, value in node.metrics.items():
                if metric.startswith(wanted) and value is not None:
                    values[f"{name}.{metric}"].append(value)
        return {name: fmean(seeds) for name, seeds in values.items()}

    def _contents(self, tracker: Tracker) -> dict[str, str]:
        """A cached stage's run is the child of an earlier parent, so only links lead to it."""
        measure = self.experiment.evaluation.score
        means = {k.removesuffix(".mean_score"): v for k, v in self._means().items()}
        scores = [markdown_text(f"{k} {number(v)}") for k, v in means.items() if ".mean_" not in k]
        runs = [n.run_id for n in self.nodes if n.run_id and n.stage.kind != "evaluation"]
        models = [node.model_uri for node in self.nodes if node.model_uri]
        scored = any(node.stage.kind == "evaluation" for node in self.nodes)
        return {
            f"Mean {markdown_text(measure)}": _listed(scores if scored else [], str),
            "Stages": _listed(runs, tracker.link),
            "Models": _listed(models, version_link),
        }


def _listed(items: Sequence[str], show: Callable[[str], str]) -> str:
    distinct = list(dict.fromkeys(items))
    more = [f"and {len(distinct) - MAX_LINKS} more"] * (len(distinct) > MAX_LINKS)
    return " · ".join([*map(show, distinct[:MAX_LINKS]), *more])
