"""The workspace's prefect.db: damaged, old, or in use on another host."""

import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.servers.prefect_database import prepare_database
from demoflow.flows.servers.prefect_server import PrefectServer, TemporaryServer
from demoflow.rl_core import StageError

DOWNGRADE = """
import asyncio
from prefect.server.database import provide_database_interface
asyncio.run(provide_database_interface().run_migrations_downgrade("-3"))
"""


@pytest.fixture
def workspace(tmp_path, prefect_server):
    """With a copy of the shared server's database, in which there is one flow named `kept`."""
    with httpx.Client(auth=tuple(prefect_server.auth.split(":")), trust_env=False) as http:
        http.post(f"{prefect_server.url}/flows/", json={"name": "kept"}).raise_for_status()
    home, theirs = tmp_path / "prefect", prefect_server.log.parent
    home.mkdir()
    with closing(sqlite3.connect(theirs / "prefect.db")) as source:
        source.execute("VACUUM INTO ?", (str(home / "prefect.db"),))
    (home / "migrated").write_bytes((theirs / "migrated").read_bytes())
    return Workspace(tmp_path)


def column(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return [row[0] for row in connection.execute(query)]


@contextmanager
def served(workspace):
    server = TemporaryServer(workspace)
    try:
        server.wait()
        with httpx.Client(
            base_url=server.url, auth=tuple(server.auth.split(":")), trust_env=False, timeout=60
        ) as http:
            yield http
    finally:
        server.stop()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"not a database" * 100,
        lambda data: data[:-8192] + b"\xff" * 8192,
    ],
    ids=["cut_short", "empty", "another_file", "overwritten"],
)
def test_a_damaged_one_is_set_aside_and_made_anew(workspace, monkeypatch, damage):
    database, warnings = workspace.prefect_home / "prefect.db", []
    # Earlier tests may have grown the shared database past the size that is always checked.
    monkeypatch.setattr("demoflow.artifacts.tracking.database.ALWAYS_CHECKED_BYTES", 2**40)
    prepare_database(database, warnings.append)
    assert not warnings and "kept" in column(database, "SELECT name FROM flow")

    database.write_bytes(damaged := damage(database.read_bytes()))
    # Real tables would import Prefect's server here. The tests of `up` have them made.
    monkeypatch.setattr(
        "demoflow.tasks.prefect_adapter.create_tables",
        lambda uri: column(uri.removeprefix("sqlite:///"), "CREATE TABLE flow (name)"),
    )
    prepare_database(database, warnings.append)
    (aside,) = workspace.prefect_home.glob("prefect.db.damaged-*")
    assert aside.read_bytes() == damaged and len(warnings) == 1 and str(aside) in warnings[0]
    assert column(database, "SELECT name FROM flow") == []


@pytest.mark.slow
def test_an_older_one_is_migrated_beside_a_backup(workspace, capsys):
    database = workspace.prefect_home / "prefect.db"
    (head,) = column(database, "SELECT version_num FROM alembic_version")
    home = {"PREFECT_HOME": str(workspace.prefect_home)}
    subprocess.run([sys.executable, "-c", DOWNGRADE], env=os.environ | home, check=True)
    (older,) = column(database, "SELECT version_num FROM alembic_version")
    (workspace.prefect_home / "migrated").write_text("3.9.0")
    with served(workspace) as http:
        assert http.get("/flows/name/kept").status_code == 200
    (backup,) = workspace.prefect_home.glob("prefect.db.backup-*[0-9]")
    assert f"migrated for its new version. The old one is {backup}" in capsys.readouterr().err
    assert column(backup, "SELECT version_num FROM alembic_version") == [older] != [head]
    assert column(database, "SELECT version_num FROM alembic_version") == [head]


@pytest.mark.slow
def test_one_from_a_later_prefect_is_kept_and_replaced(workspace, capsys):
    with closing(sqlite3.connect(workspace.prefect_home / "prefect.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    (workspace.prefect_home / "migrated").write_text("99.0")
    with served(workspace) as http:
        assert http.post("/flows/filter").json() == []
    (backup,) = workspace.prefect_home.glob("prefect.db.backup-*[0-9]")
    assert "cannot be migrated" in capsys.readouterr().err
    assert "kept" in column(backup, "SELECT name FROM flow")


@pytest.mark.slow
def test_a_second_host_never_opens_it(tmp_path, capsys):
    workspace = Workspace(tmp_path)
    with workspace.lock("prefect@first@0"):
        server = PrefectServer(workspace, socket.create_server(("127.0.0.1", 0)))
        with pytest.raises(StageError, match="The host first is using"):
            server.wait()
        server.stop()
        with served(workspace) as http:
            assert http.post("/flows/filter").json() == []
    assert "set PREFECT_API_URL" in capsys.readouterr().err
    assert not list(workspace.prefect_home.glob("prefect.db*"))
