"""Which stages `device = "auto"` puts on a GPU: those with pictures, or with a large network."""

import contextlib

from ...artifacts.interop.formats import format_of
from ...rl_core.base.config import StageConfig
from ...rl_core.base.student_config import StudentConfig
from ...rl_core.envs.config import EnvConfig
from ...rl_core.experts.load_config import LoadConfig
from ...rl_core.training.devices import is_large
from ..settings.experiment import Experiment
from .demo_sources import demo_paths


def benefits_from_gpu(config: StageConfig, experiment: Experiment) -> bool:
    """A policy plays where it was trained, so demos go by their expert."""
    env = experiment.env
    if isinstance(config, StudentConfig):
        pictures = _shows_pictures(env.for_student()) if env else _may_hold_pictures(experiment)
        return pictures or is_large(config) or bool(config.code_references())
    expert = experiment.expert
    assert env and expert
    trained = not isinstance(expert, LoadConfig)
    return _shows_pictures(env.for_expert()) or (trained and is_large(expert))


def _shows_pictures(config: EnvConfig) -> bool:
    from ...rl_core.base.spaces import is_image, leaves
    from ...rl_core.envs.making import make_env

    with contextlib.closing(make_env(config)) as env:
        return any(is_image(leaf) for _, leaf in leaves(env.observation_space))


def _may_hold_pictures(experiment: Experiment) -> bool:
    """They are not read before their stage runs, so only a table is known to hold none."""
    return any(format_of(path) != "table" for path in demo_paths(experiment))
