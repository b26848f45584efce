"""Train a student on arrays, with no Prefect, MLflow or files."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from gymnasium import Space
from rich.console import Console
from rich.progress import Progress

from .algorithms import learner_of, student_algorithm
from .base.actions import ActionKind, action_kind
from .base.episode import Episode
from .base.errors import InputError
from .base.monitor import Monitor
from .base.parsing import parse
from .base.policy import Policy
from .base.spaces import is_image, leaves
from .data.arrays import as_table
from .envs.config import EnvConfig
from .envs.independence import check_independence
from .no_effect import check_student
from .students.dt import DecisionTransformer
from .training.devices import is_large, resolve_device
from .training.offline import VALIDATION_EPISODES, plays_episodes, train_student
from .training.randomness import torch_defaults, torch_threads


class ProgressBar(Monitor):
    def __init__(self, bars: Progress, title: str) -> None:
        self.bars, self.title, self.task = bars, title, bars.add_task(title)

    def progress(self, done: int, total: int) -> None:
        self.bars.update(self.task, completed=done, total=total)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if "loss" in metrics:
            self.bars.update(self.task, description=f"{self.title}, loss {metrics['loss']:.3g}")


def fit(
    algo: str,
    episodes: Sequence[Episode] | Mapping[str, Any],
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    env: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Policy:
    """Train a student, through the loop that a stage uses, and give its policy.

    `episodes` is a Dataset, a list of Episode, or a dict of flat arrays in D4RL's names. Spaces
    that it does not record, and that are not given, are the env's or are read off the data. `env`
    is an id, for validation episodes. `settings` are those of `[students.NAME]`.
    """
    algo = algo if ":" in algo else algo.strip().lower().replace("_", "-")
    config = parse(student_algorithm(algo).config, settings | {"algo": algo})
    if config.needs_expert or settings.get("world_size", 1) != 1:
        what = f"'{algo}' needs an expert" if config.needs_expert else "world_size needs ranks"
        raise InputError(f"{what}, which `fit` does not have. Use run_experiment.")
    env_config = EnvConfig(id=env) if env else None
    table = as_table(episodes, observation_space, action_space, env_config)
    kinds = {name: getattr(config, name) for name in get_args(ActionKind)}
    if not kinds[kind := action_kind(table.action_space)]:
        raise InputError(
            f"'{algo}' does not take {kind} actions, such as {table.action_space}. 'bc' does."
        )
    if env and not plays_episodes(config):
        validation = config.validation.model_copy(update={"episodes": VALIDATION_EPISODES})
        config = config.model_copy(update={"validation": validation})
    check_student(config, table.observation_space, table.action_space)
    pictures = any(is_image(leaf) for _, leaf in leaves(table.observation_space))
    console = Console(stderr=True, force_jupyter=False)  # a notebook's own bar needs ipywidgets
    bars = Progress(console=console, redirect_stdout=False, disable=not progress)
    device = resolve_device(config.device or "cpu", lambda: pictures or is_large(config))
    if env_config:
        check_independence(env_config)
    with bars, torch_threads(config.threads or 1), torch_defaults(device):
        policy = train_student(
            learner_of(config),
            config,
            table,
            config.seed or 0,
            env_config,
            device,
            ProgressBar(bars, algo.replace("[", "\\[")),
            alone=True,
        ).policy
    if isinstance(policy, DecisionTransformer):
        policy.target_return = None  # it still has validation's
    for name in config.acting:
        if (value := getattr(config, name)) is not None:
            setattr(policy, name, value)
    return policy
