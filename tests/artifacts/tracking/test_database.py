"""The workspace's `mlflow.db` is migrated after a backup, or set aside and made anew."""

import contextlib
import os
import shutil
import sqlite3
from types import SimpleNamespace

import gymnasium as gym
import pytest
from projects import call
from registered import files_of, publish

from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking import mlflow_adapter
from demoflow.artifacts.tracking.database import sqlite_uri
from demoflow.artifacts.tracking.mlflow_client import connect
from demoflow.artifacts.tracking.runs import Tracker
from demoflow.rl_core import DamagedError, StageError
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

CHAMPION = "models:/made-bc@champion"


@pytest.fixture(scope="module")
def original(tmp_path_factory, empty_workspace):
    made = SimpleNamespace(workspace=tmp_path_factory.mktemp("original") / "w")
    shutil.copytree(empty_workspace, made.workspace)
    env = gym.make("CartPole-v1")
    uri = publish(made, "bc", MLPPolicy(env.observation_space, env.action_space, []))
    assert call("promote", uri, "--workspace", made.workspace).status == 0
    return made.workspace


@pytest.fixture
def home(original, tmp_path):
    """A copy with one champion, under a name that a URL would read otherwise."""
    return Workspace(shutil.copytree(original, tmp_path / "My%20Project why?" / "w"))


def repairs(home):
    told = []
    return Tracker(home, told.append).client, " ".join(told)


def revision_of(database):
    with mlflow_adapter.open_tables(database) as tables:
        return tables.revision()


def cut_at_a_page(database):
    os.truncate(database, 8 * 4096)


def overwrite(database):
    database.write_bytes(b"not a database" * 1000)


@pytest.mark.parametrize("damage", [cut_at_a_page, overwrite])
def test_a_damaged_one_is_set_aside_and_its_aliases_are_named(home, damage):
    damage(home.mlflow_database)
    remains = home.mlflow_database.read_bytes()
    with pytest.raises(DamagedError, match="Restore it from a backup"):
        connect(home)  # a command that only reads changes nothing
    assert home.mlflow_database.read_bytes() == remains

    client, told = repairs(home)
    assert "These aliases are lost: made-bc@champion (version 1, digest " in told
    (aside,) = home.root.glob("mlflow-damaged-*.db")
    assert aside.name in told and aside.read_bytes() == remains
    assert client.search_registered_models() == [] and repairs(home)[1] == ""
    assert "made-bc@champion" in (home.root / "mlflow-repairs.log").read_text()
    assert [path.name for path in home.root.parent.parent.iterdir()] == ["My%20Project why?"]


def test_an_older_schema_is_migrated_after_a_backup(home):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    newest, older = mlflow_adapter.revisions()[:2]
    plain = shutil.copy(home.mlflow_database, home.root.parent.parent / "older.db")
    command.downgrade(_get_alembic_config(sqlite_uri(plain)), older)
    shutil.copy(plain, home.mlflow_database)

    client, told = repairs(home)
    (backup,) = home.root.glob("mlflow-backup-*.db")
    assert "was migrated" in told and backup.name in told
    assert (revision_of(home.mlflow_database), revision_of(backup)) == (newest, older)
    assert str(client.get_model_version_by_alias("made-bc", "champion").version) == "1"
    assert files_of(SimpleNamespace(workspace=home.root), CHAMPION).is_relative_to(home.root)


def test_a_newer_schema_is_left_as_it_is(home):
    with contextlib.closing(sqlite3.connect(home.mlflow_database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    before = home.mlflow_database.read_bytes()
    with pytest.raises(StageError, match="Install the newer MLflow that wrote it"):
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
