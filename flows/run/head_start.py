"""Start the slow things side by side: workers, Prefect's server, and MLflow's database."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.mlflow_client import connect
from ...rl_core.base.machine import usable_cores
from ...tasks.workers.pool import started_early
from ..servers.prefect_api import quiet_prefect_api
from ..servers.process import collect_garbage_less_often


@contextlib.contextmanager
def head_start(workspace: Workspace, workers: int, name: str | None) -> Iterator[None]:
    """For a command, before it imports a flow.

    `workers` are those that it is sure to need. If there are any, it says that `name` is starting.
    """
    workspace.create()
    collect_garbage_less_often()
    if "prefect.task_engine" in sys.modules:  # there is no wait for them to use
        workers = 0
    if workers and name:
        print(f"{name}: starting", file=sys.stderr)
    with (
        started_early(min(workers, usable_cores())),
        quiet_prefect_api(workspace, lambda: open_mlflow(workspace)),
    ):
        yield


def open_mlflow(workspace: Workspace) -> None:
    importlib.import_module("prefect.task_engine")
    with contextlib.suppress(Exception):  # the run will meet the same fault, and report it
        connect(workspace)
