"""The workspace's `mlflow.db` is migrated, moved, or restored from its backup."""

import contextlib
import os
import shutil
import sqlite3
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from projects import call
from registered import files_of, publish

from demoflow.artifacts import load_policy
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking import mlflow_adapter
from demoflow.artifacts.tracking.database import damage_of, sqlite_uri
from demoflow.artifacts.tracking.mlflow_client import connect
from demoflow.rl_core import DamagedError, StageError
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

CHAMPION = "models:/made-bc@champion"


def a_policy():
    env = gym.make("CartPole-v1")
    return MLPPolicy(env.observation_space, env.action_space, [])


@pytest.fixture(scope="module")
def original(tmp_path_factory, empty_workspace):
    """Version 2 of `made-bc` has replaced version 1 as champion, and version 3 is deleted."""
    made = SimpleNamespace(workspace=tmp_path_factory.mktemp("original") / "w")
    shutil.copytree(empty_workspace, made.workspace)
    uris = [publish(made, name, a_policy()) for name in ("bc", "bc", "bc", "dt")]
    client = connect(Workspace(made.workspace))
    client.delete_model_version("made-bc", "3")
    client.set_registered_model_alias("made-dt", "staging", "1")
    for uri in uris[:2]:
        assert call("promote", uri, "--workspace", made.workspace).status == 0
    return made.workspace


@pytest.fixture
def home(original, tmp_path):
    """A copy, under a name that a URL would read otherwise."""
    return Workspace(shutil.copytree(original, tmp_path / "My%20Project why?" / "w"))


def repairs(home):
    told = []
    return connect(home, True, told.append), " ".join(told)


def revision_of(database):
    with mlflow_adapter.open_tables(database) as tables:
        return tables.revision()


def cut_at_a_page(database):
    os.truncate(database, 8 * 4096)


def overwrite(database):
    database.write_bytes(b"not a database" * 1000)


def zero_the_second_half(database):
    data = database.read_bytes()
    database.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def change_a_cell(database):
    """SQLite keeps no checksums, so it finds nothing wrong."""
    database.write_bytes(database.read_bytes().replace(b"There was no", b"There was ne"))


def replace_by_mlflows_own(database):
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as scratch:
        mlflow_adapter.create_schema(uri := f"sqlite:///{scratch}/new.db", scratch)
        assert MlflowClient(uri, uri).search_registered_models() == []
        shutil.copyfile(f"{scratch}/new.db", database)


def registry_of(client):
    versions = client.search_model_versions()
    aliases = {model.name: model.aliases for model in client.search_registered_models()}
    return aliases, {(v.name, v.version): (v.tags, v.run_id, v.description) for v in versions}


def weights_of(home, uri):
    return load_policy(uri, workspace=home.root).network.linears[0].weight.tolist()


@pytest.mark.parametrize(
    "lose", [os.unlink, cut_at_a_page, zero_the_second_half, change_a_cell, replace_by_mlflows_own]
)
def test_the_registry_outlives_its_database_even_in_a_workspace_that_has_moved(
    original, home, lose, capsys
):
    before = Workspace(original)
    lose(home.mlflow_database)
    assert weights_of(home, CHAMPION) == weights_of(before, "models:/made-bc/2")
    told = capsys.readouterr().err.removeprefix("Warning: ")
    assert files_of(SimpleNamespace(workspace=home.root), CHAMPION).is_relative_to(home.root)

    assert registry_of(connect(home)) == registry_of(connect(before))
    assert len(connect(home).search_runs(["1"])) == len(connect(before).search_runs(["1"])) > 0
    assert "made-bc@champion (version 2), made-dt@staging (version 1)" in told
    assert told in (home.root / "mlflow-repairs.log").read_text() and repairs(home)[1] == ""
    assert publish(SimpleNamespace(workspace=home.root), "bc", a_policy()) == "models:/made-bc/4"
    undone = call("promote", "made-bc", "--rollback", "--workspace", home.root, "--json")
    assert undone.json["champion"] == "models:/made-bc/1"
    assert [path.name for path in home.root.parent.parent.iterdir()] == ["My%20Project why?"]


