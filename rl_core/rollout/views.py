"""Show each policy its own view of an env.

With `expert_observe`, that is its part of an observation. With `action_mask`, a policy that was
trained without masks sees what it saw then, and is given the mask beside that.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.policy import Envs, Policy
from ..base.spaces import MASK_KEY, Tree, is_masked
from ..envs.making import select
from ..envs.masks import with_mask, without_mask
from ..envs.pool import EnvPool


class Viewing:
    def __init__(self, policy: Any, pool: EnvPool, keys: Sequence[str]) -> None:
        self.policy, self.pool, self.keys = policy, pool, keys
        self.observation_space, self.action_space = pool.observation_space, pool.action_space
        self._mask_apart = _needs_mask_apart(pool, policy)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.policy.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None) -> Tree:
        return self.policy.act(self._shown(observations), envs, **self._mask(observations))

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        self.policy.observe(actions, rewards, envs)

    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        return teaching(self.policy, self._shown(observations), **self._mask(observations))

    def _mask(self, observations: Tree) -> dict[str, np.ndarray]:
        return {"mask": observations[MASK_KEY]} if self._mask_apart else {}

    def _shown(self, observations: Tree) -> Tree:
        seen = _view(self.pool, observations, self.keys)
        return without_mask(seen, self.policy.observation_space) if self._mask_apart else seen


def teaching(policy: Any, observations: Tree, **mask: np.ndarray) -> dict[str, np.ndarray]:
    """Its logits and values, if it is a policy that has any."""
    return policy.teach(observations, **mask) if hasattr(policy, "teach") else {}


def seeing(pool: EnvPool, policy: Policy, keys: Sequence[str] = ()) -> Policy:
    """The policy, for the pool's observations. Without `keys`, it sees all of their parts."""
    return Viewing(policy, pool, keys) if keys or _needs_mask_apart(pool, policy) else policy


def expert_in(pool: EnvPool, expert: Policy) -> Policy:
    return seeing(pool, expert, pool.config.expert_observe)


def student_in(pool: EnvPool, student: Policy) -> Policy:
    return seeing(pool, student, _student_keys(pool))


def student_view(pool: EnvPool, tree: Tree) -> Tree:
    """Of a batch of the pool's observations, or of its space."""
    return _view(pool, tree, _student_keys(pool))


def _student_keys(pool: EnvPool) -> Sequence[str]:
    return pool.config.observe if pool.config.expert_observe else ()


def _view(pool: EnvPool, tree: Tree, keys: Sequence[str]) -> Tree:
    seen = select(tree, keys)
    return with_mask(seen, tree[MASK_KEY]) if keys and pool.config.action_mask else seen


def _needs_mask_apart(pool: EnvPool, policy: Policy) -> bool:
    return pool.config.action_mask and not is_masked(policy.observation_space)
