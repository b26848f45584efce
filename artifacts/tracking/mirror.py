"""Whether MLflow still holds a run's records, told without importing MLflow."""

import os
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version as installed_version

from ...rl_core.base.errors import DemoflowError
from ..store.files import hash_json, list_files
from ..store.one_host import other_host
from ..store.workspace import Workspace
from .database import damage_of, is_at_home
from .mlflow_adapter import open_tables
from .mlflow_client import database_owner
from .registry import local_path
from .registry_backup import back_up, is_outdated


def mirror_state(
    workspace: Workspace, run_ids: Sequence[str], model_uris: Sequence[str]
) -> str | None:
    """A hash of these runs and versions, which changes with any loss that a run would mend.

    None if only MLflow's client could tell, or if something is missing or damaged.
    """
    if database_owner(workspace) != workspace or os.environ.get("MLFLOW_REGISTRY_URI"):
        return None
    try:
        in_doubt = other_host(workspace, "mlflow") or (workspace.root / "mlflow.news").exists()
        if in_doubt or not is_at_home(workspace) or damage_of(workspace) or is_outdated(workspace):
            return None
        with open_tables(workspace.mlflow_database) as tables:
            schema = tables.revision(), installed_version("mlflow")
            runs = [tables.finished_run(run_id) for run_id in run_ids]
            named = (uri.removeprefix("models:/").rpartition("/") for uri in model_uris)
            versions = [tables.version(name, int(number)) for name, _, number in named]
        folders = [version and local_path(version.source) for version in versions]
        if None in runs or None in folders:
            return None
        files = [list_files(folder) for folder in folders if folder]
    except (sqlite3.Error, OSError, DemoflowError):
        return None
    back_up(workspace)
    # Another experiment that shares a stage adds to its description, which loses nothing.
    digests = [tags and tags.get("demoflow.digest") for tags in runs]
    return hash_json([workspace.root.as_uri(), schema, digests, versions, files])
