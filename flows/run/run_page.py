"""What a finished run shows in Prefect: its results, its curves, and links to MLflow."""

import base64
import json
from collections.abc import Sequence
from urllib.parse import quote

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from ...artifacts.store.journal import JournalReader
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.text import markdown_text
from ...tasks.follower import on_page
from ..servers.links import mlflow_link, mlflow_url
from ..terminal.tables import score_rows, tabulate
from .curves import Curve, draw_curves
from .execution import Execution

MAX_PANELS, MAX_LINES = 12, 10
CURVES = {"expert": ["validation_score"], "student": ["validation_score", "loss"]}


def publish_results(executions: Sequence[Execution], workspace: Workspace) -> None:
    """Call from inside a flow, after `execute`."""
    for execution in executions:
        page = _page(execution, mlflow_url(workspace))
        about = markdown_text(f"{execution.experiment.name} {execution.label}")
        on_page(lambda p=page, a=about: create_markdown_artifact(p, key="results", description=a))
    if parent := next((execution.parent for execution in executions if execution.parent), None):
        page = f"experiments/{parent.experiment_id}/runs"
        if len(executions) == 1:
            page += f"/{parent.run_id}"
        get_run_logger().info(
            "The results are in MLflow: %s", mlflow_link(mlflow_url(workspace), page)
        )


def _page(execution: Execution, mlflow: str) -> str:
    result = execution.result()
    headings, rows = tabulate(score_rows(result))
    parts = [f"**Failed:** {markdown_text(error)}" for error in result.get("errors", ())]
    if rows:
        cells = [[_cell(text, mlflow) for text in row] for row in rows]
        lines = [headings, ["---"] * len(headings), *cells]
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        for row in rows:
            facts = (f"{name} {text}" for name, text in zip(headings, row, strict=True) if text)
            get_run_logger().info(", ".join(facts))
    if parent := execution.parent:
        runs = f"experiments/{parent.experiment_id}/runs"
        links = {
            "this run": mlflow_link(mlflow, f"{runs}/{parent.run_id}"),
            "all runs": mlflow_link(mlflow, runs),
        }
        students = [n.run_id for n in execution.nodes if n.stage.kind == "student" and n.run_id]
        if len(students := list(dict.fromkeys(students))[:50]) > 1:
            links["compare the students"] = mlflow_link(
                mlflow,
                "compare-runs",
                f"runs={_as_list(students)}",
                f"experiments={_as_list([parent.experiment_id])}",
            )
        parts.append("In MLflow: " + " · ".join(f"[{k}]({url})" for k, url in links.items()))
    if panels := _curves(execution):
        image = base64.b64encode(draw_curves(panels).encode()).decode()
        parts.append(f"![Learning curves](data:image/svg+xml;base64,{image})")
    return "\n\n".join(parts)


def _cell(text: str, mlflow: str) -> str:
    if not text.startswith("models:/"):
        return markdown_text(text)
    name, _, version = text.removeprefix("models:/").partition("/")
    link = mlflow_link(mlflow, f"models/{quote(name)}/versions/{version}")
    return f"[{markdown_text(text)}]({link})"


def _as_list(ids: Sequence[str]) -> str:
    return quote(json.dumps(ids, separators=(",", ":")))


def _curves(execution: Execution) -> dict[str, list[Curve]]:
    """A panel for each trained policy's score and loss, with a line for each seed."""
    panels: dict[str, list[Curve]] = {}
    for node in execution.nodes:
        if node.output and node.seed in execution.experiment.seeds[:MAX_LINES]:
            points, _ = JournalReader(node.output.folder).read()
            for name in CURVES.get(node.stage.kind, ()):
                if len(curve := [(p.step, p.value) for p in points if p.name == name]) > 1:
                    title = f"{node.stage.name}: {name.replace('_', ' ')}"
                    panels.setdefault(title, []).append(curve)
    return dict(list(panels.items())[:MAX_PANELS])
