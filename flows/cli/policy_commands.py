"""`demoflow evaluate` and `join`."""

import sys
from argparse import Namespace
from functools import partial
from typing import Any

from .arguments import add_command
from .decision_commands import show


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "evaluate", evaluate)
    parser.add_argument(
        "policy",
        metavar="POLICY",
        help="a models:/… URI, a policy folder, or a Stable-Baselines3 zip",
    )
    parser.add_argument("--env", metavar="ID", help="default: the env that it was trained for")
    parser.add_argument(
        "--episodes", metavar="N", help="of each task; default: 100, or 20 with --video"
    )
    parser.add_argument("--seed", metavar="S", help="episode i resets with S + i; default: 1000000")
    parser.add_argument(
        "--score",
        metavar="MEASURE",
        help="return, success, max_reward or info.KEY; default: what a version was scored by",
    )
    parser.add_argument("--num-envs", metavar="N", help="episodes run side by side")
    parser.add_argument(
        "--target-return", type=float, metavar="R", help="a Decision Transformer's target return"
    )
    parser.add_argument(
        "--env-kwarg",
        dest="env_kwargs",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one of the env's kwargs; may be repeated",
    )
    parser.add_argument(
        "--task",
        dest="tasks",
        action="append",
        metavar="NAME",
        help="only this one of its tasks; may be repeated",
    )
    parser.add_argument(
        "--instruction",
        dest="instructions",
        action="append",
        metavar="TEXT",
        help="tell it this, in place of each task's own; may be repeated",
    )
    parser.add_argument(
        "--video", metavar="DIR", help="film each episode, and write a page of them"
    )
    parser.add_argument("--record", metavar="DEST", help="keep the episodes as a new dataset")
    parser.add_argument("--trust", action="store_true", help="run the code that the model bundles")

    parser = add_command(commands, "join", join, json=False)
    parser.add_argument("rendezvous", metavar="HOST:PORT", help="the student's rendezvous")
    parser.add_argument("--node", type=int, default=1, metavar="N", help="1 for the second, …")
    parser.add_argument(
        "--wait", type=float, default=86_400, metavar="SECONDS", help="for the stage to start"
    )


def evaluate(arguments: Namespace) -> None:
    """Score a policy, and film or record its episodes."""
    from ...rl_core.base.parsing import parse
    from ..settings.documents import setting_value
    from ..settings.evaluate_options import EvaluateOptions

    changes = [change.partition("=") for change in arguments.env_kwargs]
    given = {name: getattr(arguments, name) for name in EvaluateOptions.model_fields}
    given["env_kwargs"] = {key.strip(): setting_value(text) for key, _, text in changes}
    options = parse(EvaluateOptions, {k: v for k, v in given.items() if v is not None})

    from ...artifacts.store.workspace import Workspace
    from ..run.evaluating import evaluate_policy
    from ..run.from_terminal import run_with_page
    from ..terminal.display import progress_display
    from ..terminal.run_description import describe_evaluation

    workspace = Workspace.find(arguments.workspace)

    def score() -> Any:
        with progress_display() as display:
            entry = evaluate_policy(arguments.policy, workspace, options, display)
        if options.video:
            page = options.video / "index.html"
            print(f"Open {page}: the worst episodes are first.", file=sys.stderr)
        if options.record:
            print(f"Wrote {options.record}: {entry['episodes']:,} episodes.", file=sys.stderr)
        return entry

    shown = partial(show, describe=describe_evaluation, as_json=arguments.json)
    run_with_page("evaluate", arguments.policy, workspace, score, shown)


def join(arguments: Namespace) -> None:
    """Be a further node of a student that trains on several. It shares the run's workspace."""
    from ...artifacts.store.workspace import Workspace
    from ...tasks.stages.ranked_student import join as join_ranks

    workspace = Workspace.find(arguments.workspace)
    join_ranks(workspace, arguments.rendezvous, arguments.node, arguments.wait)
