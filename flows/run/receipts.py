"""Answer a run that would compute nothing, without Prefect or MLflow.

A run that ends well leaves a receipt: its result, its outputs' ids, and the state of its records
in MLflow. While all of those stand, running it again could only give the same result.
"""

import contextlib
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from ...artifacts.store.files import hash_json, read_sealed, write_sealed
from ...artifacts.store.results import Variant, read_results, save_latest
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mirror import mirror_state
from ...artifacts.tracking.mlflow_adapter import open_tables
from ...rl_core.base.errors import DemoflowError
from ...rl_core.base.redaction import redact
from ...tasks.runtime import Listener
from ..plan.forecast import cached_outputs, remember
from ..plan.graph import Graph
from ..settings.experiment import Experiment
from ..terminal.documents import RunDocument

if TYPE_CHECKING:
    from .execution import Execution

VERSION = 1


@dataclass(frozen=True)
class Receipt:
    result: RunDocument  # as `--json` prints it
    titles: list[str]  # of its stages
    outputs: list[str]  # the id of each stage's computation
    latest: Variant  # its entry in the workspace's results, which `compare` reads
    records: str  # a hash of its seeds' records there
    mirror: str  # and of its records in MLflow


@dataclass(frozen=True)
class Outlook:
    computes: bool
    result: RunDocument | None = None  # if no flow is needed to give it


def keep_receipt(execution: "Execution") -> None:
    experiment, result = execution.experiment, execution.result()
    # Having decided a promotion, a run says something else the next time.
    computed = not all(node.cached for node in execution.nodes)
    decided = any(computed or decision["promoted"] for decision in result.get("promotions", ()))
    if execution.errors or decided or not execution.recorded:
        return
    with contextlib.suppress(DemoflowError, OSError):  # the next run is only slower without one
        latest, *others = read_results(experiment.workspace, experiment.name)
        is_ours = not others and latest["mlflow_run_id"] == result["mlflow_run_id"]
        if is_ours and (mirror := _mirror(experiment.workspace, result)):
            latest["seeds"] = []  # they are stored apart
            receipt = Receipt(
                result,
                [node.title for node in execution.nodes],
                [node.output.manifest["id"] for node in execution.nodes if node.output],
                latest,
                _records(experiment),
                mirror,
            )
            write_sealed(_file(experiment), "receipt", VERSION, asdict(receipt))


def look_ahead(graph: Graph, listener: Listener | None) -> Outlook:
    """If it has a result, the run is done, and `listener` has heard of its stages.

    With no listener, it only says whether there is anything to compute.
    """
    experiment, workspace = graph.experiment, graph.experiment.workspace
    if not workspace.stages.is_dir():
        return Outlook(computes=True)
    with cached_outputs(graph) as hits:
        if hits is None or listener is None:
            return Outlook(computes=hits is None)
        try:
            stored = read_sealed(_file(experiment), "receipt", VERSION)
            receipt = Receipt(*(stored[name] for name in Receipt.__annotations__))
            if (
                receipt.outputs != [output.manifest["id"] for _, _, output in hits]
                or receipt.mirror != _mirror(workspace, receipt.result)
                or _has_abandoned_runs(workspace)
            ):
                return Outlook(computes=False)
            save_latest(workspace, experiment.name, [receipt.latest])
            if receipt.records != _records(experiment):
                return Outlook(computes=False)
        except DemoflowError:
            return Outlook(computes=False)
        for seed, stage, output in hits:
            remember(workspace, experiment.name, seed, stage, output)
    cautions: dict[str, str] = {}  # each with the first stage that has it
    for title, (_, _, output) in zip(receipt.titles, hits, strict=True):
        cautions |= {text: title for text in output.cautions if text not in cautions}
    for caution, title in cautions.items():
        listener.warning(f"{title}: {caution}")
    for title in receipt.titles:
        listener.ended(title, "cached")
    for stage in receipt.result["stages"]:
        stage["cached"], stage["seconds"] = True, 0.0
    return Outlook(computes=False, result=receipt.result)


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


def _mirror(workspace: Workspace, result: RunDocument) -> str | None:
    runs = [result["mlflow_run_id"], *(stage["mlflow_run_id"] for stage in result["stages"])]
    models = [stage["model_uri"] for stage in result["stages"] if "model_uri" in stage]
    if not all(runs) or not all(models):
        return None
    state = mirror_state(workspace, list(filter(None, runs)), list(filter(None, models)))
    if state and "promotions" in result:  # they were decided against the champions of that time
        with open_tables(workspace.mlflow_database) as tables:
            return hash_json([state, tables.aliases()])
    return state


def _has_abandoned_runs(workspace: Workspace) -> bool:
    """A killed command's, which only a flow can close."""
    return not all(workspace.is_locked(note.name) for note in workspace.root.glob("running/*"))
