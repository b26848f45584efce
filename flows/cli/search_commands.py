"""`demoflow tune` and `sweep`."""

import importlib.util
import shlex
from argparse import Namespace
from functools import partial
from typing import Any

from ...rl_core.base.errors import InputError, missing_extra
from ..settings.jobs import MAX_JOBS, check_jobs
from .arguments import add_command, print_json
from .experiment_commands import (
    add_compute_arguments,
    add_experiment_arguments,
    call_flow,
    experiment_in,
)

MAX_TRIALS = 10_000
SHOWN_TRIALS = 10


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
    limits = {"trials": (1, MAX_TRIALS), "batch": (1, MAX_JOBS), "search_seed": (0, 2**32 - 1)}
    for name, (least, most) in limits.items():
        if not least <= (value := vars(arguments)[name]) <= most:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} must be from {least} to {most:,}, not {value}.")
    if importlib.util.find_spec("optuna") is None:
        raise missing_extra("`tune`", "tune")
    with assuming_gpu(arguments.cluster):
        study = load_study(arguments.params, arguments.policy, *experiment_in(arguments))

    base = study.graph.experiment
    workers = 0 if arguments.cluster else arguments.jobs or base.jobs or 1
    show = print_json if arguments.json else partial(_show_tuning, arguments=arguments)
    with head_start(base.workspace, workers, base.name):
        from ..run.tune_flow import run_tuning

        own = ["params", "trials", "policy", "batch", "sampler", "search_seed", "cluster"]
        show(call_flow(run_tuning, study, base, arguments, show, own))


def _show_tuning(result: dict[str, Any], arguments: Namespace) -> None:
    from ..terminal.tables import number, print_scores, print_table

    if not (best := result["best"]):
        return
    scored = [trial for trial in result["trials"] if trial["score"] is not None]
    rows = [
        [str(trial["number"]), number(trial["score"]), *map(str, trial["params"].values())]
        for trial in sorted(scored, key=lambda trial: -trial["score"])[:SHOWN_TRIALS]
    ]
    headings = ["trial", f"{result['judged_by']} {result['score_name']}", *best["params"]]
    print_table(headings, rows, numeric=headings)
    then = "On the evaluation's episodes:"
    if result["judged_by"] == "estimated":
        then = "Its estimate was chosen as the highest, so is likely too high:"
    print(f"\nThe best of {len(scored)} scored trials is trial {best['number']}. {then}\n")
    print_scores(result["run"])
    seeds = f" --seeds {shlex.quote(','.join(arguments.seeds))}" if arguments.seeds else ""
    print(f"\ndemoflow run {shlex.quote(arguments.experiment)}{seeds} {best['set']}")


def sweep(arguments: Namespace) -> None:
    """Run every combination of some settings, and compare them."""
    from ..plan.grid import load_variants
    from ..run.startup import head_start

    check_jobs(arguments.jobs)
    source, overrides, seeds, workspace = experiment_in(arguments)
    variants = load_variants(source, arguments.grid, overrides, seeds, workspace, arguments.refresh)
    base, show = variants[0].graph.experiment, print_json if arguments.json else _show_sweep
    with head_start(base.workspace, arguments.jobs or base.jobs or 1, base.name):
        from ..run.sweep_flow import run_sweep

        show(call_flow(run_sweep, variants, base, arguments, show, ["grid", "refresh"]))


def _show_sweep(result: dict[str, Any]) -> None:
    from ..compare.comparison_tables import print_comparison
    from ..terminal.tables import print_scores

    if result["comparison"]["groups"] or result["comparison"]["estimates"]:
        print_comparison(result["comparison"])
    else:  # there is no env to score in, and no reward
        for run in result["runs"]:
            print(f"\n{', '.join(run['overrides'])}")
            print_scores(run)
