"""`demoflow compare`, `report`, `promote` and `export`."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import DemoflowError, InputError
from .arguments import Parser, add_command, print_json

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
    parser.add_argument("--episodes", metavar="N", help="that both are run on; default: 100")
    parser.add_argument(
        "--margin", metavar="R", help="the least gain; default: 1%% of the champion's score"
    )
    parser.add_argument(
        "--score", metavar="MEASURE", help="to go by; default: what the version was scored by"
    )
    parser.add_argument("--confidence", metavar="C", help="of the paired test; default: 0.95")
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


def _add_trust(parser: Parser) -> None:
    parser.add_argument("--trust", action="store_true", help="run code that a model brings with it")


def compare(arguments: Namespace) -> None:
    """Say which models or experiments score higher, and whether the difference is significant."""
    from ...artifacts.store.workspace import Workspace
    from ..compare.comparison_tables import print_comparison
    from ..compare.entries import find_entries
    from ..compare.ranking import compare as compare_entries

    workspace = Workspace.find(arguments.workspace)
    comparison = compare_entries(find_entries(arguments.subjects, workspace), workspace)
    (print_json if arguments.json else print_comparison)(comparison)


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
    """Make a model version the champion, if it beats the present one on fresh episodes."""
    from ...rl_core.base.parsing import parse
    from ...rl_core.rollout.evaluation_config import EvaluationConfig
    from ..settings.promotion_config import PromotionConfig

    given = {name: getattr(arguments, name) for name in ("episodes", "margin", "confidence")}
    given = {name: value for name, value in given.items() if value is not None}
    if arguments.rollback and (given or arguments.score):
        raise InputError("--rollback tests nothing, so it takes no settings of a test.")
    config = parse(PromotionConfig, given)
    score = arguments.score and parse(EvaluationConfig, {"score": arguments.score}).score

    from ...artifacts.store.workspace import Workspace
    from ...artifacts.tracking.mlflow_client import readable_errors
    from ..compare.promotion import Promoter, roll_back
    from ..terminal.display import progress_display
    from ..terminal.monitor import ListeningMonitor
    from ..terminal.tables import print_promotion, print_rollback

    workspace = Workspace.find(arguments.workspace)
    if arguments.rollback:
        with readable_errors(workspace):
            undone = roll_back(arguments.uri, workspace)
        (print_json if arguments.json else print_rollback)(undone)
        return
    with readable_errors(workspace), progress_display() as display:
        monitor = ListeningMonitor(display, "evaluate")
        promoter = Promoter(workspace, config, monitor, arguments.trust, score)
        decision = promoter.promote(arguments.uri, by_hand=True)
    (print_json if arguments.json else print_promotion)(decision)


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
