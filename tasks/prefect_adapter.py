"""All that reaches into Prefect's internals, which change between its minor releases.

Importing this module imports no Prefect, so `plan` and a cached run can use it.
"""

import asyncio
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from uuid import UUID

from ..artifacts.store.workspace import turn_telemetry_off

DRAIN_SECONDS = 10
A_RUNS_ROUTES = {"/flows", "/flow_runs", "/logs", "/artifacts", "/events"}


# The client


def configured_api() -> str | None:
    """The API URL that Prefect would use: from a variable, a settings file or a profile."""
    turn_telemetry_off()
    if "prefect" not in sys.modules:
        if url := os.environ.get("PREFECT_API_URL"):
            return url
        if not _has_settings_files():
            return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def _has_settings_files() -> bool:
    """Whether any file that Prefect reads could name a server. Asking it takes a second."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml"
    if os.path.isfile(profiles) or os.path.isfile("prefect.toml") or os.getenv("PREFECT_PROFILE"):
        return True
    return any(
        os.access(file, os.R_OK) and file.is_file() and mark in file.read_bytes().lower()
        for file, mark in ((Path(".env"), b"prefect_"), (Path("pyproject.toml"), b"tool.prefect"))
    )


@contextmanager
def sending_in_background() -> Iterator[None]:
    """Events and logs are sent by threads. On leaving, they have been sent or given up."""
    from prefect.events.clients import PrefectEventsClient
    from prefect.events.worker import EventsWorker, should_emit_events_to_running_server

    if should_emit_events_to_running_server():
        # By default each event waits 7 s for a dead server, and the process cannot exit until all
        # have. One that fails is sent again with the next, so a restart loses nothing.
        EventsWorker.set_client_override(PrefectEventsClient, reconnection_attempts=2)
    try:
        yield
    finally:
        drain()
        EventsWorker.set_client_override(None)


def with_retries(count: int) -> AbstractContextManager[Any]:
    """As `temporary_settings` would do it, but that takes 30 ms to check every setting again."""
    from prefect.context import SettingsContext, get_settings_context

    context = get_settings_context()
    client = context.settings.client.model_copy(update={"max_retries": count})
    settings = context.settings.model_copy(update={"client": client})
    return SettingsContext(profile=context.profile, settings=settings)


def drain() -> None:
    """Send the events and logs that are waiting."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def wait() -> None:
        EventsWorker.drain_all(timeout=DRAIN_SECONDS)
        APILogWorker.drain_all(timeout=DRAIN_SECONDS)

    # In a thread with an event loop, such as a notebook's, these would return coroutines.
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    thread.join()


def silence_console() -> Callable[[], None]:
    """Prefect prints nothing, unless the user has set its level. Gives the way to undo that."""
    from prefect.logging.configuration import ensure_logging_setup
    from prefect.logging.handlers import PrefectConsoleHandler

    ensure_logging_setup()
    levels = {
        handler: handler.level
        for name in ("", "prefect._internal", *logging.root.manager.loggerDict)
        for handler in logging.getLogger(name).handlers
        if isinstance(handler, PrefectConsoleHandler) or handler.name == "debug"
        if "PREFECT_LOGGING_LEVEL" not in os.environ
    }
    for handler in levels:
        handler.setLevel(logging.CRITICAL + 1)

    def undo() -> None:
        for handler, level in levels.items():
            handler.setLevel(level)

    return undo


def stored_result(record: Path) -> Any | None:
    """What a task's result record holds. None if it is absent or damaged."""
    from prefect.results import ResultRecord  # pyright: ignore[reportPrivateImportUsage]

    try:
        return ResultRecord.deserialize(record.read_bytes()).result
    except Exception:  # each of Prefect's parsers reports damage in its own way
        return None


def run_flow_run(flow: Any, run_id: UUID) -> None:
    """Run `flow` in this process, as a flow run that a deployment has made."""
    from prefect.flow_engine import load_flow_run, run_flow
    from prefect.utilities.callables import get_call_parameters

    run = load_flow_run(run_id)
    parameters = get_call_parameters(flow.fn, (), run.parameters)
    run_flow(flow, flow_run=run, parameters=parameters, return_type="state")


# Schedules


def is_cron(cron: str) -> bool:
    """Whether Prefect takes it, and its time ever comes."""
    if {"r", "h"} & set(cron.split()):  # the parser's random and hashed fields, which it refuses
        return False
    try:
        _cron_parser().croniter(cron).get_next()
    except ValueError:
        return False
    return True


@cache
def _cron_parser() -> Any:
    """By its path, as importing Prefect would double the time of `plan` and of a cached run."""
    file = str(distribution("prefect").locate_file("prefect/_vendor/croniter/croniter.py"))
    spec = importlib.util.spec_from_file_location("prefect_croniter", file)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


# The server


def server_app(ui: bool) -> Any:
    """As an ASGI app. Without the UI, it has no scheduler either."""
    from prefect.server.api import server

    if not ui:  # as an argument, its services would miss the cache and each build another app
        os.environ["PREFECT__SERVER_EPHEMERAL"] = "1"
        # FastAPI builds each router when a request first passes it on the way to its own.
        routers = sorted(server.API_ROUTERS, key=lambda router: router.prefix not in A_RUNS_ROUTES)
        server.API_ROUTERS = tuple(routers)
    return server.create_app()


def create_tables(uri: str) -> None:
    """Today's tables at once, as Prefect's migrations take three seconds to arrive at them."""
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory
    from prefect.server.database.alembic_commands import alembic_config
    from prefect.server.database.orm_models import AioSqliteORMConfiguration, Base
    from sqlalchemy import create_engine
    from sqlalchemy.schema import CreateIndex, CreateTable

    config = alembic_config()
    versions = str(AioSqliteORMConfiguration().versions_dir)
    scripts = ScriptDirectory(ScriptDirectory.from_config(config).dir, version_locations=[versions])
    engine = create_engine(uri)
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")  # else each table waits for the disk
        for table in Base.metadata.tables.values():
            connection.execute(CreateTable(table))
            for index in table.indexes:  # one is declared twice, which `create_all` refuses
                connection.execute(CreateIndex(index, if_not_exists=True))
        MigrationContext.configure(connection).stamp(scripts, "head")
    engine.dispose()


def migrate() -> None:
    """Run Prefect's migrations on the server's database."""
    from prefect.server.database import provide_database_interface

    asyncio.run(provide_database_interface().create_db())
