"""What our flows share: a Prefect server if there is none, and the runtime of their stages."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.task_runners import ThreadPoolTaskRunner

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.redaction import redact
from ...tasks.runtime import Listener, Runtime, open_runtime
from ..plan.graph import Graph
from ..servers.prefect_api import prefect_api
from ..settings.jobs import MAX_JOBS
from .cluster import computing_on
from .events import emit_run_failed
from .execution import RunFailed
from .full_disk import explaining_a_full_disk
from .naming import run_name

TASK_RUNNER: Any = ThreadPoolTaskRunner(max_workers=MAX_JOBS)  # a thread only watches a worker
# No parameter of the flow, as Prefect stores and shows those, and a cluster pickles them.
_resolved: ContextVar[Any] = ContextVar("resolved", default=None)


class WorkspaceFlow(Flow):
    """A flow that, called with no Prefect server configured, uses its `workspace`'s own."""

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> "WorkspaceFlow":
        # Its entrypoint is the flow, which takes the function's name without the underscore.
        function.__name__ = function.__qualname__ = function.__name__.lstrip("_")
        return cls(
            function,
            name,
            flow_run_name=_run_name,
            task_runner=TASK_RUNNER,
            persist_result=False,
            # Never written to. Without one, Prefect would first ask its server for the default.
            result_storage=get_current_settings().results.local_storage_path,
            on_failure=[emit_run_failed],
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        workspace = Workspace.find(self.given(args, kwargs).get("workspace"))
        with (
            explaining_a_full_disk(workspace, RunFailed),
            prefect_api(workspace),
        ):
            return super().__call__(*args, **kwargs)

    def call_resolved(self, resolved: object, /, *args: Any, **kwargs: Any) -> Any:
        """For a caller that has resolved these arguments, so that the flow need not again."""
        token = _resolved.set(resolved)
        try:
            return WorkspaceFlow.__call__(self, *args, **kwargs)
        finally:
            _resolved.reset(token)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, less those that are Prefect's."""
        ours = {k: v for k, v in kwargs.items() if k not in ("return_state", "wait_for")}
        return inspect.signature(self.fn).bind_partial(*args, **ours).arguments

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """As the run's page shows them."""
        text = json.dumps(parameters, default=str, skipkeys=True)
        return redact(json.loads(text, parse_constant=str))  # JSON has no NaN or Infinity


def already_resolved() -> Any:
    """What `call_resolved` was given. None in a flow that Prefect started."""
    return _resolved.get()


@contextmanager
def open_run(
    graph: Graph, listener: Listener, jobs: int | None, cluster: str | None = None
) -> Iterator[tuple[Runtime, int]]:
    """Call from inside a flow. Gives its runtime, and the number of stages to compute at once."""
    home = graph.experiment.workspace
    home.create()
    with open_runtime(home, listener) as runtime, computing_on(cluster, runtime, graph) as places:
        yield runtime, jobs or graph.experiment.jobs or min(places, MAX_JOBS)


def _run_name() -> str:
    given = flow_run.parameters
    source = given["experiment"]
    name = source.get("name", "experiment") if isinstance(source, dict) else Path(source).stem
    changes = [*(given.get("overrides") or ()), *given.get("grid", ()), *given.get("params", ())]
    return run_name(str(name), given.get("seeds") or (), changes)
