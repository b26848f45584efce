"""`demoflow evaluate` and `join`."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...rl_core.base.errors import InputError
from .arguments import add_command, print_json

if TYPE_CHECKING:
    from ...rl_core.envs.config import EnvConfig


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "evaluate", evaluate)
    parser.add_argument(
        "policy",
        metavar="POLICY",
        help="a models:/… URI, a policy folder, or a Stable-Baselines3 zip",
    )
    parser.add_argument("--env", metavar="ID", help="default: the env that it was trained for")
    parser.add_argument("--episodes", metavar="N", help="default: 100")
    parser.add_argument("--seed", metavar="S", help="episode i resets with S + i; default: 1000000")
    parser.add_argument("--num-envs", metavar="N", help="episodes played side by side")
    parser.add_argument(
        "--target-return", type=float, metavar="R", help="what to ask a Decision Transformer for"
    )
    parser.add_argument(
        "--env-kwarg",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change one of the env's kwargs; may be repeated",
    )
    parser.add_argument("--trust", action="store_true", help="run the code that the model bundles")

    parser = add_command(commands, "join", join, json=False)
    parser.add_argument("rendezvous", metavar="HOST:PORT", help="the student's rendezvous")
    parser.add_argument("--node", type=int, default=1, metavar="N", help="1 for the second, …")
    parser.add_argument(
        "--wait", type=float, default=86_400, metavar="SECONDS", help="for the stage to start"
    )


def evaluate(arguments: Namespace) -> None:
    """Score a policy."""
    from ...rl_core.play.evaluation_config import EvaluationConfig
    from ..settings.documents import setting_value
    from ..settings.parsing import parse

    given = {name: getattr(arguments, name) for name in ("episodes", "seed", "num_envs")}
    config = parse(EvaluationConfig, {k: v for k, v in given.items() if v is not None})

    from ...rl_core.envs.pool import EnvPool
    from ...rl_core.play.scoring import score
    from ..terminal.display import ProgressMonitor, progress_display
    from ..terminal.tables import print_scores

    with contextlib.redirect_stdout(sys.stderr):  # whatever the env prints
        policy, env = _policy_and_env(arguments)
        changes = [change.partition("=") for change in arguments.env_kwarg]
        env = env.with_kwargs({key.strip(): setting_value(text) for key, _, text in changes})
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


def _policy_and_env(arguments: Namespace) -> tuple[Any, "EnvConfig"]:
    from ...artifacts.interop.sb3.files import is_sb3
    from ...artifacts.loading import load_policy, policy_folder, stored_env
    from ...artifacts.policies.description import read_description
    from ...artifacts.store.workspace import Workspace
    from ...rl_core.envs.config import EnvConfig
    from ...rl_core.envs.making import make_env

    name, home, trust = arguments.env, Workspace.find(arguments.workspace), arguments.trust
    no_env = InputError("This policy does not say which env it is for. Give --env.")
    if is_sb3(path := Path(arguments.policy).expanduser()):
        from ...artifacts.interop.sb3.model import read_sb3, sb3_env_id
        from ...artifacts.policies.storage import with_acting

        if not (name := name or sb3_env_id(path)) or (":" in name and not arguments.env):
            raise no_env
        with contextlib.closing(make_env(EnvConfig(id=name))) as env:
            policy = read_sb3(path, (env.observation_space, env.action_space))
        return with_acting(policy, target_return=arguments.target_return), EnvConfig(id=name)
    with policy_folder(arguments.policy, home) as folder:
        stored = read_description(folder)["env"]
        if stored is None and name is None:
            raise no_env
        if stored and name in (None, stored["id"]):
            config = stored_env(folder, home, trust)
        else:  # the policy still needs its own view
            view = {key: stored[key] for key in ("frame_stack", "observe") if stored}
            config = EnvConfig(id=name, **view)
        assert config
        asked = arguments.target_return
        return load_policy(folder, workspace=home.root, target_return=asked, trust=trust), config


def join(arguments: Namespace) -> None:
    """Be a further node of a student that trains on several. It shares the run's workspace."""
    from ...artifacts.store.workspace import Workspace
    from ...tasks.stages.ranked_student import join as join_ranks

    workspace = Workspace.find(arguments.workspace)
    join_ranks(workspace, arguments.rendezvous, arguments.node, arguments.wait)
