"""What it takes to be a policy, and the simplest ones. Imports no torch."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from .spaces import Tree, bounds, tree_length, unit_scale

Envs: TypeAlias = Sequence[int] | None


@runtime_checkable
class Policy(Protocol):
    """Acts on a batch of raw observations, and keeps its own history for each env.

    `envs` says which env each row belongs to, as small integers; the default is 0, 1, 2, ….
    So envs may end at different times: leave their rows out, or reset just them.
    """

    observation_space: Space
    action_space: Space

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        """Begin new episodes in these envs, or in all. `seeds` fix any random choices in them."""
        ...

    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        """One action for each row, ready for the env."""
        ...

    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        """Learn what was really played since `act`, and what it paid."""
        ...


class EpisodeGenerators:
    """One random generator for each episode, so that its draws do not depend on the batch."""

    def __init__(self, stream: int) -> None:
        self._stream = stream  # keeps these draws apart from the env's, which has the same seed
        self._seeds: dict[int, int] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def reset(self, envs: Envs, seeds: Sequence[int] | None) -> None:
        if envs is None:
            self._seeds, self._generators = {}, {}
            envs = range(0 if seeds is None else len(seeds))
        for env in envs:
            self._generators.pop(env, None)
            self._seeds.pop(env, None)
        if seeds is not None:
            self._seeds.update(zip(envs, map(int, seeds), strict=True))

    def of(self, envs: Envs, count: int) -> list[np.random.Generator]:
        envs = range(count) if envs is None else envs
        for env in envs:
            if env not in self._generators:
                seed = [self._seeds[env], self._stream] if env in self._seeds else None
                self._generators[env] = np.random.default_rng(seed)
        return [self._generators[env] for env in envs]


def random_action(space: Space, generator: np.random.Generator) -> np.ndarray:
    """Uniform within the bounds, or within ±1 where there are none."""
    if isinstance(space, Discrete):
        return np.asarray(space.start + generator.integers(space.n), space.dtype)
    assert isinstance(space, Box)
    centre, half_range, _ = unit_scale(*bounds(space))
    return into_box(space, centre + half_range * generator.uniform(-1, 1, space.shape))


def into_box(space: Box, actions: np.ndarray) -> np.ndarray:
    if np.dtype(space.dtype).kind != "f":
        actions = np.round(actions)
    return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)


class RandomPolicy:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._generators = EpisodeGenerators(stream=1)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._generators.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        generators = self._generators.of(envs, tree_length(observations))
        return np.stack([random_action(self.action_space, g) for g in generators])

    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        pass
