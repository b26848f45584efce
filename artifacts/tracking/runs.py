"""MLflow runs, as a mirror of stage outputs. Whatever is missing there is put back from here."""

import itertools
import re
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError
from ..store.journal import JournalReader, Point
from ..store.outputs import Output, Ref, open_output
from ..store.results import Input, datasets_of, input_words
from ..store.workspace import Workspace
from .failures import is_refusal
from .lineage import dataset_input
from .mlflow_adapter import DESCRIPTION, PARENT_RUN, upload
from .mlflow_client import connect, readable_errors
from .registry import open_registry, uri_of
from .text import (
    MAX_VALUE,
    as_key,
    as_params,
    described,
    markdown_text,
    page_link,
    short_score,
    version_link,
)

if TYPE_CHECKING:
    from mlflow.entities import Metric, Run

AFTER_SCORE = " │ "


@dataclass(frozen=True)
class Parent:
    """The run of a whole experiment, which its stages' runs are children of."""

    experiment_id: str
    run_id: str
    command: str  # marks the runs that this command opened
    label: str = ""  # what tells one child from its namesakes, such as "seed 0; lr=3e-4"


@dataclass(frozen=True)
class StageRecord:
    """What MLflow records of a stage."""

    computation: str  # one run mirrors one computation, however often it is resumed or reused
    name: str
    kind: str
    key: str
    params: Mapping[str, Any]
    inputs: Mapping[str, Ref]
    parent: Parent | None  # None while MLflow is out of reach
    made_from: Sequence[Input] = ()
    started: float | None = None  # default: as its run opens


