"""Checks that an episode depends on its seed and its actions, and on nothing else.

Episodes run side by side, in envs that are used again, and are restored from their seeds. So one
short episode is run with random actions, and then again: in a new env, after others, and beside
another. It must go the same way each time.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import islice

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from ..base.errors import DemoflowError, InputError
from ..base.monitor import warn
from ..base.policy import RandomPolicy
from ..base.spaces import leaf_at, leaves
from ..usercode.sources import is_reference
from .config import EnvConfig
from .making import layers, source_files
from .pool import EnvPool
from .simulators import META_WORLD

MAX_STEPS = 200  # of one episode, and of those that run in between
SECONDS = 0.1  # for the first episode. It is cut there, though not before MIN_STEPS
MIN_STEPS = 5
SEED = 2**30 - 1  # the others count down from it

Trace = Iterable[list[np.ndarray]]  # for each step: the observation's parts, reward and ending


def refuse_running_statistics(config: EnvConfig, env: gym.Env) -> None:
    """The commonest case, which is known without a rollout."""
    for layer in () if config.allow_dependence else layers(env):
        if isinstance(layer, wrappers.NormalizeObservation) and layer.update_running_mean:
            advice = "Leave it out: with `normalize = true`, an expert or student does that itself."
        elif isinstance(layer, wrappers.NormalizeReward) and layer.update_running_mean:
            advice = "Leave it out, so that scores are in the env's own rewards."
        else:
            continue
        raise InputError(
            f"env: {type(layer).__name__} keeps statistics from one episode to the next, so a "
            f"score would depend on earlier episodes. {advice}"
        )


def check_independence(config: EnvConfig) -> None:
    """Warns of an env that ignores its seed, and refuses one whose episodes affect each other."""
    if config.allow_dependence:
        warn(
            f"Env '{config.id}' runs with allow_dependence, so its scores may depend on the "
            "order of episodes, and on num_envs."
        )
        return
    changed = config.wrappers or (config.kwargs and config.id != META_WORLD)
    if source_files(config) is None and not changed:
        return  # as Gymnasium or a known simulator ships it
    if is_independent(config):
        return
    name = f"Env '{config.id}'"
    if config.wrappers:
        name += f", with the wrappers {', '.join(wrapper.id for wrapper in config.wrappers)},"
    if _ignores_seed(config):
        warn(
            f"{name} does not repeat an episode from its seed and actions. So scores will vary "
            "from run to run, and a resume will not be exact. Call super().reset(seed=seed), and "
            "draw from self.np_random."
        )
    elif _simulator_is_the_cause(config):  # which the user cannot fix
        warn(f"{name} does not quite repeat an episode in an env that has been used before.")
    else:
        raise InputError(
            f"{name} carries state from one episode to the next, or shares it between envs, so a "
            "score would depend on other episodes. Keep all state on self, and have reset() set "
            "all that step() uses. To use it as it is, set env.allow_dependence = true."
        )


def is_independent(config: EnvConfig) -> bool:
    # Env i lives in process `i % subprocesses`, and these must be neighbours.
    with EnvPool(config.model_copy(update={"subprocesses": min(config.subprocesses, 1)})) as pool:
        refuse_running_statistics(config, pool.env)
        first = list(_for_a_while(_episode(pool, 0, SEED), MIN_STEPS, SECONDS))
        if not _repeats(first, _episode(pool, 1, SEED)):
            return False
        for _ in _for_a_while(islice(_others(pool, 0), MAX_STEPS), len(first), SECONDS):
            pass
        if not _repeats(first, _episode(pool, 0, SEED)):
            return False
        beside = zip(_episode(pool, 0, SEED), _others(pool, 1), strict=False)
        return _repeats(first, (step for step, _ in beside))


def _ignores_seed(config: EnvConfig) -> bool:
    """Two new processes have the same past, so whatever they share or carry is the same."""
    with EnvPool(config.model_copy(update={"subprocesses": 2})) as pool:
        steps = _for_a_while(islice(_others(pool, 0), 5 * MAX_STEPS), 4 * MIN_STEPS, 30 * SECONDS)
        return not _repeats(steps, _others(pool, 1))


def _simulator_is_the_cause(config: EnvConfig) -> bool:
    if is_reference(config.id):
        return False
    try:
        return not (config.wrappers and is_independent(config.model_copy(update={"wrappers": ()})))
    except DemoflowError:  # it needs its wrappers, such as one that drops a text observation
        return False


def _episode(pool: EnvPool, env: int, seed: int) -> Iterator[list[np.ndarray]]:
    policy = RandomPolicy(pool.observation_space, pool.action_space)
    policy.reset([env], [seed])
    paths = [path for path, _ in leaves(pool.observation_space)]
    observations = pool.reset([env], [seed])
    yield [leaf_at(observations, path) for path in paths]
    for _ in range(MAX_STEPS):
        step = pool.step([env], policy.act(observations, [env]))
        observations = step.observations
        yield [*(leaf_at(observations, path) for path in paths), step.rewards, step.ended]
        if step.ended[0]:
            return


def _others(pool: EnvPool, env: int) -> Iterator[list[np.ndarray]]:
    for seed in reversed(range(SEED)):
        yield from _episode(pool, env, seed)


def _repeats(first: Trace, again: Trace) -> bool:
    """To within rounding error, which a simulator that runs on several threads may have."""
    return all(
        np.allclose(ours, theirs, rtol=1e-5, atol=1e-7)
        for step, same_step in zip(first, again, strict=False)
        for ours, theirs in zip(step, same_step, strict=True)
    )


def _for_a_while(steps: Trace, least: int, seconds: float) -> Iterator[list[np.ndarray]]:
    """The time counts from the first step, as the env may have to be made for that."""
    started = 0.0
    for count, step in enumerate(steps):
        yield step
        started = started or time.monotonic()
        if count >= least and time.monotonic() - started > seconds:
            return
