"""All that reaches past MLflow's public client: its tables, stores, repositories and server.

MLflow is held to one minor release for this file's sake. The tables are read with `sqlite3`, as
importing MLflow takes longer than a cached run may.
"""

import itertools
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ..store.files import hash_json

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Tags that MLflow's UI reads.
DESCRIPTION, PARENT_RUN = "mlflow.note.content", "mlflow.parentRunId"
_VERSIONS_OF_MODEL = "mlflow.modelVersions"

# Where MLflow keeps absolute paths.
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("datasets", "dataset_source"),
]

_DELETED = "Deleted_Internal"  # the stage of a deleted version, whose number stays taken
_REGISTRY = (
    "registered_models",
    "registered_model_tags",
    "registered_model_aliases",
    "model_versions",
    "model_version_tags",
)

Rows: TypeAlias = dict[str, list[dict[str, Any]]]  # by table


class Tables:
    """A SQLite database of MLflow's."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def pragma(self, name: str) -> Any:
        return self._rows(f"PRAGMA {name}")[0][0]

    def revision(self) -> str | None:
        rows = self._rows("SELECT version_num FROM alembic_version")
        return rows[0][0] if rows else None

    def artifact_root(self) -> str:
        """Where the store was told to keep files, when it made its default experiment."""
        rows = self._rows("SELECT artifact_location FROM experiments WHERE experiment_id = 0")
        return rows[0][0].removesuffix("/0") if rows else ""

    def replace_in_paths(self, old: str, new: str) -> None:
        with self.connection:
            for table, column in _PATH_COLUMNS:
                self._rows(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", old, new)

    def aliases(self) -> list[tuple[str, str, int]]:
        """As (model, alias, version)."""
        return self._rows("SELECT name, alias, version FROM registered_model_aliases ORDER BY 1, 2")

    def is_finished(self, run_id: str | None) -> bool:
        """False also if it, or its experiment, is deleted."""
        query = (
            "SELECT r.status, r.lifecycle_stage, e.lifecycle_stage "
            "FROM runs r JOIN experiments e USING (experiment_id) WHERE run_uuid = ?"
        )
        return self._rows(query, run_id) == [("FINISHED", "active", "active")]

    def version(self, uri: str) -> tuple[str, dict[str, str]] | None:
        """The location and the tags of `models:/NAME/NUMBER`. None if it is deleted."""
        _, model, number = uri.split("/")
        query = (
            "SELECT source, key, value FROM model_versions JOIN model_version_tags "
            "USING (name, version) WHERE name = ? AND version = ? AND current_stage != ?"
        )
        rows = self._rows(query, model, int(number), _DELETED)
        return (rows[0][0], {key: value for _, key, value in rows}) if rows else None

    def registry(self) -> Rows:
        return {table: self._named_rows(table) for table in _REGISTRY}

    def registry_state(self) -> tuple[int, str | None]:
        """How many of its rows have been written, and its checksum if it is sealed since."""
        if not self._rows("SELECT 1 FROM sqlite_master WHERE name = 'demoflow_registry'"):
            return -1, None
        query = "SELECT changes, iif(revision = ?, checksum, NULL) FROM demoflow_registry"
        return next(iter(self._rows(query, self.revision())), (-1, None))

    def seal_registry(self) -> None:
        """Store its checksum, as SQLite keeps none. Triggers clear it on any client's change."""
        with self.connection:
            self._rows("BEGIN IMMEDIATE")
            self._rows(
                "CREATE TABLE IF NOT EXISTS demoflow_registry AS "
                "SELECT 0 AS changes, NULL AS checksum, NULL AS revision"
            )
            for table, event in itertools.product(_REGISTRY, ("insert", "update", "delete")):
                self._rows(  # a migration may have dropped it
                    f"CREATE TRIGGER IF NOT EXISTS demoflow_{table}_{event} "
                    f"AFTER {event} ON {table} "
                    "BEGIN UPDATE demoflow_registry SET changes = changes + 1, checksum = NULL; END"
                )
            checksum = self.registry_state()[1] or hash_json(self.registry())
            self._rows(
                "UPDATE demoflow_registry SET checksum=?, revision=?", checksum, self.revision()
            )

    def registry_is_intact(self) -> bool:
        """Checks its pages, its indexes against its rows, and its checksum."""
        if any(self.pragma(f"integrity_check({table})") != "ok" for table in _REGISTRY):
            return False
        return self.registry_state()[1] in (None, hash_json(self.registry()))

    def replace_registry(self, registry: Rows) -> None:
        with self.connection:
            for table in _REGISTRY:
                self._rows(f"DELETE FROM {table}")
                columns = [column[1] for column in self._rows(f"PRAGMA table_info({table})")]
                for row in registry[table]:
                    known = {f'"{name}"': row[name] for name in columns if name in row}
                    names, marks = ", ".join(known), ", ".join("?" * len(known))
                    insert = f"INSERT INTO {table} ({names}) VALUES ({marks})"
                    self._rows(insert, *known.values())
            self._rows(  # each version's logged model; status 2 is READY
                "INSERT OR IGNORE INTO logged_models (model_id, experiment_id, name, status, "
                "artifact_location, source_run_id, lifecycle_stage, creation_timestamp_ms, "
                "last_updated_timestamp_ms) "
                "SELECT iif(t.key = 'model_id', t.value, json_extract(t.value, '$.model_id')), "
                "coalesce(r.experiment_id, 0), v.name, 2, v.source, v.run_id, "
                "'active', coalesce(v.creation_time, 0), coalesce(v.creation_time, 0) "
                "FROM model_versions v JOIN model_version_tags t USING (name, version) "
                "LEFT JOIN runs r ON r.run_uuid = v.run_id "
                "WHERE t.key IN ('model_id', 'demoflow')"  # see version_tags.py
            )

    def _named_rows(self, table: str) -> list[dict[str, Any]]:
        cursor = self.connection.execute(f"SELECT * FROM {table} ORDER BY rowid")
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def _rows(self, sql: str, *values: object) -> list[Any]:
        return self.connection.execute(sql, values).fetchall()