class Tracker:
    def __init__(self, workspace: Workspace, warn: Callable[[str], None] = warnings.warn) -> None:
        self.workspace, self.warn = workspace, warn
        self.client = connect(workspace, thorough=True, warn=warn)
        self._seen: dict[str, Run] = {}  # by computation, for links to them
        self._refused: set[str] = set()

    def start_parent(
        self,
        experiment: str,
        settings: Mapping[str, Any],
        command: str,
        tags: Mapping[str, str],
        title: str = "",
        started: float | None = None,
    ) -> Parent:
        experiment_id = self._experiment(experiment)
        tags = {"demoflow.kind": "experiment", "demoflow.command": command, **tags}
        run = self.client.create_run(experiment_id, _ms(started), tags, (title or experiment)[:250])
        self.send(run.info.run_id, params=as_params(settings))
        return Parent(experiment_id, run.info.run_id, command)

    def find(self, computation: str) -> "Run | None":
        """In any experiment, as experiments share their cache."""
        runs = self._search(f"tags.`demoflow.computation` = '{computation}'")
        if runs:
            self._seen[computation] = runs[0]
        return runs[0] if runs else None

    def open_stage(self, stage: StageRecord) -> "StageRun | None":
        """The computation's run: a new one, or the one that it had before it was interrupted."""
        return self._open(stage, self.find(stage.computation)) if stage.parent else None

    def _open(self, stage: StageRecord, run: "Run | None") -> "StageRun":
        parent = stage.parent
        assert parent
        tags = {"demoflow.command": parent.command}
        if run := run or self._restore(stage.computation, parent):
            self.client.update_run(run.info.run_id, "RUNNING")
            tags[PARENT_RUN] = run.data.tags.get(PARENT_RUN, parent.run_id)  # restored: none
        else:
            about = {"computation": stage.computation, "kind": stage.kind, "key": stage.key}
            about["stage"] = stage.name
            about |= {f"input.{edge['role']}": edge["digest"] for edge in stage.made_from}
            own = {f"demoflow.{name}": value for name, value in about.items()}
            title = f"{stage.name} ({parent.label})" if parent.label else stage.name
            own |= tags | {PARENT_RUN: parent.run_id}
            run = self.client.create_run(parent.experiment_id, _ms(stage.started), own, title[:250])
        self._seen[stage.computation] = run
        if text := described(run.data.tags.get(DESCRIPTION, ""), self.origins(stage)):
            tags[DESCRIPTION] = text
        self.send(run.info.run_id, params=as_params(stage.params), tags=tags)
        for edge in datasets_of(stage.made_from):
            dataset = dataset_input(edge, open_output(self.workspace, stage.inputs[edge["role"]]))
            with self.workspace.lock("mlflow-datasets"):  # two runs that add one at once fail
                self.client.log_inputs(run.info.run_id, [dataset])
        return StageRun(self, run)

    def ensure_stage(self, stage: StageRecord, output: Output) -> str | None:
        """The id of a finished stage's run, which is put back or completed if need be."""
        run = self.find(stage.computation)
        if run and "demoflow.digest" in run.data.tags:
            self.describe(run, self.origins(stage))  # their runs may have been made anew
            return run.info.run_id
        if stage.parent is None:
            return None
        started = output.manifest["created"] - output.manifest["seconds"]
        stage_run = self._open(replace(stage, started=started), run)
        stage_run.finish(output)
        return stage_run.id

    def close_abandoned(self, command: str) -> None:
        for run in self._search(f"tags.`demoflow.command` = '{command}' and status = 'RUNNING'"):
            self.client.set_terminated(run.info.run_id, "KILLED")

    def link(self, run_id: str) -> str:
        """In Markdown, for a description."""
        seen = (run for run in self._seen.values() if run.info.run_id == run_id)
        return _link(next(seen, None) or self.client.get_run(run_id))

    def origins(self, stage: StageRecord) -> dict[str, str]:
        """Paragraphs for a description, on what the stage was made from."""
        paragraphs, headings = defaultdict(list), {"demos": "Datasets", "init": "Started from"}
        for edge in stage.made_from:
            heading = headings.get(edge["role"].partition(".")[0], "Made from")
            paragraphs[heading].append(self._origin(edge, stage.inputs.get(edge["role"])))
        return {heading: " · ".join(parts) for heading, parts in paragraphs.items()}

    def version_with(self, digest: str, hint: str) -> str | None:
        """The first version with these weights, of the model in the URI `hint` if possible."""
        versions = self.client.search_model_versions(f"tags.digest = '{digest}'")
        named = [v for v in versions if v.name in re.split("[/@]", hint)] or versions
        named = [v for v in named if uri_of(v) == hint] or named
        return uri_of(min(named, key=lambda v: v.creation_timestamp)) if named else None

    def describe(self, run: "Run", paragraphs: Mapping[str, str]) -> None:
        old = run.data.tags.get(DESCRIPTION, "")
        if (new := described(old, paragraphs)) != old:
            self.send(run.info.run_id, tags={DESCRIPTION: new})

    def show_score(self, run_id: str, score: str) -> None:
        """Before its name, as the run list shows no metric unless it is asked to."""
        name = _plain_name(self.client.get_run(run_id))
        self.client.update_run(run_id, name=f"{score}{AFTER_SCORE}{name}"[:250])

    def log_metrics(self, run_id: str, metrics: Mapping[str, Any]) -> None:
        """Those of the metrics that are numbers."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        numbers = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        self.send(run_id, [Metric(as_key(k), float(v), now, 0) for k, v in numbers.items()])

    def send(
        self,
        run_id: str,
        metrics: "Sequence[Metric]" = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """At once; or if MLflow refuses that, name by name, so that a bad one costs no other."""
        from mlflow.entities import Param, RunTag

        batch: dict[str, Any] = {
            "metrics": [metric for metric in metrics if metric.key not in self._refused],
            "params": [Param(*pair) for pair in (params or {}).items()],
            "tags": [RunTag(name, text[:MAX_VALUE]) for name, text in (tags or {}).items()],
        }
        if not any(batch.values()) or not (refusal := self._refusal(run_id, batch)):
            return
        if self.client.get_run(run_id).info.lifecycle_stage != "active":
            raise refusal
        for kind, records in batch.items():
            for name, group in itertools.groupby(sorted(records, key=_name), _name):
                refusal = self._refusal(run_id, {kind: list(group)})
                if refusal and name not in self._refused:
                    self._refused.add(name)
                    self.warn(f"MLflow leaves out the {kind[:-1]} '{name}': {refusal!s:.200}")

    def _refusal(self, run_id: str, batch: Mapping[str, Any]) -> Exception | None:
        try:
            self.client.log_batch(run_id, **batch)
        except Exception as error:
            if not is_refusal(error):
                raise
            return error
        return None

    def _origin(self, edge: Input, ref: Ref | None) -> str:
        """Its name, with links to its run and, for an init, its version."""
        links = []
        if ref:
            computation = open_output(self.workspace, ref).manifest["id"]
            if run := self._seen.get(computation) or self.find(computation):
                links.append(_link(run))
        if edge["role"] == "init" and (uri := self.version_with(edge["digest"], edge["name"])):
            links.append(version_link(uri))
        name = markdown_text(input_words(edge))
        return f"{name}: {', '.join(links)}" if links else name

    def _restore(self, computation: str, parent: Parent) -> "Run | None":
        """A deleted run, rather than a new one, as registered models point at it."""
        from mlflow.entities import ViewType

        query = f"tags.`demoflow.computation` = '{computation}'"
        runs = self.client.search_runs([parent.experiment_id], query, ViewType.DELETED_ONLY, 1)
        if not runs:
            return None
        self.client.restore_run(runs[0].info.run_id)
        return runs[0]

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        client = self.client
        if (experiment := client.get_experiment_by_name(name)) is None:
            served = client.tracking_uri.startswith(("http", "databricks"))
            try:
                return client.create_experiment(
                    name, None if served else self.workspace.mlflow_artifacts.as_uri()
                )
            except MlflowException:  # another process may have just made it
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _search(self, query: str) -> "list[Run]":
        experiments = self.client.search_experiments(max_results=50_000)
        return self.client.search_runs([e.experiment_id for e in experiments], query)


def log_report(workspace: Workspace, run_id: str | None, page: str) -> None:
    if run_id is None:
        raise InputError("MLflow was out of reach during the experiment's last run.")
    with readable_errors(workspace), tempfile.TemporaryDirectory() as scratch:
        client = open_registry(workspace)
        (Path(scratch) / "report.html").write_text(page, encoding="utf-8")
        upload(client, Path(scratch), str(client.get_run(run_id).info.artifact_uri))


def _ms(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds * 1000)


def _name(record: Any) -> str:
    return record.key


def _plain_name(run: "Run") -> str:
    return (run.info.run_name or "run").split(AFTER_SCORE, 1)[-1]


def _link(run: "Run") -> str:
    info = run.info
    return page_link(_plain_name(run), f"experiments/{info.experiment_id}/runs/{info.run_id}")


class StageRun:
    def __init__(self, tracker: Tracker, run: "Run") -> None:
        self.tracker, self.client, self.id = tracker, tracker.client, run.info.run_id
        # MLflow would store a step twice, and a resumed stage goes through some again.
        self._last_steps = {
            name: max(metric.step for metric in self.client.get_metric_history(self.id, name))
            for name in run.data.metrics
        }

    def log(self, points: Iterable[Point]) -> None:
        from mlflow.entities import Metric

        new = [
            Metric(as_key(point.name), point.value, int(point.time * 1000), point.step)
            for point in points
            if point.step > self._last_steps.get(as_key(point.name), -1)
        ]
        self.tracker.send(self.id, new)
        self._last_steps |= {metric.key: metric.step for metric in new}

    def finish(self, output: Output) -> None:
        points, _ = JournalReader(output.folder).read()
        curves = {point.name for point in points}
        # The kept weights need not be the last, so a summary is no point on its curve.
        summary = [
            Point(f"final_{name}" if name in curves else name, 0, float(value), time.time())
            for name, value in output.metrics.items()
            if isinstance(value, int | float)
        ]
        self.log(points + summary)
        words = {as_key(k): v for k, v in output.metrics.items() if isinstance(v, str)}
        self.tracker.send(self.id, tags=words)
        if score := short_score(output.metrics):
            self.tracker.show_score(self.id, score)
        status = "FAILED" if output.manifest["failure"] else "FINISHED"
        self.client.set_terminated(self.id, status, _ms(output.manifest["created"]))
        self.client.set_tag(self.id, "demoflow.digest", output.ref.digest)  # last: it means whole

    def close(self, status: str) -> None:
        self.client.set_terminated(self.id, status)
