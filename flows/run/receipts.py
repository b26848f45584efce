"""Answer a run that would compute nothing, without Prefect or MLflow.

A run that ends well leaves a receipt: its result, its outputs' ids, and the state of its records
in MLflow. While all of those stand, running it again could only give the same result.
"""

import contextlib
import os
import sqlite3
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from ...artifacts.store.files import hash_json, list_files, read_sealed, write_sealed
from ...artifacts.store.one_host import other_host
from ...artifacts.store.results import Variant, read_results, save_latest
from ...artifacts.store.trials import read_trials
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.database import back_up, is_intact
from ...artifacts.tracking.mlflow_adapter import open_tables
from ...artifacts.tracking.mlflow_client import database_owner
from ...artifacts.tracking.registry import local_path, model_names_of
from ...rl_core.base.errors import DemoflowError
from ...rl_core.base.redaction import redact
from ..plan.forecast import cached_outputs, remember
from ..plan.graph import Graph
from ..settings.experiment import Experiment
from ..terminal.display import progress_display
from ..terminal.documents import RunDocument

if TYPE_CHECKING:
    from .execution import Execution

VERSION = 1
_FAULTS = (DemoflowError, OSError, sqlite3.Error)  # without a receipt, a run is only slower


@dataclass(frozen=True)
class Receipt:
    result: RunDocument  # as `--json` prints it
    titles: list[str]  # of its stages
    outputs: list[str]  # the id of each stage's computation
    latest: Variant  # its entry in the workspace's results, which `compare` reads
    records: str  # a hash of its seeds' records there
    mlflow: str  # and of its records in MLflow


def keep_receipt(execution: "Execution") -> None:
    experiment, result = execution.experiment, execution.result()
    # Having decided a promotion, a run says something else the next time.
    computed = not all(node.cached for node in execution.nodes)
    decided = any(computed or decision["decided"] for decision in result.get("promotions", ()))
    if execution.errors or decided or not execution.recorded:
        return
    with contextlib.suppress(*_FAULTS):
        latest, *others = read_results(experiment.workspace, experiment.name)
        is_ours = not others and latest["mlflow_run_id"] == result["mlflow_run_id"]
        if is_ours and (mlflow := _mlflow_state(experiment.workspace, result)):
            latest["seeds"] = []  # they are stored apart
            receipt = Receipt(
                result,
                [node.group_title or node.title for node in execution.nodes],
                [node.output.manifest["id"] for node in execution.nodes if node.output],
                latest,
                _records(experiment),
                mlflow,
            )
            write_sealed(_file(experiment), "receipt", VERSION, asdict(receipt))


def result_from_receipt(graph: Graph) -> RunDocument | None:
    """If there is one, the run is done, and its stages are shown as cached."""
    experiment, workspace = graph.experiment, graph.experiment.workspace
    if graph.refreshed:
        return None
    try:
        stored = read_sealed(_file(experiment), "receipt", VERSION)
        receipt = Receipt(*(stored[name] for name in Receipt.__annotations__))
        with cached_outputs(graph) as hits:
            if (
                hits is None
                or receipt.outputs != [output.manifest["id"] for _, _, output in hits]
                or receipt.mlflow != _mlflow_state(workspace, receipt.result)
                or _has_abandoned_runs(workspace)
            ):
                return None
            save_latest(workspace, experiment.name, [receipt.latest])
            if receipt.records != _records(experiment):
                return None
            for seed, stage, output in hits:
                remember(workspace, experiment.name, seed, stage, output)
    except (*_FAULTS, KeyError):  # KeyError: an earlier release's
        return None
    back_up(workspace)  # another client may have changed the registry

    warnings: dict[str, str] = {}  # each with the first stage that has it
    for title, (_, _, output) in zip(receipt.titles, hits, strict=True):
        for text in output.cautions:
            warnings.setdefault(text, title)
    with progress_display() as display:
        for text, title in warnings.items():
            display.warning(f"{title}: {text}")
        for title in dict.fromkeys(receipt.titles):
            display.ended(title, "cached")
    for stage in receipt.result["stages"]:
        stage["cached"], stage["seconds"], stage["reasons"] = True, 0.0, []
    return receipt.result


def _file(experiment: Experiment) -> Path:
    """A result holds paths in the workspace, and `compare` quotes the command that made it."""
    settings = experiment.model_dump(mode="json", exclude={"jobs", "schedule"})
    source, overrides = experiment.origin.source, experiment.origin.overrides
    typed = [None if isinstance(source, dict) else str(source), list(overrides)]
    order = list(experiment.outline)
    settings, typed = redact([settings, typed])  # a URL may be signed anew
    name = hash_json([settings, order, typed, str(experiment.workspace.root), version("demoflow")])
    return experiment.workspace.root / "receipts" / f"{name[:32]}.json"


def _records(experiment: Experiment) -> str:
    seeds = read_results(experiment.workspace, experiment.name)[0]["seeds"]
    return hash_json([record for record in seeds if record["seed"] in experiment.seeds])


def _mlflow_state(workspace: Workspace, result: RunDocument) -> str | None:
    """A hash of its models. None if a record is missing, or only MLflow's client could tell."""
    if (
        database_owner(workspace) != workspace
        or os.environ.get("MLFLOW_REGISTRY_URI")
        or other_host(workspace, "mlflow")
        or not is_intact(workspace)
    ):
        return None
    with open_tables(workspace.mlflow_database) as tables:
        # Most of each task's own stages have no run.
        stages = [
            stage for stage in result["stages"] if stage["mlflow_run_id"] or "task" not in stage
        ]
        if not all(tables.is_finished(run["mlflow_run_id"]) for run in (result, *stages)):
            return None
        models = []
        for uri in filter(None, (stage.get("model_uri") for stage in result["stages"])):
            found = tables.version(uri)
            if found is None or (folder := local_path(found[0])) is None:
                return None
            models.append([found, list_files(folder)])
        # The result names the champions, with their reasons, and real trials may decide anew.
        names = model_names_of(stage["model_uri"] for stage in result["stages"])
        aliases = [
            (name, alias, tables.version(f"models:/{name}/{number}"))
            for name, alias, number in tables.aliases()
            if name in names
        ]
    trials = read_trials(workspace) if "promotions" in result else None
    return hash_json([version("mlflow"), models, aliases, trials])


def _has_abandoned_runs(workspace: Workspace) -> bool:
    """A killed command's, which only a flow can close."""
    return not all(workspace.is_locked(note.name) for note in workspace.root.glob("running/*"))
