"""`registry.json`: the model registry's rows, kept beside the database that may lose them.

Runs can be put back from the stages. Version numbers, aliases and past decisions cannot.

Triggers count each change to the registry, whichever client makes it. So a database with a higher
count is newer than the backup, one with a lower count is an old copy, and one with the same count
and other rows is damaged, though SQLite may see nothing wrong.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict, cast

from ...rl_core.base.errors import DamagedError
from ..store.files import read_json, read_sealed, write_sealed
from ..store.workspace import Workspace
from .mlflow_adapter import DELETED, Rows, Tables, open_tables

VERSION = 1
UNREADABLE = (sqlite3.Error, UnicodeDecodeError)


class Backup(TypedDict):
    home: str  # the workspace's URI, which the rows' paths start with
    revision: str | None  # of MLflow's schema
    changes: int
    registry: Rows
    training_runs: Rows  # without their params and metrics


def backup_file(workspace: Workspace) -> Path:
    return workspace.root / "registry.json"


def read_backup(workspace: Workspace) -> Backup | None:
    """None if there is none, or it is damaged."""
    try:
        return cast(Backup, read_sealed(backup_file(workspace), "registry", VERSION))
    except DamagedError:
        return None


def back_up(workspace: Workspace) -> None:
    """Call after the registry may have changed. A damaged or older database is never copied."""
    with (
        contextlib.suppress(OSError, *UNREADABLE),  # such as a read-only workspace
        workspace.lock("mlflow-registry"),
        open_tables(workspace.mlflow_database) as tables,
    ):
        backup = read_backup(workspace)
        if not (_is_newer(tables, backup) if backup else tables.has_models()):
            return
        tables.count_changes()
        tables.connection.execute("BEGIN")  # all rows are of one moment
        if tables.registry_is_intact():
            backup = Backup(
                home=tables.artifact_root().rpartition("/")[0],
                revision=tables.revision(),
                changes=tables.changes(),
                registry=tables.registry(),
                training_runs=tables.training_runs(),
            )
            write_sealed(backup_file(workspace), "registry", VERSION, backup)
            (workspace.root / "mlflow.aliases").unlink(missing_ok=True)


def contradicts(tables: Tables, backup: Backup) -> bool:
    """Whether the rows differ from the backup's, though no client has changed them."""
    unchanged = (tables.changes(), tables.revision()) == (backup["changes"], backup["revision"])
    return unchanged and tables.registry() != backup["registry"]


def is_outdated(workspace: Workspace) -> bool:
    """Whether the database is an old copy, or one that MLflow made after a deletion."""
    backup = read_backup(workspace)
    with open_tables(workspace.mlflow_database) as tables:
        return backup is not None and tables.changes() < backup["changes"]


def latest_registry(workspace: Workspace) -> Backup:
    """The best that is known of a registry whose database is damaged, outdated or gone."""
    backup = read_backup(workspace)
    known = backup or Backup(home="", revision=None, changes=-1, registry={}, training_runs={})
    with contextlib.suppress(*UNREADABLE), open_tables(workspace.mlflow_database) as tables:
        if (not backup or tables.changes() > backup["changes"]) and tables.registry_is_intact():
            return {**known, "registry": tables.registry(), "changes": tables.changes()}
    if not backup and backup_file(workspace).exists():
        raise DamagedError(
            f"{workspace.mlflow_database} and its backup {backup_file(workspace).name} are both "
            "damaged, so the champions are not known. Restore either; or delete the backup, which "
            "loses every alias."
        )
    return backup or {**known, "registry": _reconstruct(workspace)}


def _is_newer(tables: Tables, backup: Backup) -> bool:
    migrated = tables.revision() != backup["revision"]
    return tables.changes() >= backup["changes"] + (not migrated)


def _reconstruct(workspace: Workspace) -> Rows:
    """Releases that kept no backup named their aliased and latest versions' digests elsewhere."""
    aliases = []
    with contextlib.suppress(DamagedError):
        aliases = read_json(workspace.root / "mlflow.aliases")  # model, alias, version, digest
    digests = dict(_versions_in_results(workspace))
    digests |= {(name, number): digest for name, _, number, digest in aliases}
    stored = dict(_stored_models(workspace))
    folders = {tags["digest"]: folder for folder, tags in stored.items()}
    found = {key: folders[digest] for key, digest in digests.items() if digest in folders}

    versions, tags = [], []
    for (name, number), folder in found.items():
        version, place = {"name": name, "version": number}, folder.as_uri()
        versions.append(version | {"source": place, "status": "READY", "current_stage": "None"})
        tags += [version | {"key": key, "value": value} for key, value in stored[folder].items()]
    names = sorted({name for name, _ in found})
    for name in names:  # any unnamed model may have been a version, whose number stays taken
        numbers = [number for model, number in digests if model == name]
        highest = max(*numbers, len(numbers) + len(stored.keys() - found.values()))
        versions.append({"name": name, "version": highest, "current_stage": DELETED})
    return {
        "registered_models": [{"name": name} for name in names],
        "model_versions": versions,
        "model_version_tags": tags,
        "registered_model_aliases": [
            {"name": name, "alias": alias, "version": number}
            for name, alias, number, _ in aliases
            if (name, number) in found
        ],
    }


def _versions_in_results(workspace: Workspace) -> Iterator[tuple[tuple[str, int], str]]:
    for file in sorted(workspace.root.glob("results/*/*/*.json"), key=lambda f: f.stat().st_mtime):
        with contextlib.suppress(DamagedError):
            for stage in read_json(file)["stages"]:
                if uri := stage["model_uri"]:
                    _, name, number = uri.split("/")
                    yield (name, int(number)), stage["digest"]


def _stored_models(workspace: Workspace) -> Iterator[tuple[Path, dict[str, str]]]:
    """Each with the tags that loading and promoting it need."""
    for folder in sorted(workspace.mlflow_artifacts.glob("models/*/artifacts")):
        with contextlib.suppress(DamagedError):
            policy = read_json(folder / "data" / "policy" / "policy.json")
            tags = {"digest": policy["digest"], "model_id": folder.parent.name}
            tags["acting"] = json.dumps(policy["acting"], sort_keys=True)
            if (file := folder / "score.json").exists():
                score = read_json(file)
                tags["evaluation_key"] = score["key"]
                tags["score_name"] = score.get("score_name", "return")
            if (file := folder / "estimate.json").exists():
                estimate = read_json(file)
                tags |= {"estimate_key": estimate["key"], "straying": str(estimate["straying"])}
            yield folder, tags
