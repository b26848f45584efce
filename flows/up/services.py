"""Start a workspace's servers and its runner, and stop them all together."""

import os
import signal
import socket
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from ...artifacts.store.login import LOCAL_HOSTS, generated_login
from ...artifacts.store.workspace import Workspace, turn_telemetry_off
from ...rl_core.base.errors import InputError
from ...tasks.prefect_adapter import silence_console
from ..servers.mlflow_server import MlflowServer, mlflow_login
from ..servers.ports import PORTS
from ..servers.prefect_api import (
    bypass_proxy,
    configured_api,
    import_prefect,
    quiet_prefect_api,
    using,
)
from ..servers.prefect_server import PrefectServer
from ..servers.process import ServerProcess, listen, listen_near
from ..servers.up_note import only_up, write_note
from .deployments import Deployment

POLL_SECONDS = 1.0
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}  # and the one to call


def serve_workspace(
    workspace: Workspace, deployments: list[Deployment], options: Namespace
) -> None:
    """Until Ctrl-C or SIGTERM."""
    _check_passwords(options.host)
    turn_telemetry_off()
    workspace.create()
    with only_up(workspace), ExitStack() as stack:
        chosen = {"Prefect": os.getenv("PREFECT_SERVER_API_AUTH_STRING"), "MLflow": mlflow_login()}
        servers, urls = _start_servers(workspace, options, stack)
        generated = [server.name for server in servers if not chosen[server.name]]
        import_prefect()  # while the servers start
        from .deployment_runner import Runner

        for server in servers:
            server.wait()
        if any(isinstance(server, PrefectServer) for server in servers):
            api = os.environ["PREFECT_API_URL"]
            stack.enter_context(using(api, os.environ.get("PREFECT_API_AUTH_STRING")))
            silence_console()
        else:
            api = str(configured_api())
            stack.enter_context(quiet_prefect_api(workspace))
        ports = " ".join(str(urlsplit(urls[name.lower()]).port) for name in generated)
        write_note(workspace, api=api, login_ports=ports, **urls)
        stopping = stack.enter_context(_stop_signals())
        runner = stack.enter_context(
            Runner(workspace, deployments, options.limit, options.cluster, servers)
        )
        print(f"Prefect  {urls['prefect']}\nMLflow   {urls['mlflow']}", flush=True)
        if generated:
            only = f" ({generated[0]}'s)" * (len(generated) == 1)
            print(f"Login    {generated_login(workspace)}{only}", flush=True)
        _introduce(deployments, urls["prefect"])
        while not stopping.wait(POLL_SECONDS):
            for server in servers:
                server.check()
            runner.poll()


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


def _check_passwords(host: str) -> None:
    prefect = os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    if prefect is not None and not all(prefect.partition(":")):
        raise InputError("PREFECT_SERVER_API_AUTH_STRING should be USER:PASSWORD.")
    missing = [] if prefect else ["PREFECT_SERVER_API_AUTH_STRING (as USER:PASSWORD)"]
    missing += [] if mlflow_login() else ["MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"]
    if missing and host not in LOCAL_HOSTS:
        raise InputError(
            f"--host {host}: whoever reaches these servers can run code on this machine, so they "
            f"need passwords. Set {', '.join(missing)}; or stay on 127.0.0.1 and use an SSH tunnel."
        )


def _start_servers(
    workspace: Workspace, options: Namespace, stack: ExitStack
) -> tuple[list[ServerProcess], dict[str, str]]:
    """Those that the user has not got already, and both UIs' URLs. Points this process at them."""
    host: str = options.host
    configured = {"prefect": configured_api(), "mlflow": os.environ.get("MLFLOW_TRACKING_URI")}
    listeners: dict[str, socket.socket] = {}
    urls: dict[str, str] = {}
    for name, default in PORTS.items():
        asked, given = getattr(options, f"{name}_port"), configured[name] or ""
        port = default if asked is None else asked
        is_web = given.startswith(("http://", "https://"))
        if is_web and not _means_ours(given, host, port):
            parts = urlsplit(given)
            urls[name] = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            urls[name] = urls[name].rstrip("/").removesuffix("/api")
            continue
        if is_web and name == "mlflow":
            del os.environ["MLFLOW_TRACKING_URI"]
        listeners[name] = stack.enter_context(_listen(name, host, asked))
        urls[name] = _url(socket.gethostname() if host in EVERY_ADDRESS else host, listeners[name])

    if "prefect" in listeners:
        own_host = EVERY_ADDRESS.get(host, host)
        os.environ["PREFECT_API_URL"] = _url(own_host, listeners["prefect"]) + "/api"
        os.environ["PREFECT_UI_URL"] = urls["prefect"]
        os.environ["PREFECT_HOME"] = str(workspace.prefect_home)
        # Whoever reaches the API can run code, and any user of this machine can reach the port.
        login = os.environ.get("PREFECT_SERVER_API_AUTH_STRING") or generated_login(workspace)
        os.environ.update(PREFECT_SERVER_API_AUTH_STRING=login, PREFECT_API_AUTH_STRING=login)
        bypass_proxy(own_host)
    servers: list[ServerProcess] = []
    for name, listener in listeners.items():
        if name == "prefect":
            servers.append(PrefectServer(workspace, listener))
        else:
            login = mlflow_login() or generated_login(workspace)
            servers.append(MlflowServer(workspace, listener, login))
        stack.callback(servers[-1].stop)
    return servers, urls


def _listen(server: str, host: str, asked: int | None) -> socket.socket:
    """A port that the user named must be had. A default one may be left for another."""
    if asked is not None:
        return listen(host, asked, f"--{server}-port")
    listener = listen_near(host, PORTS[server])
    if (port := listener.getsockname()[1]) != PORTS[server]:
        print(f"Port {PORTS[server]} is taken, so {port} is used in its place.", file=sys.stderr)
    return listener


def _means_ours(url: str, host: str, port: int) -> bool:
    """Whether a setting names the very server that `up` was asked to start, and none is there."""
    names = (*LOCAL_HOSTS, host, socket.gethostname().lower())
    try:
        if urlsplit(url).hostname not in names or urlsplit(url).port != port:
            return False
        listen(host, port, "").close()
    except (InputError, ValueError):
        return False
    return True


def _url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """A flag, so that a stop never falls between claiming a run and starting it."""
    stopping, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)

    def stop(*_: object) -> None:
        # From another thread, as this one may have been interrupted holding the event's lock.
        threading.Thread(target=stopping.set).start()

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
