"""`demoflow run`, `plan` and `recipes`."""

import contextlib
import io
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError, suggest
from ..settings.jobs import check_jobs
from ..settings.recipe_book import recipe_files, summary
from ..terminal.json_values import valid_json
from .arguments import Parser, add_command, print_json

if TYPE_CHECKING:
    from ..settings.experiment import Experiment


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "run", run)
    add_experiment_arguments(parser)
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="stages computed at once (default: the file's `jobs`, else 1 or a cluster's threads)",
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="compute on this Dask scheduler")
    add_experiment_arguments(add_command(commands, "plan", plan))
    add_command(commands, "recipes", recipes, json=False).add_argument(
        "name", nargs="?", metavar="NAME"
    )


def add_experiment_arguments(parser: Parser, refresh: bool = True) -> None:
    parser.add_argument("experiment", metavar="EXPERIMENT", help="a recipe's name, or a file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, such as students.bc.lr=3e-4; may be repeated",
    )
    parser.add_argument(
        "--seeds", type=lambda text: text.split(","), metavar="0,1,2", help="in place of the file's"
    )
    if not refresh:
        return
    parser.add_argument(
        "--refresh",
        action="append",
        default=[],
        metavar="STAGE",
        help="compute a stage again although it is cached; may be repeated",
    )


def checked_experiment(arguments: Namespace) -> "Experiment":
    """With `check_stages`, this refuses wrong input before any server starts."""
    from ..settings.experiment import load_experiment

    experiment = load_experiment(
        arguments.experiment, arguments.set, arguments.seeds, arguments.workspace
    )

    from ..plan.preflight import check_experiment

    check_experiment(experiment)
    return experiment


def check_stages(experiment: "Experiment", refresh: list[str], cluster: str | None = None) -> None:
    from ..plan.graph import build_graph, stages_to_refresh
    from ..run.cluster import before_asking

    with before_asking(cluster):
        stages_to_refresh(build_graph(experiment, experiment.seeds[0]), refresh)


def run(arguments: Namespace) -> None:
    """Run an experiment. Only what has changed is computed."""
    experiment = checked_experiment(arguments)
    check_jobs(arguments.jobs)

    from ..servers.prefect_api import is_watched

    workspace = experiment.workspace
    watched = is_watched(workspace)
    # A first run has the longest wait. A wrong `refresh` is found only later, and gets one line.
    if is_first := not (watched or workspace.stages.is_dir() or arguments.refresh):
        print(f"{experiment.name}: starting", file=sys.stderr)
    check_stages(experiment, arguments.refresh, arguments.cluster)

    from ..run.head_start import head_start
    from ..run.receipts import Outlook, look_ahead
    from ..terminal.display import progress_display
    from ..terminal.tables import print_scores

    show = print_json if arguments.json else print_scores
    if arguments.refresh or arguments.cluster:
        outlook = Outlook(computes=not arguments.cluster)
    else:
        # A watched run's JSON must name the new run in MLflow, so it waits for the flow.
        with progress_display() as display:
            listener = None if watched and arguments.json else display
            outlook = look_ahead(experiment, arguments.experiment, arguments.set, listener)
    with contextlib.ExitStack() as stack:
        if outlook.result:
            show(outlook.result)
            if not watched:
                return
            sys.stdout.flush()
        workers = (arguments.jobs or experiment.jobs or 1) if outlook.computes else 0
        stack.enter_context(head_start(workspace, workers, None if is_first else experiment.name))
        if outlook.result:  # the flow runs only so that it shows in Prefect and MLflow
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))

        from ..run.execution import RunFailed
        from ..run.experiment_flow import run_experiment

        try:
            result = run_experiment(
                arguments.experiment,
                overrides=arguments.set,
                seeds=list(experiment.seeds),
                refresh=arguments.refresh,
                jobs=arguments.jobs,
                workspace=str(workspace.root),
                cluster=arguments.cluster,
            )
        except RunFailed as failure:
            show(failure.result)
            raise
        if not outlook.result or result["scores"] != valid_json(outlook.result["scores"]):
            show(result)
        sys.stdout.flush()  # stopping the server takes a moment


def plan(arguments: Namespace) -> None:
    """Say what a run would compute, what is cached, and what has changed."""
    experiment = checked_experiment(arguments)
    check_stages(experiment, arguments.refresh)

    from ...artifacts.store.workspace import Workspace
    from ..plan.forecast import plan as make_plan
    from ..terminal.tables import print_plan

    result = make_plan(experiment, Workspace.find(arguments.workspace), arguments.refresh)
    (print_json if arguments.json else print_plan)(result)


def recipes(arguments: Namespace) -> None:
    """List the recipes, or print one as a file to edit."""
    files = recipe_files()
    if arguments.name is None:
        for name, file in files.items():
            print(f"{name:<{max(map(len, files))}}  {summary(file)}")
    elif arguments.name in files:
        print(files[arguments.name].read_text(encoding="utf-8"), end="")
    else:
        raise InputError(f"There is no recipe '{arguments.name}'. {suggest(arguments.name, files)}")
