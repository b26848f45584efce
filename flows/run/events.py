"""The events that automations can tell a team about. Each payload has a `message` and a `url`."""

import contextlib
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.events.filters import EventFilter
from prefect.runtime import flow_run as this_run

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.redaction import redact
from ...tasks.follower import on_page
from ..servers.links import prefect_address
from ..servers.prefect_api import is_temporary
from ..terminal.documents import Decision, Rollback
from ..terminal.promotion_description import describe_promotion, describe_rollback

ACTION_SECONDS = 15


def emit_decision(decision: Decision, workspace: Workspace) -> None:
    """Call from inside a flow. One that an earlier run made has been told already."""
    if not decision["decided"]:
        return
    if decision["promoted"]:
        event = "champion.promoted"
    else:
        event = "challenger.waiting" if decision["challenger"] else "challenger.refused"
    message = f"{describe_promotion(decision).headline} {decision['reason']}"
    _emit_for_model(event, decision["candidate"], message, decision, workspace)


def emit_rollback(result: Rollback, workspace: Workspace) -> None:
    message = describe_rollback(result).headline
    _emit_for_model("champion.rolled-back", result["previous"], message, result, workspace)


def emit_failure(run: FlowRun, state: State, workspace: Workspace) -> None:
    resource = {
        "prefect.resource.id": f"prefect.flow-run.{run.id}",
        "prefect.resource.name": run.name,
    }
    message = redact(f"{run.name} failed. {state.message}")
    payload = {"message": message, "url": _run_url(run.id, workspace)}
    _emit("run.failed", resource, payload, workspace)


def emit_run_failed(flow: object, flow_run: FlowRun, state: State) -> None:
    """The `on_failure` hook of every flow."""
    given = None if flow_run.deployment_id else flow_run.parameters.get("workspace")
    emit_failure(flow_run, state, Workspace.find(given))


def _emit_for_model(
    event: str, uri: str, message: str, document: Mapping[str, Any], workspace: Workspace
) -> None:
    name = uri.split("/")[1]
    resource = {"prefect.resource.id": f"demoflow.model.{name}", "prefect.resource.name": name}
    payload = {**document, "message": message, "url": _run_url(this_run.id, workspace)}
    _emit(event, resource, payload, workspace)
    on_page(lambda: _tag_this_run(event.replace(".", " ")))


def _tag_this_run(tag: str) -> None:
    """Lists of runs show tags, and no messages."""
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(this_run.id))
        client.update_flow_run(run.id, tags={*run.tags, tag})


def _emit(event: str, resource: dict[str, str], payload: Any, workspace: Workspace) -> None:
    emitted = emit_event(f"demoflow.{event}", resource, payload=payload)
    if emitted and is_temporary(workspace):
        with contextlib.suppress(httpx.HTTPError):
            _wait_for_automations(emitted.occurred)


def _wait_for_automations(since: datetime) -> None:
    """A temporary server would be stopped before it has told anyone."""
    ends = ["prefect.automation.action.executed", "prefect.automation.action.failed"]
    span = {"since": since, "until": since + timedelta(days=1)}
    acted = EventFilter.model_validate({"event": {"name": ends}, "occurred": span})
    deadline = time.monotonic() + ACTION_SECONDS
    with get_client(sync_client=True) as client:
        if any(automation.enabled for automation in client.read_automations()):
            while time.monotonic() < deadline and not client.read_events(acted, limit=1).events:
                time.sleep(0.5)


def _run_url(run_id: object, workspace: Workspace) -> str:
    return f"{prefect_address(workspace)}/v2/runs/flow-run/{run_id}"
