"""`demoflow tune` and `sweep`."""

from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..settings.jobs import check_jobs
from ..settings.tuning import check_tuning
from .arguments import add_command
from .decision_commands import show
from .experiment_commands import (
    add_compute_arguments,
    add_experiment_arguments,
    call_flow,
    experiment_in,
)

if TYPE_CHECKING:
    from ..terminal.description import Description


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "tune", tune)
    add_experiment_arguments(parser, refresh=False)
    parser.add_argument(
        "--param",
        dest="params",
        action="append",
        required=True,
        metavar="KEY=RANGE",
        help="a setting to tune, as log:1e-4:1e-2, uniform:0:1, int:1:8, logint:8:512 or a list "
        "such as 64,128; may be repeated",
    )
    parser.add_argument("--trials", type=int, default=20, metavar="N", help="default: 20")
    parser.add_argument(
        "--policy", metavar="NAME", help="whose score counts; default: the one that is tuned"
    )
    parser.add_argument(
        "--batch", type=int, default=4, metavar="N", help="trials chosen at a time; default: 4"
    )
    parser.add_argument("--sampler", choices=["tpe", "random"], default="tpe", help="default: tpe")
    parser.add_argument(
        "--search-seed", type=int, default=0, metavar="N", help="of the sampler; default: 0"
    )
    add_compute_arguments(parser)

    parser = add_command(commands, "sweep", sweep)
    add_experiment_arguments(parser)
    parser.add_argument(
        "--grid",
        action="append",
        required=True,
        metavar="KEY=A,B",
        help="values to try, such as students.bc.lr=1e-3,3e-4; repeat it for every combination",
    )
    add_compute_arguments(parser, cluster=False)


def tune(arguments: Namespace) -> None:
    """Search for the settings that give a policy its best validation score."""
    from ..plan.study import load_study
    from ..run.cluster import assuming_gpu
    from ..run.startup import head_start

    check_jobs(arguments.jobs)
    check_tuning(arguments.trials, arguments.batch, arguments.search_seed)
    with assuming_gpu(arguments.cluster):
        study = load_study(arguments.params, arguments.policy, *experiment_in(arguments))

    base = study.graph.experiment
    workers = 0 if arguments.cluster else arguments.jobs or base.jobs or 1
    shown = partial(show, describe=_describe_tuning, as_json=arguments.json)
    with head_start(base.workspace, workers, base.name):
        from ..run.tune_flow import run_tuning

        own = ["params", "trials", "policy", "batch", "sampler", "search_seed", "cluster"]
        shown(call_flow(run_tuning, study, base, arguments, shown, own))


def _describe_tuning(result: dict[str, Any]) -> "Description":
    from ..terminal.run_description import describe_tuning

    return describe_tuning(result, result["command"])


def sweep(arguments: Namespace) -> None:
    """Run every combination of some settings, and compare them."""
    from ..compare.comparison_tables import describe_sweep
    from ..plan.grid import load_variants
    from ..run.startup import head_start

    check_jobs(arguments.jobs)
    source, overrides, seeds, workspace = experiment_in(arguments)
    variants = load_variants(source, arguments.grid, overrides, seeds, workspace, arguments.refresh)
    base = variants[0].graph.experiment
    shown = partial(show, describe=describe_sweep, as_json=arguments.json)
    with head_start(base.workspace, arguments.jobs or base.jobs or 1, base.name):
        from ..run.sweep_flow import run_sweep

        shown(call_flow(run_sweep, variants, base, arguments, shown, ["grid", "refresh"]))
