"""A task's side of running on a Dask cluster, where the flow is in another process."""

import os
import socket
import threading
import time
from pathlib import Path

from ..artifacts.store.workspace import Workspace
from ..rl_core.base.errors import InputError
from ..rl_core.training.devices import Hardware, hardware
from .runtime import Listener, Origin, Runtime

POLL_SECONDS = 0.5
MLFLOW_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
)


class Relay(Listener):
    """Forwards to the flow's own listener, as Dask events."""

    def __init__(self, topic: str) -> None:
        from distributed import get_worker

        self.topic, self.worker = topic, get_worker()

    def started(self, title: str) -> None:
        self.worker.log_event(self.topic, ["started", title])

    def progress(self, title: str, done: int, total: int, note: str) -> None:
        self.worker.log_event(self.topic, ["progress", title, done, total, note])

    def warning(self, message: str) -> None:
        self.worker.log_event(self.topic, ["warning", message])


_runtimes: dict[str, Runtime] = {}  # by flow, so that its stages reuse worker processes
_guard = threading.Lock()


def runtime_for(origin: Origin, workspace: Workspace) -> Runtime:
    def stop_with_flow() -> None:  # Dask cannot interrupt a task that has started
        try:
            while workspace.is_locked(origin.name):
                time.sleep(POLL_SECONDS)
        finally:
            with _guard:
                _runtimes.pop(origin.name).close()

    with _guard:
        os.environ.update(origin.environment)
        if origin.name not in _runtimes:
            _runtimes[origin.name] = Runtime(workspace, Relay(origin.name))
            threading.Thread(target=stop_with_flow, daemon=True).start()
        return _runtimes[origin.name]


def probe(root: Path, lock: str, api: str, sqlite_host: str | None, wants_gpu: bool) -> Hardware:
    """Refuse this worker if a flow cannot use it. Only if asked does it import torch for a GPU."""
    import httpx

    if not (os.access(root, os.W_OK) and Workspace(root).is_locked(lock)):
        raise InputError(
            f"does not share {root}. It needs it at that path, with working file locks"
        )
    try:
        httpx.get(f"{api.rstrip('/')}/health", timeout=10)
    except httpx.HTTPError:
        raise InputError(
            f"cannot reach Prefect at {api}. Set PREFECT_API_URL to a server that it can"
        ) from None
    if sqlite_host not in (None, socket.gethostname()):
        raise InputError(
            "is on another machine, and SQLite is not safe to share over a network. "
            "Set MLFLOW_TRACKING_URI to an MLflow server"
        )
    return hardware() if wants_gpu else Hardware()
