"""`demoflow run`, `plan` and `recipes`."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError, suggest
from ..settings.jobs import check_jobs
from ..settings.recipe_book import recipe_files, summary
from .arguments import Parser, add_command, print_json

if TYPE_CHECKING:
    from ..plan.graph import Graph
    from ..settings.experiment import Experiment
    from ..terminal.documents import RunDocument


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
    parser = add_command(commands, "plan", plan)
    add_experiment_arguments(parser)
    parser.add_argument("--graph", action="store_true", help="draw which stage depends on which")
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


def graph_of(
    arguments: Namespace,
    cluster: str | None = None,
    on_checked: Callable[["Experiment"], None] | None = None,
) -> "Graph":
    """Wrong input is refused here, before any server starts."""
    from ..plan.graph import load_graph
    from ..run.cluster import assuming_gpu

    with assuming_gpu(cluster):
        return load_graph(
            arguments.experiment,
            arguments.set,
            arguments.seeds,
            arguments.workspace,
            arguments.refresh,
            on_checked,
        )


def call_flow(
    flow: Callable[..., Any],
    arguments: Namespace,
    experiment: "Experiment",
    resolved: object,
    show: Callable[[Any], None],
) -> Any:
    """With the arguments that all flows take. If a stage fails, it shows what did finish."""
    from ..run.execution import RunFailed
    from ..run.handover import handing_over

    try:
        with handing_over(resolved):
            return flow(
                experiment=arguments.experiment,
                overrides=arguments.set,
                seeds=list(experiment.seeds),
                jobs=arguments.jobs,
                workspace=str(experiment.workspace.root),
            )
    except RunFailed as failure:
        show(failure.result)
        raise


def run(arguments: Namespace) -> None:
    """Run an experiment. Only what has changed is computed."""
    from ..run.startup import announce_first_run, run_command
    from ..terminal.tables import print_scores

    check_jobs(arguments.jobs)
    graph = graph_of(arguments, arguments.cluster, announce_first_run)
    show = print_json if arguments.json else print_scores

    def flow() -> "RunDocument":
        from ..run.experiment_flow import run_experiment

        call = partial(run_experiment, refresh=arguments.refresh, cluster=arguments.cluster)
        return call_flow(call, arguments, graph.experiment, graph, show)

    run_command(
        graph, flow, show, jobs=arguments.jobs, cluster=arguments.cluster, as_json=arguments.json
    )


def plan(arguments: Namespace) -> None:
    """Say what a run would compute, what is cached, and what has changed."""
    graph = graph_of(arguments)

    from ..plan.drawing import draw
    from ..plan.forecast import plan as make_plan
    from ..terminal.tables import print_plan

    if arguments.json:
        print_json(make_plan(graph))
    elif arguments.graph:
        print(draw(graph.stages))
    else:
        print_plan(make_plan(graph))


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
