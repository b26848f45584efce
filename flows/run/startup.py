"""All that makes a run start sooner. None of it changes a result.

Starting Prefect and MLflow takes seconds. So a run that would compute nothing is answered from its
receipt, and any other starts its workers, Prefect's server and MLflow side by side.
"""

import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from functools import cache

from ...artifacts.store.up_state import running_state
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.machine import usable_cores
from ...tasks.prefect_adapter import configured_api
from ...tasks.workers.pool import started_early
from ..plan.forecast import cached_outputs
from ..plan.graph import Graph
from ..servers.prefect_api import quiet_prefect_api, server_started_early
from ..servers.process import collect_garbage_less_often
from ..settings.experiment import Experiment
from ..terminal.documents import RunDocument
from ..terminal.json_values import valid_json
from .receipts import result_from_receipt


@contextlib.contextmanager
def starting_if_first(experiment: Experiment) -> Iterator[None]:
    """Enter once it has passed its checks. A workspace's first run is sure to need a server."""
    if experiment.workspace.stages.is_dir() or _has_server(experiment.workspace):
        yield
    else:
        _announce(experiment.name)
        with server_started_early(experiment.workspace):
            yield


def run_command(
    graph: Graph,
    flow: Callable[[], RunDocument],
    show: Callable[[RunDocument], None],
    *,
    jobs: int | None,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Does what `show(flow())` does, for the command line."""
    experiment, has_server = graph.experiment, _has_server(graph.experiment.workspace)
    # With a server, the JSON must name the new run in MLflow, so it waits for the flow.
    shown = None if cluster or (has_server and as_json) else result_from_receipt(graph)
    if shown:
        show(shown)
        sys.stdout.flush()
        if not has_server:
            return
    workers = 0 if shown or cluster or _is_cached(graph) else jobs or experiment.jobs or 1
    with head_start(experiment.workspace, workers, experiment.name):
        # If it is shown already, the flow runs only so that it appears in the UIs.
        with contextlib.redirect_stderr(io.StringIO()) if shown else contextlib.nullcontext():
            result = flow()
        if not shown or result["scores"] != valid_json(shown["scores"]):
            show(result)
        sys.stdout.flush()  # stopping the server takes a moment


def run_function(graph: Graph, flow: Callable[[], RunDocument]) -> RunDocument:
    """Does what `flow()` does, for a call from Python."""
    if _has_server(graph.experiment.workspace):
        return flow()
    if result := result_from_receipt(graph):
        return result
    with started_early(0 if _is_cached(graph) else 1):
        return flow()


@contextlib.contextmanager
def head_start(workspace: Workspace, workers: int, name: str) -> Iterator[None]:
    """For a command, before it imports a flow. `workers` are those that it is sure to need."""
    workspace.create()
    collect_garbage_less_often()
    sys.setswitchinterval(0.001)  # or MLflow's thread would hold up each small step of a task
    if "prefect.task_engine" in sys.modules:  # there is no wait for them to use
        workers = 0
    if workers:
        _announce(name)
    with contextlib.ExitStack() as stack:

        @cache
        def start_workers() -> None:
            stack.enter_context(started_early(min(workers, usable_cores())))

        def meanwhile() -> None:
            for name in ("prefect.main", "demoflow.flows.run.experiment_flow"):
                importlib.import_module(name)
            start_workers()

        if usable_cores() > 2 or _has_server(workspace):  # else the server, the slowest, goes first
            start_workers()
        stack.enter_context(quiet_prefect_api(workspace, meanwhile))
        yield


@cache  # once is enough
def _announce(name: str) -> None:
    print(f"{name}: starting", file=sys.stderr)


def _has_server(workspace: Workspace) -> bool:
    """Whether a Prefect server is there already, where someone may look for the run."""
    return bool(configured_api() or running_state(workspace))


def _is_cached(graph: Graph) -> bool:
    if graph.refreshed:
        return False
    with cached_outputs(graph) as hits:
        return hits is not None
