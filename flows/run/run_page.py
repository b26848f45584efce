"""What a finished run shows in Prefect: the description of its result, its links and its curves."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ...artifacts.store.journal import JournalReader
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import markdown_text
from ...tasks.follower import on_page
from ...tasks.runtime import Runtime
from ..servers.links import prefect_address, prefect_link
from ..terminal.description import Block, Description, Table, as_markdown
from .curves import Curve, draw_curves
from .events import emit_decision
from .execution import Execution, raise_if_failed
from .form_links import with_forms
from .narrow_tables import narrow_tables
from .page_links import address_of, dataset_addresses, details
from .relinking import note_address

MAX_PANELS, MAX_LINES = 12, 10
CURVES = {
    "expert": ["validation_score"],
    "student": ["validation_score", "training_success", "training_return", "loss"],
}


def conclude_run(
    executions: Sequence[Execution],
    result: Mapping[str, Any],
    description: Description,
    runtime: Runtime,
) -> State:
    """Call from inside a flow, after `execute`. It returns this state, which holds `result`."""
    workspace, asked = runtime.workspace, executions[0].invocation
    decisions = [decision for execution in executions for decision in execution.promotions]
    for decision in decisions:
        emit_decision(decision, workspace)
    errors = {error: title for each in executions for error, title in each.errors.items()}
    failures = [f"Failed: {title}: {error}" for error, title in errors.items()]
    blocks = with_forms(description, decisions, workspace, asked["source"] if asked else None)
    publish(
        description.headline,
        [*failures, details(executions, runtime), *blocks],
        workspace,
        datasets=dataset_addresses(executions, workspace),
        curves=_curves(executions[0]) if len(executions) == 1 else {},
    )
    raise_if_failed(executions, result)
    return Completed(message=description.headline, data=result)


def publish(
    headline: str,
    blocks: Sequence[Block],
    workspace: Workspace,
    *,
    datasets: Mapping[str, str] | None = None,
    curves: Mapping[str, Sequence[Curve]] | None = None,
) -> None:
    """As the artifact `results`."""
    fitted: list[Block] = []
    for block in blocks:
        fitted += narrow_tables(block) if isinstance(block, Table) else [block]
    page = as_markdown(fitted, lambda target: address_of(target, workspace, datasets or {}))
    if curves:
        image = base64.b64encode(draw_curves(curves).encode()).decode()
        page += f"\n\n![Learning curves](data:image/svg+xml;base64,{image})"
    about = markdown_text(headline)
    if artifact := on_page(lambda: create_markdown_artifact(page, "results", about)):
        note_address(workspace, cast(UUID, artifact))
        link = prefect_link(prefect_address(workspace), f"artifacts/artifact/{artifact}")
        get_run_logger().info("%s The results are under Artifacts: %s", headline, link)


def _curves(execution: Execution) -> dict[str, list[Curve]]:
    """A panel for each trained policy's score and loss, with a line for each seed."""
    panels: dict[str, list[Curve]] = {}
    for node in execution.nodes:
        is_shown = node.seed in execution.experiment.seeds[:MAX_LINES] and not node.stage.task
        if node.output and node.stage.kind in CURVES and is_shown:
            points, _ = JournalReader(node.output.folder).read()
            for name in CURVES[node.stage.kind]:
                if len(curve := [(p.step, p.value) for p in points if p.name == name]) > 1:
                    title = f"{node.stage.name}: {name.replace('_', ' ')}"
                    panels.setdefault(title, []).append(curve)
    return dict(list(panels.items())[:MAX_PANELS])
