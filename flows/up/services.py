"""Start a workspace's servers and its runner, and stop them all together."""

import os
import signal
import socket
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from urllib.parse import urlsplit

from filelock import Timeout

from ...artifacts.store.up_state import LOCAL_HOSTS, generated_login, read_state, write_state
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError, StageError
from ...tasks.prefect_adapter import configured_api
from ..servers.links import prefect_link, web_url
from ..servers.mlflow_server import MlflowServer, mlflow_login
from ..servers.ports import PORTS, listen, try_to_listen
from ..servers.prefect_api import bypass_proxy, connected_to, quiet_prefect_api
from ..servers.prefect_server import PrefectServer
from ..servers.process import ServerProcess, collect_garbage_less_often
from .deployments import Deployment, Served

POLL_SECONDS = 1.0
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}  # and the one to call


def serve_workspace(
    workspace: Workspace, deployments: list[Deployment], options: Namespace
) -> None:
    """Until Ctrl-C or SIGTERM."""
    logins = _users_logins(options.host)
    workspace.create()
    try:
        lock = workspace.lock("up").acquire(timeout=0.5)  # `running_state` takes it for a moment
    except Timeout:
        where = f", at {url}" if (url := read_state(workspace).get("prefect")) else ""
        raise InputError(f"`demoflow up` is already running on {workspace.root}{where}.") from None
    with lock, ExitStack() as stack:
        write_state(workspace, {}, [], [])  # the last one's servers are gone
        servers, urls = _start_servers(workspace, options, logins, stack)
        collect_garbage_less_often()
        from ..run.relinking import relink
        from .deployment_runner import Runner  # with Prefect, while the servers start

        for server in servers.values():
            server.wait()
        if "prefect" in servers:  # Prefect may have read its settings before they named this one
            api, login = os.environ["PREFECT_API_URL"], os.environ["PREFECT_API_AUTH_STRING"]
            stack.enter_context(connected_to(api, login))
        generated = [name for name in servers if not logins[name]]
        api = configured_api() or ""
        write_state(workspace, urls | {"api": api}, list(servers), generated)
        stack.enter_context(quiet_prefect_api(workspace))
        if "mlflow" in servers and "prefect" not in servers:
            relink(workspace, urls["mlflow"])

        signals = _record_stop_signals()
        runner = Runner(workspace, deployments, options.limit, options.cluster, servers)
        stack.enter_context(runner)
        login = generated_login(workspace) if generated else None
        _introduce(deployments, runner.forms, urls, login)
        if "prefect" in servers:
            _offer_notifications()
        while not signals:
            for server in servers.values():
                if server.process.poll() is not None:
                    raise StageError(f"{server.name}'s server has stopped. See {server.log}.")
            runner.poll()
            time.sleep(POLL_SECONDS)


def _offer_notifications() -> None:
    """In the UI's catalog of blocks. Prefect's own way imports every integration that it finds."""
    from prefect.blocks import notifications

    for block in (
        notifications.SlackWebhook,
        notifications.MicrosoftTeamsWebhook,
        notifications.DiscordWebhook,
        notifications.MattermostWebhook,
        notifications.CustomWebhookNotificationBlock,
    ):
        block.register_type_and_schema()


def _introduce(
    deployments: list[Deployment], forms: list[Served], urls: dict[str, str], login: str | None
) -> None:
    """With links to the files and forms, as the recipes make Prefect's list long."""
    print(f"Prefect  {urls['prefect']}\nMLflow   {urls['mlflow']}", flush=True)
    if login:
        print(f"Login    {login}", flush=True)
    pages = prefect_link(urls["prefect"], "deployments/deployment")
    lines = [f"Serving {d.title}: {pages}/{d.id}" for d in deployments if not d.is_recipe]
    lines += [f"The form to {form.name.lower()}: {pages}/{form.id}/run" for form in forms]
    if recipes := [deployment.title for deployment in deployments if deployment.is_recipe]:
        lines.append(f"Serving the recipes: {', '.join(recipes)}.")
    print(*lines, "Ctrl-C stops everything.", sep="\n", file=sys.stderr)


def _users_logins(host: str) -> dict[str, str | None]:
    """Those that the user has set. Any address but a local one needs both."""
    prefect, mlflow = os.environ.get("PREFECT_SERVER_API_AUTH_STRING"), mlflow_login()
    if prefect is not None and not all(prefect.partition(":")):
        raise InputError("PREFECT_SERVER_API_AUTH_STRING should be USER:PASSWORD.")
    if host not in LOCAL_HOSTS and not (prefect and mlflow):
        raise InputError(
            f"--host {host}: whoever reaches these servers can run code on this machine, so both "
            "need passwords. Set PREFECT_SERVER_API_AUTH_STRING (as USER:PASSWORD), "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD; or use an SSH tunnel."
        )
    return {"prefect": prefect, "mlflow": mlflow}


def _start_servers(
    workspace: Workspace, options: Namespace, logins: dict[str, str | None], stack: ExitStack
) -> tuple[dict[str, ServerProcess], dict[str, str]]:
    """Those that the user has not got already, and both UIs' URLs. Points this process at them."""
    host: str = options.host
    configured = {"prefect": configured_api(), "mlflow": os.environ.get("MLFLOW_TRACKING_URI")}
    listeners: dict[str, socket.socket] = {}
    urls: dict[str, str] = {}
    for name in PORTS:
        url = web_url(configured[name] or "")
        if listener := _listen(name, host, getattr(options, f"{name}_port"), url):
            listeners[name] = stack.enter_context(listener)
            url = _url(socket.gethostname() if host in EVERY_ADDRESS else host, listener)
        assert url
        urls[name] = url.removesuffix("/api")

    # Whoever reaches an API can run code, and any user of this machine can reach the ports.
    servers: dict[str, ServerProcess] = {}
    if listener := listeners.get("prefect"):
        own_host = EVERY_ADDRESS.get(host, host)
        bypass_proxy(own_host)
        login = logins["prefect"] or generated_login(workspace)
        os.environ.update(
            PREFECT_API_URL=_url(own_host, listener) + "/api",
            PREFECT_UI_URL=urls["prefect"],
            PREFECT_HOME=str(workspace.prefect_home),
            PREFECT_SERVER_API_AUTH_STRING=login,
            PREFECT_API_AUTH_STRING=login,
        )
        servers["prefect"] = PrefectServer(workspace, listener)
        stack.callback(servers["prefect"].stop)
    if listener := listeners.get("mlflow"):
        if web_url(configured["mlflow"] or ""):  # it names this server, which needs a database
            del os.environ["MLFLOW_TRACKING_URI"]
        login = logins["mlflow"] or generated_login(workspace)
        servers["mlflow"] = MlflowServer(workspace, listener, login)
        stack.callback(servers["mlflow"].stop)
    return servers, urls


def _listen(server: str, host: str, port: int | None, url: str | None) -> socket.socket | None:
    """None if the user has set a `url`, unless it is the address asked for and nothing is there."""
    if url is None:
        return listen(server, host, port)
    parts, port = urlsplit(url), PORTS[server] if port is None else port
    is_here = parts.hostname in (*LOCAL_HOSTS, host, socket.gethostname().lower())
    return try_to_listen(host, port) if is_here and parts.netloc.endswith(f":{port}") else None


def _url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _record_stop_signals() -> list[int]:
    """They only join the list, so a stop never falls between claiming a run and starting it."""
    received, numbers = [], [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, _: received.append(number))
    return received
