"""Give a policy each episode's instruction."""

from collections.abc import Sequence

import numpy as np

from ..base.policy import Envs, Policy, Tasks, needs_tasks
from ..base.spaces import Tree, tree_length
from ..envs.pool import EnvPool
from .adapter import PolicyWrapper, adapt
from .tasks import instruction_for


def instructed(
    pool: EnvPool, policy: Policy, instructions: Sequence[str], keys: Sequence[str] = ()
) -> Policy:
    """As `adapt`, but a policy that needs an instruction no longer does. Refuses unknown ones."""
    adapted = adapt(pool, policy, keys)
    if instructions and (check_tasks := getattr(policy, "check_tasks", None)):
        check_tasks(instructions)
    if instructions and needs_tasks(policy):
        return InstructedPolicy(adapted, pool, instructions)
    return adapted


class InstructedPolicy(PolicyWrapper):
    def __init__(self, policy: Policy, pool: EnvPool, instructions: Sequence[str]) -> None:
        super().__init__(policy, pool.schema)
        self.instructions, self.needs_tasks = instructions, False
        self._by_env: dict[int, str | None] = {}

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        assert seeds is not None
        self.policy.reset(envs, seeds)
        for env, seed in zip(range(len(seeds)) if envs is None else envs, seeds, strict=True):
            self._by_env[env] = instruction_for(seed, self.instructions)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        rows = range(tree_length(observations)) if envs is None else envs
        return self.policy.act(observations, envs, [self._by_env[env] for env in rows])

    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        return {}
