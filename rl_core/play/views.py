"""In an env with `expert_observe`, each policy is shown only its own part of an observation."""

from collections.abc import Sequence

import numpy as np

from ..base.policy import Envs, Policy
from ..base.spaces import Tree
from ..envs.making import select
from ..envs.pool import EnvPool


class Viewing:
    def __init__(self, policy: Policy, pool: EnvPool, keys: Sequence[str]) -> None:
        self.policy, self.keys = policy, keys
        self.observation_space, self.action_space = pool.observation_space, pool.action_space

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.policy.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        return self.policy.act(select(observations, self.keys), envs)

    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        self.policy.observe(actions, rewards, envs)

    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        teach = getattr(self.policy, "teach", lambda observations: {})
        return teach(select(observations, self.keys))


def expert_in(pool: EnvPool, expert: Policy) -> Policy:
    keys = pool.config.expert_observe
    return Viewing(expert, pool, keys) if keys else expert


def student_view(pool: EnvPool, tree: Tree) -> Tree:
    """Of a batch of the pool's observations, or of its space."""
    return select(tree, pool.config.observe if pool.config.expert_observe else ())
