"""A simulator's own expert as a policy. It reads the simulator, and not the observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from ..base.errors import InputError
from ..base.policy import Envs, Tasks
from ..base.schema import Schema
from ..base.spaces import Tree, tree_length
from ..envs.making import require_scripted_expert
from ..envs.pool import EnvPool


class ScriptedPolicy:
    """Its actions are for the envs' present state, so ask for them before the envs step."""

    sample = False  # it has one way of acting

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.schema = Schema.of(observation_space, action_space)
        self.settings: dict[str, Any] = {}
        self._pool: EnvPool | None = None

    @classmethod
    def of(cls, pool: EnvPool) -> "ScriptedPolicy":
        require_scripted_expert(pool.env)
        policy = cls(pool.observation_space, pool.action_space)
        policy.schema, policy._pool = pool.schema, pool
        return policy

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        pass

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        if self._pool is None:
            raise InputError(
                "A scripted expert reads its simulator, so it cannot act on observations alone. "
                "Use a student that was trained on its demos."
            )
        return self._pool.expert_actions(range(tree_length(observations)) if envs is None else envs)

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        pass
