"""`demoflow compare`, `report`, `promote` and `export`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import DemoflowError, InputError
from .arguments import Parser, add_command, print_json

if TYPE_CHECKING:
    from ..terminal.description import Description

MAX_REPORT_EPISODES = 1000


def add_commands(commands: Any) -> None:
    add_command(commands, "compare", compare).add_argument(
        "subjects",
        nargs="+",
        metavar="WHAT",
        help="a models:/… URI, an experiment's name or file, or NAME/POLICY",
    )

    parser = add_command(commands, "report", report)
    parser.add_argument("experiment", metavar="EXPERIMENT", help="its name, or its file")
    parser.add_argument("--output", metavar="FILE", help="default: NAME-report.html")
    parser.add_argument(
        "--episodes",
        type=int,
        default=10,
        metavar="N",
        help="for each of a DT's target returns; 0 runs no policy at all; default: 10",
    )
    _add_trust(parser)

    parser = add_command(commands, "promote", promote)
    parser.add_argument("uri", metavar="URI", help="such as models:/cartpole-bc/2")
    parser.add_argument(
        "--episodes", metavar="N", help="that both are run on, for each task; default: 100 in all"
    )
    parser.add_argument(
        "--margin", metavar="R", help="the least gain; default: 1%% of the champion's score"
    )
    parser.add_argument(
        "--score",
        metavar="MEASURE",
        help="to go by, or `trials` for real trials; default: what the version was scored by",
    )
    parser.add_argument("--confidence", metavar="C", help="of the paired test; default: 0.95")
    parser.add_argument(
        "--task-margin", metavar="SHARE", help="of its score that a task may fall by; default: 0.1"
    )
    parser.add_argument(
        "--waive-task",
        dest="waive_tasks",
        action="append",
        metavar="NAME",
        help="a task of the champion's that it may lack, or do worse; may be repeated",
    )
    parser.add_argument(
        "--rollback", action="store_true", help="undo the last promotion; a name will do for URI"
    )
    _add_trust(parser)

    parser = add_command(commands, "export", export)
    parser.add_argument("policy", metavar="URI", help="a models:/… URI, or a policy folder")
    parser.add_argument("--format", choices=["onnx"], default="onnx", help="default: onnx")
    parser.add_argument("--output", metavar="FILE", help="default: NAME-VERSION.onnx")
    parser.add_argument(
        "--target-return", type=float, metavar="R", help="what a Decision Transformer aims for"
    )
    _add_trust(parser)


def show(document: Any, describe: Callable[[Any], "Description"], as_json: bool) -> None:
    from ..terminal.description import print_description

    if as_json:
        print_json(document)
    else:
        print_description(describe(document))


def _add_trust(parser: Parser) -> None:
    parser.add_argument("--trust", action="store_true", help="run code that a model brings with it")


def compare(arguments: Namespace) -> None:
    """Say which models or experiments score higher, and whether the difference is significant."""
    from ...artifacts.store.workspace import Workspace
    from ..compare.comparison_tables import describe_comparison
    from ..compare.entries import find_evidence
    from ..compare.ranking import compare as compare_entries

    workspace = Workspace.find(arguments.workspace)
    entries, trials = find_evidence(arguments.subjects, workspace)
    show(compare_entries(entries, workspace, trials), describe_comparison, arguments.json)


def report(arguments: Namespace) -> None:
    """Write one HTML page about an experiment's latest run or sweep."""
    if not 0 <= arguments.episodes <= MAX_REPORT_EPISODES:
        raise InputError(
            f"--episodes must be from 0 to {MAX_REPORT_EPISODES:,}, not {arguments.episodes}."
        )
    from ...artifacts.store.files import write_atomically
    from ...artifacts.store.results import read_results
    from ...artifacts.store.workspace import Workspace, slug
    from ...artifacts.tracking.runs import log_report
    from ..compare.entries import experiment_name

    name, workspace = experiment_name(arguments.experiment), Workspace.find(arguments.workspace)
    variants = read_results(workspace, name)
    path = _output(arguments.output, f"{slug(name)}-report.html")

    from ..report.sections import report_page
    from ..terminal.display import progress_display

    with progress_display() as display:
        page = report_page(name, variants, workspace, arguments.episodes, arguments.trust, display)
        write_atomically(path, page.encode())
        run_id = variants[0]["mlflow_run_id"]  # of a sweep, the first variant's
        try:
            log_report(workspace, run_id, page)
        except (DemoflowError, OSError) as error:
            display.warning(f"The report is written, but not logged to MLflow. {error}")
            run_id = None
    if arguments.json:
        print_json({"name": name, "path": str(path), "mlflow_run_id": run_id})
    else:
        print(path)


def promote(arguments: Namespace) -> None:
    """Make a model version the champion, if it beats the present one in episodes or real trials."""
    from ...artifacts.store.workspace import Workspace
    from ..compare import promotion
    from ..run.from_terminal import run_with_page
    from ..terminal.display import progress_display
    from ..terminal.promotion_description import describe_promotion, describe_rollback

    names = "episodes", "margin", "confidence", "score", "task_margin", "waive_tasks"
    settings = {name: getattr(arguments, name) for name in names}
    uri, workspace = arguments.uri, Workspace.find(arguments.workspace)
    if arguments.rollback:
        if any(settings.values()):
            raise InputError("--rollback tests nothing, so it takes no settings of a test.")
        undo = partial(promotion.roll_back, uri, workspace)
        shown = partial(show, describe=describe_rollback, as_json=arguments.json)
        return run_with_page("rollback", uri, workspace, undo, shown)

    def decide() -> Any:
        with progress_display() as display:
            return promotion.promote(uri, workspace, display, trust=arguments.trust, **settings)

    shown = partial(show, describe=describe_promotion, as_json=arguments.json)
    run_with_page("promote", uri, workspace, decide, shown)


def export(arguments: Namespace) -> None:
    """Write a policy as an ONNX file that takes raw observations and gives the env's actions."""
    from ...artifacts.loading import load_policy
    from ...artifacts.store.workspace import slug

    source = arguments.policy
    stem = source.removeprefix("models:/") if source.startswith("models:/") else Path(source).name
    path = _output(arguments.output, f"{slug(stem)}.onnx")
    with contextlib.redirect_stdout(sys.stderr):
        policy = load_policy(
            source,
            workspace=arguments.workspace,
            target_return=arguments.target_return,
            trust=arguments.trust,
        )
        from ...artifacts.interop.onnx_export import export_onnx

        result = {"path": str(path), "format": arguments.format} | export_onnx(policy, path)

    from ..terminal.tables import print_export

    (print_json if arguments.json else print_export)(result)


def _output(given: str | None, default: str) -> Path:
    path = Path(given or default).expanduser().absolute()
    return path / default if path.is_dir() else path
