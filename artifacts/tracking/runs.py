"""MLflow runs, as a mirror of stage outputs. Whatever is missing there is put back from here."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..store.journal import JournalReader, Point
from ..store.outputs import Output
from ..store.workspace import Workspace
from .mlflow_client import connect

if TYPE_CHECKING:
    from mlflow.entities import Run


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    flat = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    """Within what MLflow accepts as names and values."""
    return {
        _key(name): (value if isinstance(value, str) else json.dumps(value))[:6000]
        for name, value in flatten(settings).items()
    }


def _key(name: str) -> str:
    return re.sub(r"[^\w. -]|^\.+", "_", name)[:250]


@dataclass(frozen=True)
class Parent:
    """The run of a whole experiment, which its stages' runs are children of."""

    experiment_id: str
    run_id: str
    command: str  # marks the runs that this command opened


class Tracker:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.client = connect(workspace)

    def start_parent(
        self,
        name: str,
        settings: Mapping[str, Any],
        command: str,
        tags: Mapping[str, str],
        label: str = "",
    ) -> Parent:
        experiment_id = self._experiment(name)
        tags = {"demoflow.kind": "experiment", "demoflow.command": command, **tags}
        title = f"{name} ({label})" if label else name
        run_id = self.client.create_run(experiment_id, tags=tags, run_name=title[:250]).info.run_id
        self.log_params(run_id, settings)
        return Parent(experiment_id, run_id, command)

    def find(self, computation: str) -> "Run | None":
        """In any experiment, as experiments share their cache."""
        runs = self._search(f"tags.`demoflow.computation` = '{computation}'")
        return runs[0] if runs else None

    def open_stage(
        self,
        parent: Parent,
        computation: str,
        name: str,
        tags: Mapping[str, str],
        params: Mapping[str, Any],
        dataset: Output | None,
    ) -> "StageRun":
        """The computation's run: a new one, or the one that it had before it was interrupted."""
        owner = {"mlflow.parentRunId": parent.run_id, "demoflow.command": parent.command}
        if run := self.find(computation) or self._restore(computation, parent.experiment_id):
            self.client.update_run(run.info.run_id, "RUNNING")
            self.client.set_tag(run.info.run_id, "demoflow.command", parent.command)
        else:
            tags = {"demoflow.computation": computation, **owner, **tags}
            run = self.client.create_run(parent.experiment_id, tags=tags, run_name=name[:250])
        self.log_params(run.info.run_id, params)
        if dataset:
            self._log_dataset(run.info.run_id, dataset)
        return StageRun(self, run)

    def close_abandoned(self, command: str) -> None:
        for run in self._search(f"tags.`demoflow.command` = '{command}' and status = 'RUNNING'"):
            self.client.set_terminated(run.info.run_id, "KILLED")

    def log_params(self, run_id: str, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        self.client.log_batch(run_id, params=[Param(*p) for p in as_params(settings).items()])

    def log_metrics(self, run_id: str, metrics: Mapping[str, Any]) -> None:
        """Those of the metrics that are numbers."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        numbers = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        self.client.log_batch(
            run_id, [Metric(_key(k), float(v), now, 0) for k, v in numbers.items()]
        )

    def _restore(self, computation: str, experiment_id: str) -> "Run | None":
        """A deleted run, rather than a new one, as registered models point at it."""
        from mlflow.entities import ViewType

        query = f"tags.`demoflow.computation` = '{computation}'"
        runs = self.client.search_runs([experiment_id], query, ViewType.DELETED_ONLY, 1)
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

    def _log_dataset(self, run_id: str, dataset: Output) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source = json.dumps({"uri": dataset.path.as_uri()})
        # MLflow allows 36 characters in a digest.
        entity = Dataset(
            "demos", dataset.ref.digest[:32], "local", source, profile=json.dumps(dataset.metrics)
        )
        context = InputTag("mlflow.data.context", "training")
        with self.workspace.lock("mlflow-datasets"):  # two runs that add one dataset at once fail
            self.client.log_inputs(run_id, [DatasetInput(entity, [context])])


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
            Metric(_key(point.name), point.value, int(point.time * 1000), point.step)
            for point in points
            if point.step > self._last_steps.get(_key(point.name), -1)
        ]
        if new:
            self.client.log_batch(self.id, new)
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
        tags = {name: value for name, value in output.metrics.items() if isinstance(value, str)}
        for name, value in tags.items():
            self.client.set_tag(self.id, name, value)
        self.close("FAILED" if output.manifest["failure"] else "FINISHED")
        self.client.set_tag(self.id, "demoflow.digest", output.ref.digest)  # last: it means whole

    def close(self, status: str) -> None:
        self.client.set_terminated(self.id, status)
