"""Point Prefect at a server: the user's, else that of `demoflow up`, else a temporary one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.errors import StageError
from .prefect_server import TemporaryServer
from .up_note import running_api

DRAIN_SECONDS = 10


def _configured_url() -> str | None:
    if "prefect" not in sys.modules:
        return os.environ.get("PREFECT_API_URL") or None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def prefect_api(workspace: Workspace) -> Iterator[None]:
    turn_telemetry_off()
    if url := _configured_url():
        with _talking_to(url, "Start it, or unset PREFECT_API_URL to run without one."):
            yield
        return
    workspace.create()
    bypass_proxy("127.0.0.1")
    if url := running_api(workspace):
        names = ("PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")
        with _using(url, next(filter(None, map(os.environ.get, names)), None)):
            yield
        return
    server = TemporaryServer(workspace)
    try:
        # The server takes seconds to start, which these imports can use.
        import mlflow  # noqa: F401
        import prefect.events.worker  # noqa: F401

        server.wait()
        with _using(server.url, server.auth):
            yield
    finally:
        server.stop()


@contextmanager
def quiet_prefect_api(workspace: Workspace) -> Iterator[None]:
    """For the command line: Prefect keeps its files in the workspace, and prints nothing."""
    if not _configured_url():
        os.environ["PREFECT_HOME"] = str(workspace.prefect_home)
    with prefect_api(workspace):
        from prefect.logging.configuration import ensure_logging_setup
        from prefect.logging.handlers import PrefectConsoleHandler

        ensure_logging_setup()
        if "PREFECT_LOGGING_LEVEL" not in os.environ:
            logging.raiseExceptions = False  # a log that cannot be sent prints a traceback
            for name in ("", "prefect._internal", *logging.root.manager.loggerDict):
                for handler in logging.getLogger(name).handlers:
                    if isinstance(handler, PrefectConsoleHandler) or handler.name == "debug":
                        handler.setLevel(logging.CRITICAL + 1)
        yield


def bypass_proxy(host: str) -> None:
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*hosts, host])))


@contextmanager
def _using(url: str, auth: str | None) -> Iterator[None]:
    from prefect.settings import temporary_settings

    settings = temporary_settings({"api.url": url, "api.auth_string": auth})
    with settings, _talking_to(url, "Run the command again."):
        yield


@contextmanager
def _talking_to(url: str, advice: str) -> Iterator[None]:
    """One message if the server fails, whether at the start or later."""
    import httpx
    from prefect import get_client
    from prefect.events.clients import PrefectEventsClient
    from prefect.events.worker import EventsWorker, should_emit_events_to_running_server
    from prefect.exceptions import PrefectHTTPStatusError
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import temporary_settings

    place = f"Prefect's server at {url.rpartition('@')[2]}"  # without any password
    try:
        with temporary_settings({"client.max_retries": 1}), get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:
        status = error.response.status_code if isinstance(error, PrefectHTTPStatusError) else None
        if status in (401, 403):
            hint = "Set PREFECT_API_AUTH_STRING to its USER:PASSWORD."
            raise StageError(f"{place} refuses this login. {hint}") from error
        cause = f"it answers with status {status}" if status else str(error) or repr(error)
        raise StageError(f"{place} cannot be reached: {cause}. {advice}") from error
    if should_emit_events_to_running_server():
        # By default each event waits 7 s for a dead server, and the process cannot exit until all
        # have. One that fails is sent again with the next, so a restart loses nothing.
        EventsWorker.set_client_override(PrefectEventsClient, reconnection_attempts=2)
    try:
        yield
    except (httpx.TransportError, PrefectHTTPStatusError) as error:
        raise StageError(
            f"{place} stopped working: {(str(error) or repr(error)).splitlines()[0]}. "
            f"Finished stages are kept. {advice}"
        ) from error
    finally:
        EventsWorker.drain_all(timeout=DRAIN_SECONDS)
        APILogWorker.drain_all(timeout=DRAIN_SECONDS)
        EventsWorker.set_client_override(None)
