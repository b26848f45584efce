"""What it takes to be a policy, and the simplest ones. Imports no torch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from gymnasium import Space

from .actions import ActionRules
from .spaces import MASK_KEY, Tree, is_masked, stack, tree_length

Envs: TypeAlias = Sequence[int] | None
Tasks: TypeAlias = Sequence[str] | str | None  # a sentence for each row, or one for all


@runtime_checkable
class Policy(Protocol):
    """Acts on a batch of raw observations, and keeps its own history for each env.

    `envs` says which env each row belongs to, as small integers; the default is 0, 1, 2, ….
    So envs may end at different times: leave their rows out, or reset just them.
    """

    observation_space: Space
    action_space: Space

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        """Begin new episodes in these envs, or in all. `seeds` fix any random draws in them."""
        ...

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        """One action for each row, ready for the env. Dict and Tuple actions come as trees.

        One that must be told `tasks` has `needs_tasks = True`. No other need take the argument.
        """
        ...

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        """Learn the actions that were really taken since `act`, and their rewards."""
        ...


def needs_tasks(policy: object) -> bool:
    return getattr(policy, "needs_tasks", False)


def act_on(policy: Any, observations: Tree, envs: Envs, tasks: Tasks) -> Tree:
    """Only a policy that needs the tasks is told them."""
    if needs_tasks(policy):
        return policy.act(observations, envs, tasks)
    return policy.act(observations, envs)


class EpisodeGenerators:
    """One random generator for each episode, so that its draws do not depend on the batch."""

    def __init__(self, stream: int) -> None:
        self._stream = stream  # keeps these draws apart from the env's, which has the same seed
        self._generators: dict[int, np.random.Generator] = defaultdict(np.random.default_rng)

    def reset(self, envs: Envs, seeds: Sequence[int] | None) -> None:
        if envs is None:
            self._generators.clear()
            envs = range(0 if seeds is None else len(seeds))
        for i, env in enumerate(envs):
            seed = None if seeds is None else [int(seeds[i]), self._stream]
            self._generators[env] = np.random.default_rng(seed)

    def of(self, envs: Envs, count: int) -> list[np.random.Generator]:
        return [self._generators[env] for env in (range(count) if envs is None else envs)]


def masks_in(observations: Tree, space: Space) -> Sequence[np.ndarray | None]:
    """Each row's action mask, or None where there are none."""
    return observations[MASK_KEY] if is_masked(space) else [None] * tree_length(observations)


class RandomPolicy:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._generators = EpisodeGenerators(stream=1)
        self._rules = ActionRules(action_space)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._generators.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        masks = masks_in(observations, self.observation_space)
        rows = zip(self._generators.of(envs, len(masks)), masks, strict=True)
        return stack([self._rules.random(*row) for row in rows])

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        pass
