"""Train a student on arrays, with no Prefect, MLflow or files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space
from rich.console import Console
from rich.progress import Progress

from .algorithms import learner_of, policy_kind, student_algorithm
from .base.actions import action_kind
from .base.episode import Episode
from .base.errors import InputError
from .base.monitor import Monitor
from .base.parsing import parse
from .base.policy import Policy
from .base.student_config import StudentConfig
from .data.arrays import COLUMNS, as_table
from .data.init import Init
from .data.mixture import Demos, resolve
from .envs.config import EnvConfig
from .envs.independence import check_independence
from .no_effect import check_student
from .students.dt import DecisionTransformer
from .training.devices import is_large, resolve_device
from .training.offline import VALIDATION_EPISODES, train_student, validates_in_env
from .training.randomness import torch_defaults, torch_threads
from .usercode.references import load_reference

# The one way up to the storage layer, taken only for an `init` that is given by its URI or folder.
LOAD_POLICY = "demoflow.artifacts.loading:load_policy"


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
    init: Policy | str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Policy:
    """Train a student, through the loop that a stage uses, and give its policy.

    `episodes` is a Dataset, a list of Episode, or a dict of flat arrays in D4RL's names. Spaces
    that it does not record, and that are not given, are the env's or are read off the data. `env`
    is an id, for validation episodes. `init` is a policy to start from, or its URI or folder.
    `settings` are those of `[students.NAME]`. Several datasets are given as a dict, by name.
    """
    algo = algo if ":" in algo else algo.strip().lower().replace("_", "-")
    settings |= {"algo": algo, "init": None if init is None else "init"}
    config = parse(student_algorithm(algo).config, settings)
    if config.needs_expert or settings.get("world_size", 1) != 1:
        raise InputError("A student that needs an expert or several ranks needs run_experiment.")
    if algo == "finetune":
        raise InputError("'finetune' learns in an env, and not from arrays. Use run_experiment.")
    env_config = EnvConfig(id=env) if env else None
    if isinstance(init, str | os.PathLike):
        init = load_reference(LOAD_POLICY)(init, trust=config.trust)
    in_env = bool(env or action_space)
    start = None if init is None else Init(init, policy_kind(init), in_env)
    schema = start and start.policy.schema
    datasets = [
        Demos(as_table(given, observation_space, action_space, env_config, schema), name, share)
        for name, given, share in _named(episodes, config)
    ]
    if env and not validates_in_env(config):
        validation = config.validation.model_copy(update={"episodes": VALIDATION_EPISODES})
        config = config.model_copy(update={"validation": validation})
    schema, resolved = resolve(datasets, config, start)
    if not getattr(config, kind := action_kind(schema.action_space)):
        raise InputError(
            f"'{algo}' does not take {kind} actions, such as {schema.action_space}. 'bc' does."
        )
    check_student(resolved, schema.observation_space, schema.action_space)
    console = Console(stderr=True, force_jupyter=False)  # a notebook's own bar needs ipywidgets
    bars = Progress(console=console, redirect_stdout=False, disable=not progress)
    device = resolve_device(config.device or "cpu", lambda: schema.has_images or is_large(resolved))
    if env_config:
        check_independence(env_config)
    with bars, torch_threads(config.threads or 1), torch_defaults(device):
        policy = train_student(
            learner_of(config),
            config,
            datasets,
            config.seed or 0,
            env_config,
            device,
            ProgressBar(bars, algo.replace("[", "\\[")),
            alone=True,
            init=start,
        ).policy
    if isinstance(policy, DecisionTransformer):
        policy.target_return = None  # it still has validation's
    for name in config.acting:
        if (value := getattr(config, name)) is not None:
            setattr(policy, name, value)
    return policy


def _named(episodes: Any, config: StudentConfig) -> list[tuple[str, Any, float | None]]:
    """Each dataset's name, episodes and share."""
    if "datasets" not in config.model_fields_set:
        if isinstance(episodes, Mapping) and episodes and not episodes.keys() & COLUMNS:
            return [(name, given, None) for name, given in episodes.items()]
        return [("demos", episodes, None)]
    wanted = config.datasets
    if not isinstance(episodes, Mapping) or set(episodes) != set(wanted):
        raise InputError(f"With `datasets`, give a dict of exactly these: {', '.join(wanted)}.")
    if not isinstance(wanted, Mapping):
        return [(name, episodes[name], None) for name in wanted]
    return [(name, episodes[name], share / sum(wanted.values())) for name, share in wanted.items()]
