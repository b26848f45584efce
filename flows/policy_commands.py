"""`demoflow evaluate`."""

import contextlib
import sys
from argparse import Namespace
from typing import Any

from ..rl_core.errors import InputError
from .arguments import add_command, print_json


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "evaluate", evaluate)
    parser.add_argument("policy", metavar="POLICY", help="a models:/… URI, or a policy folder")
    parser.add_argument("--env", metavar="ID", help="default: the env that it was trained for")
    parser.add_argument("--episodes", metavar="N", help="default: 100")
    parser.add_argument("--seed", metavar="S", help="episode i resets with S + i; default: 1000000")
    parser.add_argument("--num-envs", metavar="N", help="episodes played side by side")
    parser.add_argument(
        "--target-return", type=float, metavar="R", help="what to ask a Decision Transformer for"
    )


def evaluate(arguments: Namespace) -> None:
    """Score a policy."""
    from ..rl_core.config import EnvConfig, EvaluationConfig
    from .parsing import parse

    given = {name: getattr(arguments, name) for name in ("episodes", "seed", "num_envs")}
    config = parse(EvaluationConfig, {k: v for k, v in given.items() if v is not None})

    from ..artifacts.loading import load_policy, policy_folder
    from ..artifacts.policy_folder import read_description
    from ..artifacts.workspace import Workspace
    from ..rl_core.env_pool import EnvPool
    from ..rl_core.scoring import score
    from .display import ProgressMonitor, progress_display
    from .tables import print_scores

    with contextlib.redirect_stdout(sys.stderr):  # whatever the env prints
        with policy_folder(arguments.policy, Workspace.find(arguments.workspace)) as folder:
            stored = read_description(folder)["env"]
            policy = load_policy(folder, target_return=arguments.target_return)
        if arguments.env is None and stored is None:
            raise InputError("This policy does not say which env it is for. Give --env.")
        same = stored and arguments.env in (None, stored["id"])
        env = parse(EnvConfig, stored if same else {"id": arguments.env}, "env")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # as in a run, so that the returns are the same
        with EnvPool(env) as pool, progress_display() as display:
            result = score(pool, policy, config, ProgressMonitor(display, "evaluate"))

    uri = arguments.policy if arguments.policy.startswith("models:/") else None
    entry = {"policy": arguments.policy, "seed": config.seed} | result
    entry |= {"protocol": "default", "model_uri": uri}
    if arguments.json:
        print_json(entry)
    else:
        print_scores({"stages": [], "scores": [entry | {"model_uri": None}]})
