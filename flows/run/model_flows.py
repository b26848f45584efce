"""The pages and events of an evaluation, a promotion and a rollback.

As a program, it publishes those that terminals have left in the workspace.
"""

from typing import Any

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from ...artifacts.store.files import read_sealed
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.child_process import exit_with_parent
from ..servers.prefect_api import quiet_prefect_api
from ..terminal.promotion_description import describe_promotion, describe_rollback
from ..terminal.run_description import describe_evaluation
from .events import emit_decision, emit_rollback, emit_run_failed
from .form_links import with_forms
from .from_terminal import VERSION, Action, Outcome, waiting_outcomes
from .run_page import publish

DESCRIBE = {
    "evaluate": describe_evaluation,
    "promote": describe_promotion,
    "rollback": describe_rollback,
}


def conclude(action: Action, document: Any, workspace: Workspace) -> State:
    """Call from inside a flow, which should return this state."""
    description = DESCRIBE[action](document)
    decisions = [document] if action == "promote" else []
    for decision in decisions:
        emit_decision(decision, workspace)
    if action == "rollback":
        emit_rollback(document, workspace)
    publish(description.headline, with_forms(description, decisions, workspace), workspace)
    return Completed(message=description.headline)


def publish_outcome(outcome: Outcome, workspace: Workspace) -> None:
    """As a run of its own."""
    action, model = outcome["action"], outcome["model"]
    name = f"{action} {model.removeprefix('models:/')}: from a terminal"

    @flow(
        name=f"demoflow-{action}",
        flow_run_name=lambda: name,
        persist_result=False,
        on_failure=[emit_run_failed],
    )
    def from_terminal(model: str, workspace: str) -> State:
        get_run_logger().info("This was started in a terminal, at %s.", outcome["time"])
        if error := outcome["error"]:
            get_run_logger().error(error)
            return Failed(message=error)
        return conclude(action, outcome["document"], Workspace.find(workspace))

    from_terminal(model, str(workspace.root), return_state=True)


def main() -> None:
    exit_with_parent()
    with quiet_prefect_api(workspace := Workspace.find()):
        for file in waiting_outcomes(workspace):
            try:
                outcome: Any = read_sealed(file, "outcome", VERSION)
            finally:  # first, so that the team is never told twice
                file.unlink()
            publish_outcome(outcome, workspace)


if __name__ == "__main__":
    main()
