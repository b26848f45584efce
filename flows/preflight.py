"""Refuse, before any training, an experiment that cannot work in its env."""

import contextlib
import os
import sys
from itertools import pairwise

from gymnasium import Space
from gymnasium.spaces import Discrete

from ..rl_core.algorithms import EXPERTS, STUDENTS
from ..rl_core.config import ExpertConfig, StudentConfig
from ..rl_core.envs import make_env
from ..rl_core.errors import InputError
from ..rl_core.packing import Packer
from .experiment import Experiment


def check_experiment(experiment: Experiment) -> None:
    # Standard output is kept for results, whatever the user's env prints.
    with contextlib.chdir(experiment.base), contextlib.redirect_stdout(sys.stderr):
        env = make_env(experiment.env)
        env.close()
    packer = Packer(env.observation_space)
    _check_actions("expert", experiment.expert, env.action_space, experiment.env.id)
    _check_size("expert", experiment.expert, packer)
    for name, student in experiment.students.items():
        _check_actions(f"students.{name}", student, env.action_space, experiment.env.id)
        _check_size(f"students.{name}", student, packer)


def _check_actions(
    place: str, config: ExpertConfig | StudentConfig, space: Space, env: str
) -> None:
    kind = "discrete" if isinstance(space, Discrete) else "continuous"
    if not getattr(config, kind):
        algorithms = EXPERTS if isinstance(config, ExpertConfig) else STUDENTS
        suited = [name for name, algorithm in algorithms.items() if getattr(algorithm.config, kind)]
        raise InputError(
            f"{place}.algo: '{config.algo}' does not suit the {kind} actions of {env}. "
            f"These do: {', '.join(suited)}."
        )


def _check_size(place: str, config: ExpertConfig | StudentConfig, packer: Packer) -> None:
    """Lower bounds on memory, which catch only what could never fit."""
    settings = config.model_dump()
    row = packer.size * packer.dtype().itemsize
    layers = (*settings.get("hidden", ()), *settings.get("head_hidden", ()))
    width, blocks = settings.get("width", 0), settings.get("blocks", 0)
    batch = settings.get("batch_size", 0) * settings.get("context", 1)
    needs = {
        # Weights, gradients and Adam's two moments, at four bytes each.
        "hidden": 16 * sum(a * b for a, b in pairwise(layers)),
        "width": 16 * 12 * blocks * width**2,
        "replay_size": settings.get("replay_size", 0) * (row + 16),
        "steps_per_round": settings.get("steps_per_round", 0) * 2 * row,
        "batch_size": batch * settings.get("updates_per_round", 1) * (row + 120 * blocks * width),
    }
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for key, size in needs.items():
        if size > memory:
            raise InputError(
                f"{place}.{key}: {settings[key]} needs at least {size / 1e9:,.0f} GB of memory, "
                f"and this machine has {memory / 1e9:.0f} GB."
            )
