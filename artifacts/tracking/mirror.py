"""Whether MLflow still holds a run's records, told without importing MLflow."""

import os
import sqlite3
from collections.abc import Sequence
from importlib.metadata import version as installed_version

from ..store.files import hash_json, list_files
from ..store.one_host import other_host
from ..store.workspace import Workspace
from .database import back_up, is_intact
from .mlflow_adapter import open_tables
from .mlflow_client import database_owner
from .registry import local_path


def mirror_state(
    workspace: Workspace, run_ids: Sequence[str], model_uris: Sequence[str]
) -> str | None:
    """A hash of these models' tags and files.

    None if a run or a model is missing, or if only MLflow's client could tell.
    """
    if database_owner(workspace) != workspace or os.environ.get("MLFLOW_REGISTRY_URI"):
        return None
    models = []
    try:
        if other_host(workspace, "mlflow") or not is_intact(workspace):
            return None
        with open_tables(workspace.mlflow_database) as tables:
            if not all(tables.is_finished(run_id) for run_id in run_ids):
                return None
            for uri in model_uris:
                _, name, number = uri.split("/")
                version = tables.version(name, int(number))
                if version is None or (folder := local_path(version[0])) is None:
                    return None
                models.append([version, list_files(folder)])
    except (sqlite3.Error, OSError):
        return None
    back_up(workspace)
    return hash_json([installed_version("mlflow"), models])
