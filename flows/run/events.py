"""The events that automations can tell a team about. Each payload has a `message` and a `url`."""

from collections.abc import Mapping
from typing import Any

from prefect.client.schemas.objects import FlowRun, State
from prefect.events import emit_event
from prefect.runtime import flow_run as this_run

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.redaction import redact
from ..servers.links import prefect_address
from ..terminal.documents import Decision, Rollback
from ..terminal.promotion_description import describe_promotion, describe_rollback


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
    emit_event("demoflow.run.failed", resource, payload=payload)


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
    emit_event(f"demoflow.{event}", resource, payload=payload)


def _run_url(run_id: object, workspace: Workspace) -> str:
    return f"{prefect_address(workspace)}/v2/runs/flow-run/{run_id}"
