"""`demoflow run`, `plan` and `recipes`."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError, suggest
from ..settings.jobs import check_jobs
from ..settings.recipe_book import recipe_files, summary
from ..settings.seed_ranges import expand_seeds
from ..terminal.json_values import valid_json
from .arguments import Parser, add_command, print_json
from .decision_commands import show

if TYPE_CHECKING:
    from ..run.workspace_flow import WorkspaceFlow
    from ..settings.experiment import Experiment
    from ..terminal.documents import RunDocument


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "run", run)
    add_experiment_arguments(parser)
    add_compute_arguments(parser)
    parser = add_command(commands, "plan", plan)
    add_experiment_arguments(parser)
    parser.add_argument("--graph", action="store_true", help="draw which stage depends on which")
    parser = add_command(commands, "recipes", recipes, json=False)
    parser.add_argument("name", nargs="?", metavar="NAME")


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
        "--seeds",
        type=lambda text: expand_seeds(text.split(",")),
        metavar="0,1,2",
        help="in place of the file's; 0-2 says the same",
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


def add_compute_arguments(parser: Parser, cluster: bool = True) -> None:
    about = "stages computed at once (default: the file's `jobs`, else 1 or a cluster's threads)"
    parser.add_argument("--jobs", type=int, metavar="N", help=about)
    if cluster:
        parser.add_argument("--cluster", metavar="ADDRESS", help="compute on this Dask scheduler")


def experiment_in(arguments: Namespace) -> tuple[str, list[str], list[str] | None, str | None]:
    """Its source, overrides, seeds and workspace."""
    return arguments.experiment, arguments.set, arguments.seeds, arguments.workspace


def call_flow(
    flow: "WorkspaceFlow",
    resolved: object,
    experiment: "Experiment",
    arguments: Namespace,
    show: Callable[[Any], None],
    own: Sequence[str],
) -> Any:
    """With the arguments that all flows take, and its `own`. A failure shows what did finish."""
    from ..run.execution import RunFailed

    try:
        return flow.call_resolved(
            resolved,
            overrides=arguments.set,
            seeds=list(experiment.seeds),
            workspace=str(experiment.workspace.root),
            **{name: vars(arguments)[name] for name in ("experiment", "jobs", *own)},
        )
    except RunFailed as failure:
        show(failure.result)
        raise


def run(arguments: Namespace) -> None:
    """Run an experiment. Only what has changed is computed."""
    from ..plan.graph import resolve
    from ..run.cluster import assuming_gpu
    from ..run.startup import run_command, starting_if_first
    from ..settings.experiment import load_experiment
    from ..terminal.run_description import describe_run

    check_jobs(arguments.jobs)
    shown = partial(show, describe=describe_run, as_json=arguments.json)

    def flow() -> "RunDocument":
        from ..run.experiment_flow import run_experiment

        own = ["refresh", "cluster"]
        return valid_json(call_flow(run_experiment, graph, experiment, arguments, shown, own))

    with ExitStack() as stack:
        with assuming_gpu(arguments.cluster):  # wrong input is refused before any server starts
            experiment = load_experiment(*experiment_in(arguments))
            graph = resolve(
                experiment,
                arguments.refresh,
                on_checked=lambda checked: stack.enter_context(starting_if_first(checked)),
            )
        options = {"jobs": arguments.jobs, "cluster": arguments.cluster, "as_json": arguments.json}
        run_command(graph, flow, shown, **options)


def plan(arguments: Namespace) -> None:
    """Say what a run would compute, what is cached, and what has changed."""
    from ..plan.drawing import draw
    from ..plan.forecast import plan as make_plan
    from ..plan.forecast import with_tasks_as_one
    from ..plan.graph import load_graph
    from ..terminal.tables import print_plan

    graph = load_graph(*experiment_in(arguments), arguments.refresh)
    if arguments.json:
        print_json(make_plan(graph))
    elif arguments.graph:
        print(draw(graph.stages))
    else:
        print_plan(with_tasks_as_one(make_plan(graph)))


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
