"""The links on a run's page. They work from any browser that reaches the two servers."""

from collections.abc import Mapping, Sequence
from functools import partial
from urllib.parse import quote

from ...artifacts.store.reports import keep_results
from ...artifacts.store.results import read_results
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.runs import log_report
from ...artifacts.tracking.students_view import students_page
from ...rl_core.base.errors import DemoflowError
from ...tasks.follower import warn
from ...tasks.runtime import Runtime
from ..servers.links import PAGES, has_own_mlflow, mlflow_link, mlflow_url
from ..servers.prefect_api import is_temporary
from ..terminal.description import Links
from .execution import Execution

MAX_COMPARED = 50


def address_of(target: str, workspace: Workspace, datasets: Mapping[str, str]) -> str | None:
    """Of a description's link. `datasets` are the addresses of those that a run has."""
    if target.startswith(("/", "http://", "https://")):
        return target
    if not target.startswith("models:/"):
        return datasets.get(target)
    name, _, version = target.removeprefix("models:/").partition("/")
    page = f"models/{quote(name)}/versions/{quote(version)}"
    return mlflow_link(mlflow_url(workspace, on_page=True), page) if version.isdigit() else None


def dataset_addresses(executions: Sequence[Execution], workspace: Workspace) -> dict[str, str]:
    """A view of each one's episodes; or on the user's own MLflow, the run that made it."""
    mlflow, is_own, addresses = mlflow_url(workspace, on_page=True), has_own_mlflow(workspace), {}
    for node in (node for execution in executions for node in execution.nodes):
        if node.stage.kind == "demos" and node.output:
            ref = node.output.ref
            if is_own:
                addresses[f"datasets:/{ref.key}"] = (
                    f"{mlflow}{PAGES}/dataset/{ref.key}-{ref.digest}/"
                )
            elif node.parent and node.run_id:
                page = f"experiments/{node.parent.experiment_id}/runs/{node.run_id}"
                addresses[f"datasets:/{ref.key}"] = mlflow_link(mlflow, page)
    return addresses


def details(executions: Sequence[Execution], runtime: Runtime) -> Links:
    """The report, and the run in MLflow."""
    mlflow, links = mlflow_url(runtime.workspace, on_page=True), {}
    if report := _report(executions[0], runtime):
        links["the report"] = report
    if parent := executions[0].parent:
        runs = f"experiments/{parent.experiment_id}/runs"
        if len(executions) == 1:
            links["this run in MLflow"] = mlflow_link(mlflow, f"{runs}/{parent.run_id}")
        links["all runs"] = mlflow_link(mlflow, runs)
        nodes = (node for execution in executions for node in execution.nodes)
        students = [node.run_id for node in nodes if node.stage.kind == "student" and node.run_id]
        if len(students := list(dict.fromkeys(students))[:MAX_COMPARED]) > 1:
            compared = partial(students_page, experiment_id=parent.experiment_id, run_ids=students)
            if page := runtime.mlflow.track(compared):
                links["compare the students"] = mlflow_link(mlflow, *page)
    return Links("Open", links)


def _report(execution: Execution, runtime: Runtime) -> str | None:
    """Our own MLflow server writes it when it is opened. The user's must be given it now."""
    workspace, name, parent = runtime.workspace, execution.experiment.name, execution.parent
    mlflow = mlflow_url(workspace, on_page=True)
    try:
        variants = read_results(workspace, name)
        if variants[0]["mlflow_run_id"] != (parent and parent.run_id):
            return None  # another run of this experiment has just ended
        if has_own_mlflow(workspace):
            return f"{mlflow}{PAGES}/report/{keep_results(workspace, name, variants)}/"
        if is_temporary(workspace) or not (parent and execution.recorded):
            return None
        from ..report.sections import report_page

        page = report_page(name, variants, workspace, 0, False, runtime.listener)
        log_report(workspace, parent.run_id, page)
    except (DemoflowError, OSError) as error:
        warn(runtime, f"The run's page has no report. {error}")
        return None
    run = f"experiments/{parent.experiment_id}/runs/{parent.run_id}"
    return mlflow_link(mlflow, f"{run}/artifacts/report.html")
