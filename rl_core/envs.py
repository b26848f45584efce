"""Build the env that a config describes."""

import copy
import warnings

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from .config import EnvConfig
from .errors import InputError, suggest
from .spaces import action_size, leaves


def make_env(config: EnvConfig) -> gym.Env:
    if ":" not in config.id and config.id not in gym.registry:
        raise InputError(f"env.id: unknown env '{config.id}'. {suggest(config.id, gym.registry)}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # older versions are a fair choice
            env = gym.make(
                config.id,
                max_episode_steps=config.max_episode_steps,
                disable_env_checker=True,  # EnvPool checks every step, not just the first
                **config.kwargs,
            )
        if config.frame_stack > 1:
            # The stack keeps references, and some envs write every observation into one buffer.
            env = TransformObservation(env, copy.deepcopy, env.observation_space)
            env = FrameStackObservation(env, config.frame_stack)
        action_size(env.action_space)
        list(leaves(env.observation_space))
    except Exception as error:
        cause = str(error).split(" was raised from the environment creator")[0]
        raise InputError(f"env: cannot make '{config.id}': {cause}") from error
    return env
