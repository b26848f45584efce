"""Keep what a run's report is written from, as a later run replaces the experiment's results."""

from pathlib import Path

from ...rl_core.base.errors import InputError
from .files import hash_json, read_sealed, write_sealed
from .results import StoredVariant
from .workspace import Workspace

VERSION = 1
REPORTS = "reports"  # in the workspace, with a folder for each


def keep_results(workspace: Workspace, name: str, variants: list[StoredVariant]) -> str:
    """Gives their id. Runs that computed nothing new share one file."""
    results_id = hash_json([name, [variant | {"mlflow_run_id": None} for variant in variants]])[:32]
    if not (file := _file(workspace, results_id)).exists():
        write_sealed(file, "report", VERSION, {"name": name, "variants": variants})
    return results_id


def kept_results(workspace: Workspace, results_id: str) -> tuple[str, list[StoredVariant]]:
    if not (file := _file(workspace, results_id)).exists():
        raise InputError("This report has been freed with its stages. Run its experiment again.")
    kept = read_sealed(file, "report", VERSION)
    return kept["name"], kept["variants"]


def _file(workspace: Workspace, results_id: str) -> Path:
    return workspace.root / REPORTS / results_id / "results.json"
