"""All that reaches past MLflow's public client: its tables, stores, repositories and server.

MLflow is held to one minor release for this file's sake. The tables are read with `sqlite3`, as
importing MLflow takes longer than a cached run may.
"""

import itertools
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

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

DELETED = "Deleted_Internal"  # the stage of a deleted version, whose number stays taken
_REGISTRY = (
    "registered_models",
    "registered_model_tags",
    "registered_model_aliases",
    "model_versions",
    "model_version_tags",
)

Rows: TypeAlias = dict[str, list[dict[str, Any]]]  # by table


class Alias(NamedTuple):
    model: str
    alias: str
    version: int
    digest: str | None


class VersionRow(NamedTuple):
    source: str
    run_id: str
    tags: dict[str, str]


class Tables:
    """A SQLite database of MLflow's."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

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

    def aliases(self) -> list[Alias]:
        rows = self._rows(
            "SELECT a.name, a.alias, a.version, t.value FROM registered_model_aliases a "
            "LEFT JOIN model_version_tags t "
            "ON (t.name, t.version, t.key) = (a.name, a.version, 'digest') ORDER BY 1, 2"
        )
        return [Alias(*row) for row in rows]

    def finished_run(self, run_id: str) -> dict[str, str] | None:
        """Its tags. None if it, or its experiment, is deleted."""
        found = self._rows(
            "SELECT 1 FROM runs r JOIN experiments e USING (experiment_id) WHERE run_uuid = ? AND "
            "(r.status, r.lifecycle_stage, e.lifecycle_stage) = ('FINISHED', 'active', 'active')",
            run_id,
        )
        tags = self._rows("SELECT key, value FROM tags WHERE run_uuid = ?", run_id)
        return dict(tags) if found else None

    def version(self, model: str, number: int) -> VersionRow | None:
        which = "name = ? AND version = ?"
        found = self._rows(
            f"SELECT source, run_id FROM model_versions WHERE {which} AND current_stage != ?",
            model,
            number,
            DELETED,
        )
        tags = self._rows(f"SELECT key, value FROM model_version_tags WHERE {which}", model, number)
        return VersionRow(found[0][0], found[0][1], dict(tags)) if found else None

    def has_models(self) -> bool:
        return bool(self._rows("SELECT 1 FROM registered_models LIMIT 1"))

    def registry(self) -> Rows:
        return {table: self._named_rows(f"{table} ORDER BY rowid") for table in _REGISTRY}

    def registry_is_intact(self) -> bool:
        """Its pages, and its indexes against its rows."""
        return all(self._rows(f"PRAGMA integrity_check({t})") == [("ok",)] for t in _REGISTRY)

    def training_runs(self) -> Rows:
        """The runs that versions name. Without their digests, a later run fills them again."""
        named = "run_uuid IN (SELECT run_id FROM model_versions)"
        ours = "key LIKE 'demoflow.%' AND key != 'demoflow.digest'"
        return {
            "experiments": self._named_rows("experiments"),
            "runs": self._named_rows(f"runs WHERE {named}"),
            "tags": self._named_rows(f"tags WHERE {named} AND ({ours} OR key = 'mlflow.runName')"),
        }

    def changes(self) -> int:
        """How many of the registry's rows have been written. -1 if that is not counted."""
        counted = self._rows("SELECT 1 FROM sqlite_master WHERE name = 'demoflow_changes'")
        rows = counted and self._rows("SELECT total FROM demoflow_changes")
        return rows[0][0] if rows else -1

    def count_changes(self, at_least: int = 0) -> None:
        """A migration may drop the triggers, so they are made whenever they are missing."""
        self._rows("CREATE TABLE IF NOT EXISTS demoflow_changes AS SELECT 0 AS total")
        for table, event in itertools.product(_REGISTRY, ("insert", "update", "delete")):
            self._rows(
                f"CREATE TRIGGER IF NOT EXISTS demoflow_{event}_{table} AFTER {event} ON {table} "
                "BEGIN UPDATE demoflow_changes SET total = total + 1; END"
            )
        with self.connection:
            self._rows("UPDATE demoflow_changes SET total = ?1 WHERE total < ?1", at_least)

    def restore(self, registry: Rows, training_runs: Rows) -> None:
        """These models take the place of their namesakes. All else stays."""
        with self.connection:
            for model, table in itertools.product(registry["registered_models"], _REGISTRY):
                self._rows(f"DELETE FROM {table} WHERE name = ?", model["name"])
            for table in (*_REGISTRY, "experiments", "runs", "tags"):
                columns = [column[1] for column in self._rows(f"PRAGMA table_info({table})")]
                for row in (registry | training_runs).get(table, ()):
                    known = {f'"{name}"': row[name] for name in columns if name in row}
                    names, marks = ", ".join(known), ", ".join("?" * len(known))
                    insert = f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({marks})"
                    self._rows(insert, *known.values())
            self._rows(  # each version's logged model; status 2 is READY
                "INSERT OR IGNORE INTO logged_models (model_id, experiment_id, name, status, "
                "artifact_location, source_run_id, lifecycle_stage, creation_timestamp_ms, "
                "last_updated_timestamp_ms) "
                "SELECT t.value, coalesce(r.experiment_id, 0), v.name, 2, v.source, v.run_id, "
                "'active', coalesce(v.creation_time, 0), coalesce(v.creation_time, 0) "
                "FROM model_versions v JOIN model_version_tags t USING (name, version) "
                "LEFT JOIN runs r ON r.run_uuid = v.run_id WHERE t.key = 'model_id'"
            )

    def _named_rows(self, source: str) -> list[dict[str, Any]]:
        cursor = self.connection.execute(f"SELECT * FROM {source}")
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def _rows(self, sql: str, *values: object) -> list[Any]:
        return self.connection.execute(sql, values).fetchall()


