"""Point Prefect at a server: the user's, else that of `demoflow up`, else a temporary one."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from ...artifacts.store.up_state import is_served_by_up, login_at, running_state
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import StageError
from ...tasks.prefect_adapter import (
    configured_api,
    sending_in_background,
    silence_console,
    with_retries,
)
from .prefect_server import TemporaryServer

_connected: ContextVar[str | None] = ContextVar("connected", default=None)  # by an outer block
_is_own: ContextVar[bool] = ContextVar("is_own", default=False)
_early: list[TemporaryServer] = []


def has_own_prefect() -> bool:
    """Inside `prefect_api`: whether `demoflow up` serves this API's runs, now or later."""
    return _is_own.get()


def is_temporary(workspace: Workspace) -> bool:
    """Inside `prefect_api`: whether this server ends with the command."""
    return has_own_prefect() and not running_state(workspace)


@contextmanager
def server_started_early(workspace: Workspace) -> Iterator[None]:
    """The temporary server for a `prefect_api` that is to come inside this block."""
    _early.append(TemporaryServer(workspace))
    try:
        yield
    finally:
        if _early:
            _early.pop().stop()


@contextmanager
def prefect_api(
    workspace: Workspace, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """`meanwhile` is called while a temporary server starts."""
    url = configured_api()
    with ExitStack() as stack:
        api = url or running_state(workspace).get("api")
        is_own = _is_own.get() or not api or is_served_by_up(workspace, "prefect", api)
        stack.callback(_is_own.reset, _is_own.set(is_own))
        if url is None:
            bypass_proxy("127.0.0.1")
            if found := _server_of_up(workspace):
                stack.enter_context(connected_to(*found))
            else:
                server = _early.pop() if _early else TemporaryServer(workspace)
                stack.callback(server.stop)
                meanwhile()
                stack.callback(silence_console())  # its logs would point to a dead server
                server.wait()
                stack.enter_context(connected_to(server.url, server.auth, temporary=True))
        elif url != _connected.get():
            unset = "use `prefect config unset PREFECT_API_URL`"
            if os.getenv("PREFECT_API_URL"):
                unset = "unset PREFECT_API_URL"
            advice = f"Start it, or {unset} to run without one."
            stack.enter_context(connected_to(url, login_at(workspace, url), advice))
        yield


@contextmanager
def quiet_prefect_api(
    workspace: Workspace, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """For the command line: Prefect keeps its files in the workspace, and prints nothing."""
    if not (url := configured_api()):
        os.environ["PREFECT_HOME"] = str(workspace.prefect_home)
    elif not os.getenv("PREFECT_API_URL"):  # one that was chosen in a file is easily forgotten
        from prefect.settings import Settings

        if Settings().api.url == url:
            print(f"Using {_place(url)}, as Prefect's own settings say.", file=sys.stderr)
    with prefect_api(workspace, meanwhile):
        silence_console()
        if "PREFECT_LOGGING_LEVEL" not in os.environ:
            logging.raiseExceptions = False  # a log that cannot be sent prints a traceback
        yield


@contextmanager
def connected_to(
    url: str, login: str | None, advice: str = "Run the command again.", temporary: bool = False
) -> Iterator[None]:
    """One message if the server fails, at the start or later. A `login` is for one of our own."""
    import httpx
    from prefect.exceptions import PrefectHTTPStatusError
    from prefect.settings import get_current_settings, temporary_settings

    settings: Any = {} if get_current_settings().api.url == url else {"api.url": url}
    if login:
        settings |= {"api.auth_string": login, "client.server_version_check_enabled": False}
    if temporary:  # it has just said that it is ready, and asks for no token
        settings["client.csrf_support_enabled"] = False
    with temporary_settings(settings) if settings else nullcontext():  # which takes 30 ms
        if not temporary:
            _check_server(url, advice)
        token = _connected.set(url)
        try:
            with sending_in_background():
                yield
        except (httpx.TransportError, PrefectHTTPStatusError) as error:
            raise StageError(
                f"{_place(url)} stopped working: {(str(error) or repr(error)).splitlines()[0]}. "
                f"Finished stages are kept. {advice}"
            ) from error
        finally:
            _connected.reset(token)


def bypass_proxy(host: str) -> None:
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")).split(",")
    os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*hosts, host])))


def _server_of_up(workspace: Workspace) -> tuple[str, str | None] | None:
    """Its URL and login. In a shared workspace it may be another user's, whose login is secret."""
    state = running_state(workspace)
    url = state.get("api", "")
    login = (
        login_at(workspace, url)
        or os.getenv("PREFECT_API_AUTH_STRING")
        or os.getenv("PREFECT_SERVER_API_AUTH_STRING")
    )
    return (url, login) if url and (login or not state.get("login_ports")) else None


def _check_server(url: str, advice: str) -> None:
    from prefect import get_client
    from prefect.exceptions import PrefectHTTPStatusError

    try:
        with with_retries(1), get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:
        status = error.response.status_code if isinstance(error, PrefectHTTPStatusError) else None
        if status in (401, 403):
            hint = "Set PREFECT_API_AUTH_STRING to its USER:PASSWORD."
            raise StageError(f"{_place(url)} refuses this login. {hint}") from error
        cause = f"it answers with status {status}" if status else str(error) or repr(error)
        raise StageError(f"{_place(url)} cannot be reached: {cause}. {advice}") from error


def _place(url: str) -> str:
    return f"Prefect's server at {url.rpartition('@')[2]}"  # without any password