def test_an_old_copy_of_the_database_gives_way_to_the_backup(home):
    runs = len(connect(home).search_runs(["1"]))
    old = home.mlflow_database.read_bytes()
    uri = publish(SimpleNamespace(workspace=home.root), "bc", a_policy())
    assert call("promote", uri, "--workspace", home.root).status == 0
    home.mlflow_database.write_bytes(old)
    client, told = repairs(home)
    assert "made-bc@champion (version 4)" in told and len(client.search_runs(["1"])) == runs + 1


def test_a_change_by_another_client_is_saved_from_a_database_that_is_damaged_elsewhere(home):
    connect(home).set_registered_model_alias("made-bc", "champion", "1")
    with contextlib.closing(sqlite3.connect(home.mlflow_database)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'metrics'"
        (page,) = database.execute(query).fetchone()
    with home.mlflow_database.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    remains, told = home.mlflow_database.read_bytes(), repairs(home)[1]
    (aside,) = home.root.glob("mlflow-damaged-*.db")
    assert aside.name in told and aside.read_bytes() == remains
    assert "made-bc@champion (version 1)" in told


def test_a_damaged_backup_is_written_again_and_with_both_damaged_nothing_is_decided(home):
    backup = home.root / "mlflow.backup"
    assert repairs(home)[1] == ""
    change_a_cell(backup)
    assert damage_of(backup, thorough=True)
    assert repairs(home)[1] == "" and not damage_of(backup, thorough=True)
    change_a_cell(backup)
    overwrite(home.mlflow_database)
    outcome = call("promote", "models:/made-bc/1", "--workspace", home.root)
    assert outcome.status == 1 and "no usable mlflow.backup" in outcome.stderr


@pytest.fixture
def released(tmp_path):
    """A workspace as the last release left it, with no backup."""
    with tarfile.open(Path(__file__).parents[2] / "fixtures/v2/project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Workspace(tmp_path / ".demoflow")


def test_a_releases_workspace_is_backed_up_once_it_is_opened(released):
    before = registry_of(connect(released))
    zero_the_second_half(released.mlflow_database)
    assert registry_of(repairs(released)[0]) == before and any(before[0].values())


def test_with_no_backup_a_damaged_one_is_refused_and_a_deleted_one_starts_empty(released):
    overwrite(released.mlflow_database)
    before = released.mlflow_database.read_bytes()
    with pytest.raises(DamagedError, match="Restore either file; or delete both"):
        repairs(released)
    assert released.mlflow_database.read_bytes() == before
    released.mlflow_database.unlink()
    client, told = repairs(released)
    assert client.search_registered_models() == [] and "with no aliases" in told


def test_an_older_schema_is_migrated_after_a_backup(home):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    plain = shutil.copy(home.mlflow_database, home.root.parent.parent / "older.db")
    command.downgrade(_get_alembic_config(sqlite_uri(plain)), "-1")
    newest, older = revision_of(home.mlflow_database), revision_of(plain)
    shutil.copy(plain, home.mlflow_database)

    client, told = repairs(home)
    (backup,) = home.root.glob("mlflow-backup-*.db")
    assert "was migrated" in told and backup.name in told
    assert (revision_of(home.mlflow_database), revision_of(backup)) == (newest, older)
    assert str(client.get_model_version_by_alias("made-bc", "champion").version) == "2"
    assert files_of(SimpleNamespace(workspace=home.root), CHAMPION).is_relative_to(home.root)


def test_a_newer_schema_is_left_as_it_is(home):
    with contextlib.closing(sqlite3.connect(home.mlflow_database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    before = home.mlflow_database.read_bytes()
    with pytest.raises(StageError, match="If a newer MLflow wrote it, install that"):
        repairs(home)
    assert home.mlflow_database.read_bytes() == before


@pytest.mark.parametrize("note", [b"", b"\xff\xfe\x00junk", b"file:///", b"/", None])
def test_a_garbled_note_of_its_place_costs_no_model(home, note):
    file = home.root / "mlflow.home"
    file.unlink() if note is None else file.write_bytes(note)
    assert files_of(SimpleNamespace(workspace=home.root), CHAMPION).is_relative_to(home.root)
    assert repairs(home)[1] == ""


def test_it_is_kept_to_one_host(home):
    with home.lock("mlflow@node7@0"), pytest.raises(StageError, match=r"on node7.*TRACKING_URI"):
        connect(home)
    assert connect(home).search_registered_models()
