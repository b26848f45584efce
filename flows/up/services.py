"""Start a workspace's servers and its runner, and stop them all together."""

import json
import os
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from filelock import Timeout

from ...artifacts.store.files import write_atomically
from ...artifacts.store.login import LOCAL_HOSTS, generated_login, read_note
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ...tasks.prefect_adapter import configured_api
from ..servers.links import web_url
from ..servers.mlflow_server import MlflowServer, mlflow_login
from ..servers.ports import PORTS, listen
from ..servers.prefect_api import bypass_proxy, connected_to, quiet_prefect_api
from ..servers.prefect_server import PrefectServer
from ..servers.process import ServerProcess, collect_garbage_less_often
from .deployments import Deployment

POLL_SECONDS = 1.0
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}  # and the one to call


def serve_workspace(
    workspace: Workspace, deployments: list[Deployment], options: Namespace
) -> None:
    """Until Ctrl-C or SIGTERM."""
    logins = _users_logins(options.host)
    workspace.create()
    with _only_up(workspace), ExitStack() as stack:
        servers, urls = _start_servers(workspace, options, logins, stack)
        collect_garbage_less_often()
        from .deployment_runner import Runner  # with Prefect, while the servers start

        for server in servers.values():
            server.wait()
        if "prefect" in servers:  # Prefect may have read its settings before they named this one
            api, login = os.environ["PREFECT_API_URL"], os.environ["PREFECT_API_AUTH_STRING"]
            stack.enter_context(connected_to(api, login))
        stack.enter_context(quiet_prefect_api(workspace))

        generated = [name for name in servers if not logins[name]]
        ports = " ".join(str(urlsplit(urls[name]).port) for name in generated)
        note = urls | {
            "api": configured_api(),
            "login_ports": ports,
            "machine": socket.gethostname(),
        }
        write_atomically(workspace.root / "up.json", json.dumps(note).encode())
        received = stack.enter_context(_stop_signals())
        runner = Runner(workspace, deployments, options.limit, options.cluster, servers)
        stack.enter_context(runner)
        print(f"Prefect  {urls['prefect']}\nMLflow   {urls['mlflow']}", flush=True)
        if generated:
            whose = f" ({servers[generated[0]].name}'s)" if len(generated) == 1 else ""
            print(f"Login    {generated_login(workspace)}{whose}", flush=True)
        _introduce(deployments, urls["prefect"])
        while not received:
            for server in servers.values():
                server.check()
            runner.poll()
            time.sleep(POLL_SECONDS)


def _introduce(deployments: list[Deployment], prefect: str) -> None:
    """A link for each file, as the recipes alone fill the first page of Prefect's list."""
    lines = [
        f"Serving {deployment.title}: {prefect}/v2/deployments/deployment/{deployment.id}"
        for deployment in deployments
        if not deployment.is_recipe
    ]
    if recipes := [deployment.title for deployment in deployments if deployment.is_recipe]:
        lines.append(f"Serving the recipes: {', '.join(recipes)}.")
    print(*lines, "Ctrl-C stops everything.", sep="\n", file=sys.stderr)


def _users_logins(host: str) -> dict[str, str | None]:
    """Those that the user has set. Any address but a local one needs both."""
    prefect, mlflow = os.environ.get("PREFECT_SERVER_API_AUTH_STRING"), mlflow_login()
    if prefect is not None and not all(prefect.partition(":")):
        raise InputError("PREFECT_SERVER_API_AUTH_STRING should be USER:PASSWORD.")
    missing = [] if prefect else ["PREFECT_SERVER_API_AUTH_STRING (as USER:PASSWORD)"]
    missing += [] if mlflow else ["MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"]
    if missing and host not in LOCAL_HOSTS:
        raise InputError(
            f"--host {host}: whoever reaches these servers can run code on this machine, so they "
            f"need passwords. Set {', '.join(missing)}; or stay on 127.0.0.1 and use an SSH tunnel."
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
        port, url = getattr(options, f"{name}_port"), web_url(configured[name] or "")
        if url and not _means_ours(url, name, host, PORTS[name] if port is None else port):
            urls[name] = url.removesuffix("/api")
            continue
        if url and name == "mlflow":
            del os.environ["MLFLOW_TRACKING_URI"]
        listeners[name] = stack.enter_context(listen(name, host, port))
        urls[name] = _url(socket.gethostname() if host in EVERY_ADDRESS else host, listeners[name])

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
        login = logins["mlflow"] or generated_login(workspace)
        servers["mlflow"] = MlflowServer(workspace, listener, login)
        stack.callback(servers["mlflow"].stop)
    return servers, urls


def _means_ours(url: str, server: str, host: str, port: int) -> bool:
    """Whether a setting names the very server that `up` was asked to start, and none is there."""
    names = (*LOCAL_HOSTS, host, socket.gethostname().lower())
    try:
        if urlsplit(url).hostname not in names or urlsplit(url).port != port:
            return False
        listen(server, host, port).close()
    except (InputError, ValueError):
        return False
    return True


def _url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextmanager
def _only_up(workspace: Workspace) -> Iterator[None]:
    try:
        held = workspace.lock("up").acquire(timeout=0.5)  # `running_note` takes it for a moment
    except Timeout:
        where = f", at {url}" if (url := read_note(workspace).get("prefect")) else ""
        raise InputError(f"`demoflow up` is already running on {workspace.root}{where}.") from None
    with held:
        (workspace.root / "up.json").unlink(missing_ok=True)
        yield


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """They are only noted, so that a stop never falls between claiming a run and starting it."""
    received, numbers = [], [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            before = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, before)
        yield received
