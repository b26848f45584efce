"""Point Prefect at a server: the user's, else that of `demoflow up`, else a temporary one."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from ...artifacts.store.login import login_at, running_note
from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.errors import StageError
from ...tasks import prefect_adapter
from .prefect_server import TemporaryServer

Meanwhile: TypeAlias = Callable[[], object]

_reached: ContextVar[str | None] = ContextVar("reached", default=None)  # by an outer block


def configured_api() -> str | None:
    turn_telemetry_off()
    return prefect_adapter.configured_api()


def is_watched(workspace: Workspace) -> bool:
    """Whether a server is there already, where someone may be looking for the run."""
    return bool(configured_api() or running_note(workspace))


@contextmanager
def prefect_api(workspace: Workspace, meanwhile: Meanwhile = lambda: None) -> Iterator[None]:
    """`meanwhile` is called while a temporary server starts."""
    url = configured_api()
    with ExitStack() as stack:
        if url is None:
            _use_the_workspaces(workspace, meanwhile, stack)
        elif url != _reached.get() and (login := login_at(workspace, url)):
            import_prefect()
            stack.enter_context(using(url, login))
        elif url != _reached.get():
            unset = "`prefect config unset PREFECT_API_URL`"
            unset = "unset PREFECT_API_URL" if os.getenv("PREFECT_API_URL") else f"use {unset}"
            advice = f"Start it, or {unset} to run without one."
            stack.enter_context(_talking_to(url, advice))
        yield


@contextmanager
def quiet_prefect_api(workspace: Workspace, meanwhile: Meanwhile = lambda: None) -> Iterator[None]:
    """For the command line: Prefect keeps its files in the workspace, and prints nothing."""
    if url := configured_api():
        announce_profile(url)
    else:
        os.environ["PREFECT_HOME"] = str(workspace.prefect_home)
    with prefect_api(workspace, meanwhile):
        prefect_adapter.silence_console()
        if "PREFECT_LOGGING_LEVEL" not in os.environ:
            logging.raiseExceptions = False  # a log that cannot be sent prints a traceback
        yield


def announce_profile(url: str) -> None:
    """A server that was chosen once, in a file, is easily forgotten."""
    if not os.getenv("PREFECT_API_URL"):
        from prefect.settings import Settings

        if Settings().api.url == url:
            print(f"Using {_place(url)}, as Prefect's own settings say.", file=sys.stderr)


def bypass_proxy(host: str) -> None:
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*hosts, host])))


def import_prefect() -> None:
    if "prefect.task_engine" not in sys.modules:
        with _lasting_objects():
            prefect_adapter.import_client()


@contextmanager
def using(url: str, auth: str | None) -> Iterator[None]:
    """A server of our own, whatever Prefect's settings say."""
    from prefect.settings import temporary_settings

    ours: Any = {"api.url": url, "api.auth_string": auth}
    ours["client.server_version_check_enabled"] = False
    with temporary_settings(ours), _talking_to(url, "Run the command again."):
        yield


def _use_the_workspaces(workspace: Workspace, meanwhile: Meanwhile, stack: ExitStack) -> None:
    workspace.create()
    bypass_proxy("127.0.0.1")
    note = running_note(workspace)
    url, names = note.get("api", ""), ("PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING")
    auth = login_at(workspace, url) or next(filter(None, map(os.environ.get, names)), None)
    # In a shared workspace, `up` may be another user's, whose login this one cannot read.
    if not url or (note.get("login_ports") and not auth):
        server = TemporaryServer(workspace)
        stack.callback(server.stop)
        import_prefect()
        with _lasting_objects():
            meanwhile()
        server.wait()
        url, auth = server.url, server.auth
        stack.callback(prefect_adapter.silence_console())  # its logs would point to a dead server
    import_prefect()
    stack.enter_context(using(url, auth))


@contextmanager
def _lasting_objects() -> Iterator[None]:
    """For large imports. The collector would search them again and again, and once more at exit."""
    was_on, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + 100:
            gc.freeze()
        if was_on:
            gc.enable()


def _place(url: str) -> str:
    return f"Prefect's server at {url.rpartition('@')[2]}"  # without any password


@contextmanager
def _talking_to(url: str, advice: str) -> Iterator[None]:
    """One message if the server fails, whether at the start or later."""
    import_prefect()
    import httpx
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError
    from prefect.settings import temporary_settings

    place = _place(url)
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
    token = _reached.set(url)
    try:
        with prefect_adapter.sending_in_background():
            yield
    except (httpx.TransportError, PrefectHTTPStatusError) as error:
        raise StageError(
            f"{place} stopped working: {(str(error) or repr(error)).splitlines()[0]}. "
            f"Finished stages are kept. {advice}"
        ) from error
    finally:
        _reached.reset(token)