@contextmanager
def open_tables(database: Path) -> Iterator[Tables]:
    """Never creates the file. Not read-only: a killed writer's journal must be replayed."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", 20, uri=True)) as connection:
        yield Tables(connection)


@cache
def latest_revision() -> str:
    """Of the installed MLflow's schema."""
    from mlflow.store.db import utils

    return utils._get_latest_schema_revision()


def create_schema(uri: str, artifacts: str) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(uri, artifacts).engine.dispose()


def upgrade_schema(uri: str) -> None:
    """As `mlflow db upgrade` does."""
    from mlflow.db import upgrade

    upgrade.main([uri], standalone_mode=False)


def drop_connections() -> None:
    """MLflow keeps them for the life of the process, though their file may have been deleted."""
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as Runs

    for engine in [*Runs._engine_map.values(), *Registry._engine_map.values()]:
        if engine.dialect.name == "sqlite":
            engine.dispose()


def raise_if_mute(client: "MlflowClient") -> None:
    """Asks a server once. MLflow's own requests would wait out their time-out at every retry."""
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request
    from requests import Timeout

    if client.tracking_uri.startswith("http"):
        server = get_default_host_creds(client.tracking_uri)
        try:
            http_request(server, "/health", "GET", max_retries=0, retry_read_errors=False)
        except MlflowException as error:
            if isinstance(error.__cause__, Timeout):  # any other fault may pass with a retry
                raise


def without_checking_requirements() -> AbstractContextManager[Any]:
    """To warn of a mismatch with what is installed, MLflow would list every package's files."""
    from unittest.mock import patch

    return patch("mlflow.utils.environment.warn_dependency_requirement_mismatches")


def upload(client: "MlflowClient", folder: Path, location: str) -> None:
    """By location: the client remembers where it first found an id, though workspaces move."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(location, client.tracking_uri).log_artifacts(str(folder))


def show_version(client: "MlflowClient", model_id: str, name: str, number: str, note: str) -> None:
    """On the logged model's page. Only `mlflow.register_model`, and a server, do this unasked."""
    versions = json.dumps([{"name": name, "version": str(number)}])
    client.set_logged_model_tags(model_id, {_VERSIONS_OF_MODEL: versions, DESCRIPTION: note})


def share_view(
    client: "MlflowClient", experiment_id: str, query: str, order: str, columns: Mapping[str, int]
) -> str:
    """Saves a view of the run list as its Share button does, and gives its `viewStateShareKey`.

    It has the runs that match `query`, the highest `order` first, in `columns` of these widths.
    """
    widths = {"attributes.`Run Name`": 300, **columns}
    view = {"searchFilter": query, "orderByKey": order, "orderByAsc": False}
    view |= {"selectedColumns": list(columns), "columnOrder": list(widths), "columnWidths": widths}
    key = hash_json(view)[:16]
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{key}", json.dumps(view))
    return key


def server_app(store: str, registry: str, artifacts: str) -> Any:
    """MLflow's UI and API, as an ASGI app."""
    from mlflow.server import constants, handlers

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = registry
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(store, registry, artifacts)
    from mlflow.server.fastapi_app import app

    return app