@contextmanager
def open_tables(database: Path) -> Iterator[Tables]:
    """Never creates the file. Not read-only: a killed writer's journal must be played back."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", 20, uri=True)) as connection:
        yield Tables(connection)


@cache
def revisions() -> Sequence[str]:
    """Of the schemas that the installed MLflow knows, the newest first."""
    from mlflow.store.db import utils

    config = utils._get_alembic_config(db_url="")
    scripts = utils.ScriptDirectory.from_config(config)  # type: ignore[attr-defined]
    return [script.revision for script in scripts.walk_revisions()]


def create_schema(uri: str, artifacts: str) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(uri, artifacts).engine.dispose()


def upgrade_schema(uri: str) -> None:
    from mlflow.store.db import utils

    engine = utils.create_sqlalchemy_engine(uri)
    try:
        utils._upgrade_db(engine)
    finally:
        engine.dispose()


def drop_connections() -> None:
    """MLflow keeps them for the life of the process, though their file may have been deleted."""
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as Runs

    for engine in [*Runs._engine_map.values(), *Registry._engine_map.values()]:
        if engine.dialect.name == "sqlite":
            engine.dispose()


def upload(client: "MlflowClient", folder: Path, location: str) -> None:
    """By location: the client remembers where it first found an id, though workspaces move."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(location, client.tracking_uri).log_artifacts(str(folder))


def show_version(client: "MlflowClient", model_id: str, name: str, number: str, note: str) -> None:
    """On the logged model's page. Only `mlflow.register_model`, and a server, do this unasked."""
    versions = json.dumps([{"name": name, "version": str(number)}])
    client.set_logged_model_tags(model_id, {_VERSIONS_OF_MODEL: versions, DESCRIPTION: note})


def server_app(store: str, registry: str, artifacts: str) -> Any:
    """MLflow's UI and API, as an ASGI app."""
    from mlflow.server import constants, handlers

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = registry
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifacts
    handlers.initialize_backend_stores(store, registry, artifacts)
    from mlflow.server.fastapi_app import app

    return app
