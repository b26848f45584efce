"""Run the stages of one or more experiments as Prefect tasks, each when its inputs are ready."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, urlencode
from uuid import UUID

from prefect import get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.runtime import flow_run

from ...artifacts.store.outputs import Output, Ref, Slot
from ...artifacts.tracking.runs import Parent
from ...rl_core.base.errors import DemoflowError, StageError
from ...tasks.follower import warn_once
from ...tasks.runtime import Runtime
from ...tasks.stage import Stage
from ...tasks.stage_task import Request, task_for
from ...tasks.workers.process import explain
from ..servers.links import mlflow_link, mlflow_url

ALWAYS_COMPUTED = (
    "The cache cannot see what that gives, so every run computes this stage. If the result depends "
    "only on its settings and listed files, set assume_unchanged = true."
)


@dataclass(eq=False)
class Node:
    """A stage for one seed, and what became of it."""

    stage: Stage
    seed: int
    title: str  # in the terminal and in Prefect
    label: str  # in MLflow: its seed, and the overrides that reach it
    refresh: bool
    chain: "dict[str, Node]" = field(repr=False)  # this seed's nodes, by name
    group_title: str = ""  # if the terminal shows it as one with the other tasks' stages

    reasons: list[str] = field(default_factory=list)  # why it is not cached
    output: Output | None = None
    cached: bool = False
    seconds: float = 0.0
    parent: Parent | None = None
    run_id: str | None = None
    model_uri: str | None = None
    task_run_id: UUID | None = None
    error: DemoflowError | None = None

    @property
    def inputs(self) -> "dict[str, Node]":
        return {role: self.chain[name] for role, name in self.stage.inputs.items()}

    @property
    def ancestors(self) -> "list[Node]":
        """The nearest first."""
        inputs = list(self.inputs.values())
        return list(dict.fromkeys(inputs + [far for near in inputs for far in near.ancestors]))

    @property
    def metrics(self) -> dict[str, Any]:
        return self.output.metrics if self.output else {}


def run_nodes(
    nodes: Sequence[Node], jobs: int, runtime: Runtime, on_start: Callable[[Node], None]
) -> Iterator[Node]:
    """Yields each as it is done. A failure is left on its node, and stops what depends on it."""
    runtime.mlflow.backlog.add(lambda: _log_charts_link(nodes, runtime))
    pending = in_starting_order(nodes, jobs)
    running: dict[str, tuple[Node, PrefectFuture, float]] = {}  # by key, with its start time
    finished: queue.SimpleQueue[str] = queue.SimpleQueue()
    settled: dict[str, DemoflowError | None] = {}  # by key: chains may share a stage
    while True:
        for node in list(pending):
            if len(running) >= jobs:
                break
            inputs = {role: n.output.ref for role, n in node.inputs.items() if n.output}
            if len(inputs) < len(node.stage.inputs):
                continue
            if (key := node.stage.key(inputs)) in running:
                continue
            pending.remove(node)
            if error := settled.get(key):
                node.error = error
                continue
            runtime.pin(key)
            on_start(node)
            started = time.perf_counter()
            future = _submit(node, inputs, node.refresh and key not in settled, runtime)
            running[key] = (node, future, started)
            future.add_done_callback(lambda _, key=key: finished.put(key))
        if not running:
            return
        node, future, started = running.pop(key := finished.get())
        node.seconds = time.perf_counter() - started
        _settle(node, future, runtime)
        settled[key] = node.error
        if node.output:
            yield node


def in_starting_order(nodes: Sequence[Node], jobs: int) -> list[Node]:
    """Seed by seed, so that results come early.

    With several jobs, a stage starts sooner the longer the path that waits for it. Otherwise the
    last seed's would run alone. Evaluations, for which nothing waits, fill the gaps at the end.
    """
    places = {chain: i for i, chain in enumerate(dict.fromkeys(id(node.chain) for node in nodes))}
    waiting = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        for earlier in node.inputs.values():
            waiting[earlier] = max(waiting[earlier], waiting[node] + 1)
    order = sorted(nodes, key=lambda n: places[id(n.chain)] - 2 * (jobs - 1) * waiting[n])
    # Imports come first, so that data that does not fit is refused before anything trains.
    return sorted(order, key=lambda node: "sources" not in node.stage.details)


def _log_charts_link(nodes: Sequence[Node], runtime: Runtime) -> None:
    if not (parent := next((node.parent for node in nodes if node.parent), None)):
        return
    view = {
        "searchFilter": f"tags.`demoflow.command` = '{parent.command}'",
        "orderByKey": "tags.`mlflow.runName`",  # by date, stages are hidden under their parent
        "compareRunsMode": "CHART",
    }
    page = f"experiments/{parent.experiment_id}/runs"
    link = mlflow_link(mlflow_url(runtime.workspace), page, urlencode(view, quote_via=quote))
    get_run_logger().info("Live curves are in MLflow: %s", link)


def _submit(node: Node, inputs: dict[str, Ref], refresh: bool, runtime: Runtime) -> PrefectFuture:
    flow, stage = FlowRunContext.get(), replace(node.stage, run=str(flow_run.id))
    assert flow
    parent: Any = runtime.mlflow.backlog.add(
        lambda: node.parent
    )  # once the earlier records are made
    if runtime.cluster:  # to which no future can be sent
        parent = parent.result()
    request = Request(stage, inputs, node.title, runtime.workspace, parent, refresh, runtime.origin)
    # These only draw the arrows on the run's page: the inputs are there already.
    earlier = [TaskRunResult(id=n.task_run_id) for n in node.inputs.values() if n.task_run_id]
    arrows = {"request": set(earlier)}
    runner: Any = runtime.cluster or flow.task_runner
    future = runner.submit(task_for(request), {"request": request}, None, arrows)
    node.task_run_id = future.task_run_id
    return future


def _settle(node: Node, future: PrefectFuture, runtime: Runtime) -> None:
    try:
        result = future.result()
    except Exception as error:
        node.error = error if isinstance(error, DemoflowError) else StageError(explain(error))
        get_run_logger().error("%s: %s", node.title, node.error)
        runtime.listener.ended(node.title, "failed")
        return
    node.output = Slot(runtime.workspace, node.stage.kind, result["key"]).read()
    node.cached = future.state.name == "Cached" or not result["computed"]
    if node.cached:
        get_run_logger().info("%s: cached", node.title)
    else:  # a resumed stage's time has its earlier parts too
        node.seconds = max(node.seconds, node.output.manifest["seconds"])
    runtime.listener.ended(node.title, "cached" if node.cached else "done")
    for caution in node.output.cautions:
        warn_once(runtime, node.title, caution)
    if not node.stage.assume_unchanged:
        for read in node.output.manifest["unseen"]:
            warn_once(runtime, node.title, f"{read.name}. {ALWAYS_COMPUTED}")
