"""Point Prefect at a server: the user's, or else one on the workspace."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..artifacts.workspace import Workspace, turn_telemetry_off
from ..rl_core.errors import StageError
from .prefect_server import TemporaryServer


def _configured_url() -> str | None:
    if "prefect" not in sys.modules:
        return os.environ.get("PREFECT_API_URL") or None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def prefect_api(workspace: Workspace) -> Iterator[None]:
    turn_telemetry_off()
    if url := _configured_url():
        _check_reachable(url)
        yield
        return
    server = TemporaryServer(workspace)
    try:
        # The server takes seconds to start, which these imports can use.
        os.environ["no_proxy"] = ",".join(filter(None, [_no_proxy(), "127.0.0.1"]))
        import mlflow  # noqa: F401
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker
        from prefect.settings import temporary_settings

        server.wait()
        with temporary_settings({"api.url": server.url, "api.auth_string": server.auth}):
            try:
                yield
            finally:
                EventsWorker.drain_all(timeout=10)
                APILogWorker.drain_all(timeout=10)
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
            for name in ("", "prefect._internal", *logging.root.manager.loggerDict):
                for handler in logging.getLogger(name).handlers:
                    if isinstance(handler, PrefectConsoleHandler) or handler.name == "debug":
                        handler.setLevel(logging.CRITICAL + 1)
        yield


def _no_proxy() -> str:
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    return ",".join(host for host in hosts if host not in ("", "127.0.0.1"))


def _check_reachable(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise StageError(
                f"Prefect's server at {url} cannot be reached: {error}. "
                "Start it, or unset PREFECT_API_URL to run without one."
            )
