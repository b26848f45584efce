"""What our flows share: they bring a Prefect server if there is none."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ...artifacts.interop.remote.downloads import downloading_once
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.redaction import redact
from ..servers.prefect_api import prefect_api
from ..settings.jobs import MAX_JOBS
from .execution import RunFailed
from .full_disk import explaining_a_full_disk
from .naming import run_name
from .startup import warm_up

TASK_RUNNER: Any = ThreadPoolTaskRunner(max_workers=MAX_JOBS)  # a thread only watches a worker


class WorkspaceFlow(Flow):
    """A flow that, called with no Prefect server configured, uses its `workspace`'s own."""

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> "WorkspaceFlow":
        # Its entrypoint is the flow, which takes the function's name without the underscore.
        function.__name__ = function.__qualname__ = function.__name__.lstrip("_")
        return cls(
            function, name, flow_run_name=_run_name, task_runner=TASK_RUNNER, persist_result=False
        )

    @downloading_once()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        workspace = Workspace.find(self.given(args, kwargs).get("workspace"))
        with (
            explaining_a_full_disk(workspace, RunFailed),
            prefect_api(workspace, lambda: warm_up(workspace)),
        ):
            return super().__call__(*args, **kwargs)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, less those that are Prefect's."""
        ours = {k: v for k, v in kwargs.items() if k not in ("return_state", "wait_for")}
        return inspect.signature(self.fn).bind_partial(*args, **ours).arguments

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """As the run's page shows them."""
        text = json.dumps(parameters, default=str, skipkeys=True)
        return redact(json.loads(text, parse_constant=str))  # JSON has no NaN or Infinity


def _run_name() -> str:
    given = flow_run.parameters
    source = given["experiment"]
    name = source.get("name", "experiment") if isinstance(source, dict) else Path(source).stem
    changes = [*(given.get("overrides") or ()), *given.get("grid", ()), *given.get("params", ())]
    return run_name(str(name), given.get("seeds") or (), changes)
