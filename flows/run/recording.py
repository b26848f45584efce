"""One experiment's records in MLflow: its parent run, its stages' runs and its models."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from ...artifacts.store.results import datasets_of
from ...artifacts.tracking.failures import Outage
from ...artifacts.tracking.lineage import dataset_in, lineage_tags
from ...artifacts.tracking.registering import Candidate, register
from ...artifacts.tracking.runs import Parent, StageRecord, Tracker
from ...artifacts.tracking.text import flatten, markdown_text, short_score, version_link
from ...rl_core.base.errors import DemoflowError, StageError
from ...rl_core.base.redaction import redact
from ...tasks.runtime import Runtime
from ...tasks.stage_task import stage_record
from ..settings.experiment import Experiment
from ..terminal.tables import estimates_text, number, score_words
from .command_log import Command
from .naming import run_name
from .records import (
    baselines,
    estimate_record,
    estimate_results,
    input_refs,
    normalized_score,
    score_record,
    scored_by,
    stage_entry,
)
from .stage_queue import Node

MAX_LINKS = 12  # of each sort, in a description
MAX_NAMED = 3  # students, in a run's name


class MlflowRecords:
    """Each record is tried as soon as its stage ends, and those that are missing again at the end.

    It leaves `parent`, `run_id` and `model_uri` on the nodes.
    """

    def __init__(
        self, experiment: Experiment, nodes: Sequence[Node], overrides: Sequence[str], models: bool
    ) -> None:
        self.models = models  # whether its policies are registered
        self.experiment, self.overrides = experiment, overrides
        self.nodes = [node for node in nodes if node.stage.has_mlflow_run]
        self.parent: Parent | None = None
        self.errors: dict[DemoflowError, str] = {}  # each with what it kept from being recorded
        self.closed = False
        self._command: Command | None = None

    def begin(self, runtime: Runtime, command: Command) -> None:
        self._command = command
        runtime.mlflow.track(self._open_parent)

    def stage_done(self, node: Node, runtime: Runtime) -> None:
        """A score is normalised by the baselines', so a model waits for them. It also waits for
        the models that it stands on, which its lineage names.
        """
        if not node.stage.has_mlflow_run:
            return
        track = runtime.mlflow.track
        if self.parent or track(self._open_parent):
            track(partial(self._record_stage, node))
        for policy in self._unregistered(list(node.chain.values())):
            ancestors = [node for node in policy.ancestors if not node.stage.task]
            needed = [policy, *ancestors]
            if evaluation := scored_by(policy):
                needed += [evaluation, *baselines(evaluation).values()]
            earlier = [n.model_uri for n in ancestors if n.stage.kind != "demos"]
            if all(other.run_id for other in needed) and all(earlier):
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
            if not isinstance(error, Outage):  # which has been reported
                runtime.listener.warning(f"The parent run has no summary. {error}")

    def abort(self, runtime: Runtime, status: str) -> None:
        """Without waiting. The next command closes what this leaves open."""
        runtime.mlflow.track(partial(self._close, status))

    def _close(self, status: str, tracker: Tracker) -> None:
        if self.parent:
            run_id = self.parent.run_id
            tracker.log_metrics(run_id, flatten(self._means()))
            tracker.describe(tracker.client.get_run(run_id), self._contents(tracker))
            if status == "FINISHED" and (scores := self._short_scores()):
                tracker.show_score(run_id, scores)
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
            redact(_parent_params(experiment)),
            command.id,
            {"prefect.flow_run_id": command.flow_run_id},
            run_name(experiment.name, experiment.seeds, self.overrides),
            command.started,
        )
        for node in self.nodes:
            node.parent = replace(self.parent, label=node.label)
        return self.parent

    def _stage_record(self, node: Node) -> StageRecord:
        assert node.output
        home = self.experiment.workspace
        record = stage_record(node.stage, input_refs(node), home, node.output.manifest["id"])
        return replace(record, parent=node.parent)

    def _record_stage(self, node: Node, tracker: Tracker) -> None:
        assert node.output
        record = self._stage_record(node)
        with tracker.workspace.lock(record.key):  # another command may be at it
            node.run_id = tracker.ensure_stage(record, node.output)

    def _unregistered(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Policies whose default evaluations or estimates, if they have any, are done.

        One task's expert is no model.
        """
        for node in nodes if self.models else ():
            waiting = node.stage.kind in ("expert", "student") and not node.model_uri
            if waiting and not node.stage.task and node.output and (scored_by(node) or node).output:
                yield node

    def _register(self, policy: Node, tracker: Tracker) -> None:
        assert policy.output and policy.run_id
        stage, record, ancestors = policy.stage, self._stage_record(policy), policy.ancestors
        stages = [self._lineage_entry(node, tracker) for node in (policy, *ancestors)]
        runs = [node.run_id for node in (policy, *ancestors) if node.run_id]
        score, metrics, words = self._score(scored_by(policy), tracker)
        origins = tracker.origins(record) | {"Made from": _listed(runs, tracker.link)}
        # The expert's settings and the recorded datasets', by their tables in the file.
        earlier = [node.stage for node in ancestors if node.stage.kind != "student"]
        earlier = [stage for stage in earlier if not (stage.task and stage.kind == "expert")]
        candidate = Candidate(
            name=stage.name,
            policy=policy.output,
            run_id=policy.run_id,
            title=f"{stage.name} ({policy.label})",
            params=stage.params | {s.table: s.settings.get(s.kind, {}) for s in earlier},
            lineage={"algo": stage.params["algo"], "seed": str(stage.seed)} | lineage_tags(stages),
            datasets=datasets_of(record.made_from),
            stages=stages,
            about={"Score": words} | origins,
            acting=stage.details.get("acting", {}),
            score=score,
            metrics=metrics,
        )
        policy.model_uri = register(tracker, self.experiment.name, candidate)

    def _score(self, evaluation: Node | None, tracker: Tracker) -> tuple[Any, dict[str, Any], str]:
        """Its score or estimate, its metrics, and a description in Markdown."""
        if evaluation and evaluation.stage.kind == "evaluation":
            score = score_record(evaluation, self.experiment)
            metrics = evaluation.metrics | {"normalized_score": normalized_score(score)}
            words = score_words(score)
        elif evaluation and (score := estimate_record(evaluation)):
            name = evaluation.stage.details["policy"]
            metrics, words = evaluation.metrics, estimates_text([(name, score)])
        else:
            return None, {}, "none, as there is no env"
        link = f", in {tracker.link(evaluation.run_id)}" if evaluation.run_id else ""
        return score, metrics, markdown_text(words) + link

    def _lineage_entry(self, node: Node, tracker: Tracker) -> dict[str, Any]:
        """An init is named by its version's number, as an alias moves."""
        entry = stage_entry(node, self.experiment)
        for edge in entry["made_from"]:
            if edge["name"].startswith("models:/"):
                edge["name"] = tracker.version_with(edge["digest"], edge["name"]) or edge["name"]
        if node.output and node.stage.kind == "demos":
            dataset = dataset_in(node.output)
            return {**entry, "schema": dataset.schema.to_json(), "provenance": dataset.provenance}
        return dict(entry)

    def _means(self) -> dict[str, dict[str, float]]:
        """By policy and metric, over the seeds: its scores; or with no env, whatever it has."""
        values = defaultdict(lambda: defaultdict[str, list[float]](list))
        wanted = ("estimated_", "straying", "validation_", "held_out_")
        if scored := [node for node in self.nodes if node.stage.kind == "evaluation"]:
            wanted = ("mean_score", "mean_return", "task.")
        for node in scored or self.nodes:
            name = node.stage.name.split(":", 1)[-1].replace(":", ".")
            for metric, value in node.metrics.items():
                if metric.startswith(wanted) and value is not None:
                    values[name][metric].append(value)
        return {name: {k: fmean(v) for k, v in own.items()} for name, own in values.items()}

    def _short_scores(self) -> str:
        """The best students' means, or the expert's if there is none."""
        means = self._means()
        scored = {
            n: means[n]
            for n in self.experiment.students or ["expert"]
            if short_score(means.get(n, {}))
        }
        values = {
            name: m.get("mean_score", m.get("estimated_return", 0)) for name, m in scored.items()
        }
        best = sorted(values, key=lambda name: -values[name])[:MAX_NAMED]
        return ", ".join(f"{short_score(means[name])} {name}" for name in best)

    def _contents(self, tracker: Tracker) -> dict[str, str]:
        """A cached stage's run is the child of an earlier parent, so only links lead to it."""
        means = self._means().items()
        scores = [f"{name} {number(m['mean_score'])}" for name, m in means if "mean_score" in m]
        runs = [n.run_id for n in self.nodes if n.run_id and n.stage.kind != "evaluation"]
        estimates = [(each["policy"], each) for each in estimate_results(self.nodes)]
        models = [node.model_uri for node in self.nodes if node.model_uri]
        return {
            markdown_text(f"Mean {self.experiment.evaluation.score}"): _listed(
                scores, markdown_text
            ),
            "Estimates": markdown_text(estimates_text(estimates)) if estimates else "",
            "Stages": _listed(runs, tracker.link),
            "Models": _listed(models, version_link),
        }


def _parent_params(experiment: Experiment) -> dict[str, Any]:
    """A task is one param, as fifty would have thousands."""
    tasks = {
        name: json.dumps(redact(task.model_dump(mode="json", exclude_defaults=True)))
        for name, task in experiment.tasks.items()
    }
    return experiment.model_dump(mode="json", exclude={"tasks"}) | {"tasks": tasks}


def _listed(items: Sequence[str], show: Callable[[str], str]) -> str:
    distinct = list(dict.fromkeys(items))
    shown = " · ".join(map(show, distinct[:MAX_LINKS]))
    more = len(distinct) - MAX_LINKS
    return f"{shown} · and {more} more" if more > 0 else shown
