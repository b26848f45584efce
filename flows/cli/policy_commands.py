"""`demoflow evaluate` and `join`."""

import contextlib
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
    from ...rl_core.base.parsing import parse
    from ...rl_core.rollout.evaluation_config import EvaluationConfig
    from ..settings.documents import setting_value

    given = {name: getattr(arguments, name) for name in ("episodes", "seed", "num_envs", "score")}
    config = parse(EvaluationConfig, {k: v for k, v in given.items() if v is not None})

    from ...rl_core.envs.pool import EnvPool
    from ...rl_core.rollout.scoring import score
    from ..terminal.display import progress_display
    from ..terminal.documents import ScoreResult
    from ..terminal.monitor import ListeningMonitor, like_a_stage
    from ..terminal.tables import print_scores

    with contextlib.ExitStack() as stack:
        monitor = ListeningMonitor(stack.enter_context(progress_display()), "evaluate")
        stack.enter_context(like_a_stage(arguments.policy, monitor))
        policy, env, measure = _policy_and_env(arguments, stack)
        config = config.model_copy(update={"score": arguments.score or measure})
        changes = [change.partition("=") for change in arguments.env_kwarg]
        env = env.with_kwargs({key.strip(): setting_value(text) for key, _, text in changes})
        result = score(stack.enter_context(EnvPool(env)), policy, config, monitor)

    entry = ScoreResult(
        policy=arguments.policy, seed=config.seed, **result, protocol="default", model_uri=None
    )
    if arguments.json:
        is_version = arguments.policy.startswith("models:/")
        print_json(entry | {"model_uri": arguments.policy if is_version else None})
    else:
        print_scores({"name": "", "stages": [], "scores": [entry], "mlflow_run_id": None})


def _policy_and_env(
    arguments: Namespace, stack: contextlib.ExitStack
) -> tuple[Any, "EnvConfig", str]:
    """And the measure that it was scored by."""
    from ...artifacts.interop.models import is_foreign_model, model_env_id, read_model
    from ...artifacts.loading import load_policy, policy_folder, stored_env
    from ...artifacts.policies.description import read_description
    from ...artifacts.store.workspace import Workspace
    from ...artifacts.tracking.registry import score_in
    from ...rl_core.base.spaces import is_masked, space_from_json
    from ...rl_core.envs.config import VIEW_SETTINGS, EnvConfig
    from ...rl_core.envs.making import make_env
    from ..terminal.scored_env import scored_env

    name, home, trust = arguments.env, Workspace.find(arguments.workspace), arguments.trust
    target_return = arguments.target_return
    no_env = InputError("This policy does not say which env it is for. Give --env.")
    if is_foreign_model(path := Path(arguments.policy).expanduser()):
        from ...artifacts.policies.storage import with_acting

        if not (name := name or model_env_id(path)) or (":" in name and not arguments.env):
            raise no_env
        with contextlib.closing(make_env(EnvConfig(id=name))) as env:
            policy = read_model(path, (env.observation_space, env.action_space))
        policy = with_acting(policy, target_return=target_return)
        return policy, EnvConfig(id=name), "return"
    with policy_folder(arguments.policy, home) as folder:
        description = read_description(folder)
        stored = description["env"]
        if stored is None and name is None:
            raise no_env
        if stored and name in (None, stored["id"]):
            config = stored_env(folder, home, trust)
        else:  # the policy still needs its own view
            view = {k: v for k, v in (stored or {}).items() if k in VIEW_SETTINGS}
            masked = is_masked(space_from_json(description["observation_space"]))
            config = EnvConfig(id=name, action_mask=masked, **view)
        assert config
        policy = load_policy(folder, workspace=home.root, target_return=target_return, trust=trust)
        model = folder.parent.parent  # if it is an MLflow model's
        scored = (model / "MLmodel").exists() and (model / "score.json").exists()
        measure = score_in(model)["score_name"] if scored else "return"
        if name is None:
            config = stack.enter_context(scored_env(folder.resolve(), config, home))
        return policy, config, measure


def join(arguments: Namespace) -> None:
    """Be a further node of a student that trains on several. It shares the run's workspace."""
    from ...artifacts.store.workspace import Workspace
    from ...tasks.stages.ranked_student import join as join_ranks

    workspace = Workspace.find(arguments.workspace)
    join_ranks(workspace, arguments.rendezvous, arguments.node, arguments.wait)
