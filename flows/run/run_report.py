"""Keep what a run's report is written from, as a later run replaces the experiment's results."""

from pathlib import Path

from ...artifacts.store.files import hash_json, read_sealed, write_sealed
from ...artifacts.store.results import StoredVariant
from ...artifacts.store.workspace import Workspace

VERSION = 1


def keep_results(workspace: Workspace, name: str, variants: list[StoredVariant]) -> str:
    """Gives their id. Runs that computed nothing new share one file."""
    results_id = hash_json([name, [variant | {"mlflow_run_id": None} for variant in variants]])[:32]
    if not (file := _file(workspace, results_id)).exists():
        write_sealed(file, "report", VERSION, {"name": name, "variants": variants})
    return results_id


def kept_results(workspace: Workspace, results_id: str) -> tuple[str, list[StoredVariant]]:
    kept = read_sealed(_file(workspace, results_id), "report", VERSION)
    return kept["name"], kept["variants"]


def _file(workspace: Workspace, results_id: str) -> Path:
    return workspace.prefect_home / "reports" / f"{results_id}.json"
