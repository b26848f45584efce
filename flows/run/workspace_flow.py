"""What our flows share: they bring a Prefect server if there is none."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.runtime import flow_run
from prefect.task_runners import ThreadPoolTaskRunner

from ...artifacts.interop.remote.downloads import downloading_once
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import StageError
from ...rl_core.base.redaction import redact
from ..servers.prefect_api import prefect_api
from ..settings.jobs import MAX_JOBS
from .execution import RunFailed
from .full_disk import full_disk_message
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
        try:
            with prefect_api(workspace, lambda: warm_up(workspace)):
                return super().__call__(*args, **kwargs)
        except RunFailed:
            raise
        except Exception as error:
            if message := full_disk_message(error, workspace):
                raise StageError(message) from error
            raise

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, less those that are Prefect's."""
        ours = {k: v for k, v in kwargs.items() if k not in ("return_state", "wait_for")}
        return inspect.signature(self.fn).bind_partial(*args, **ours).arguments

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """As the run's page shows them."""
        return {name: _shown(value) for name, value in parameters.items()}


def _shown(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    is_plain = value is None or (isinstance(value, int | float) and math.isfinite(value))
    return value if is_plain else redact(str(value))


def _run_name() -> str:
    given = flow_run.parameters
    source = given["experiment"]
    name = source.get("name", "experiment") if isinstance(source, dict) else Path(source).stem
    changes = [*(given.get("overrides") or ()), *given.get("grid", ()), *given.get("params", ())]
    return run_name(str(name), given.get("seeds") or (), changes)
