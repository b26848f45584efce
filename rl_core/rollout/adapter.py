"""Where a policy meets an env: it gets its own view, in its own order, or is refused."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.actions import option_counts
from ..base.alignment import Alignment, SchemaMismatch, align
from ..base.policy import Envs, Policy, Tasks, act_on, needs_tasks
from ..base.schema import Schema
from ..base.spaces import MASK_KEY, ActionMask, Tree, bounds, is_masked
from ..envs.making import select
from ..envs.masks import with_mask, without_mask
from ..envs.pool import EnvPool
from ..envs.schemas import masked_schema, view_schema
from .scripted_policy import ScriptedPolicy


def adapt(pool: EnvPool, policy: Policy, keys: Sequence[str] = ()) -> Policy:
    """The policy, for the pool's observations and actions: itself, if those are its own.

    With `env.expert_observe` the pool shows two views, and `keys` are the policy's.
    """
    if isinstance(policy, ScriptedPolicy):  # it reads the simulator
        return ScriptedPolicy.of(pool)
    if not keys and getattr(policy, "schema", None) is pool.schema:
        return policy
    if is_masked(policy.observation_space) and not pool.config.action_mask:
        raise SchemaMismatch("The policy needs env.action_mask = true.")
    if pool.config.action_mask and not is_masked(policy.observation_space):
        policy = MaskedPolicy(policy)
    env_name = f"the env '{pool.config.id}'"
    alignment = align(schema_of_view(pool, keys), _schema_of(policy), (env_name, "the policy"))
    check_action_bounds(alignment, env_name)
    if not alignment.is_identity:
        policy = AlignedPolicy(policy, alignment)
    return ViewPolicy(policy, pool, keys) if keys else policy


def view(pool: EnvPool, tree: Tree, keys: Sequence[str]) -> Tree:
    """These keys' parts of a batch of the pool's observations, or of its space. No keys: all."""
    selected = select(tree, keys)
    return with_mask(selected, tree[MASK_KEY]) if keys and pool.config.action_mask else selected


def schema_of_view(pool: EnvPool, keys: Sequence[str]) -> Schema:
    if not keys:
        return pool.schema
    space = select(pool.observation_space, keys)
    schema = view_schema(pool.schema, space, keys[0] if len(keys) == 1 else None)
    if pool.config.action_mask:
        return masked_schema(schema, view(pool, pool.observation_space, keys))
    return schema


class PolicyWrapper:
    """Takes observations and gives actions as `schema` has them."""

    def __init__(self, policy: Any, schema: Schema) -> None:
        self.policy, self.schema = policy, schema
        self.observation_space, self.action_space = schema.observation_space, schema.action_space
        self.needs_tasks = needs_tasks(policy)

    def convert(self, observations: Tree) -> Tree:
        return observations

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.policy.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        return act_on(self.policy, self.convert(observations), envs, tasks)

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        self.policy.observe(actions, rewards, envs)

    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Its logits and values, if it is a policy that has any."""
        teach = getattr(self.policy, "teach", None)
        return teach(self.convert(observations)) if teach else {}


class ViewPolicy(PolicyWrapper):
    """Shows a policy only some keys of the pool's observations."""

    def __init__(self, policy: Policy, pool: EnvPool, keys: Sequence[str]) -> None:
        super().__init__(policy, pool.schema)
        self.pool, self.keys = pool, keys

    def convert(self, observations: Tree) -> Tree:
        return view(self.pool, observations, self.keys)


class MaskedPolicy(PolicyWrapper):
    """A policy that was trained without action masks, kept to the actions that they allow."""

    def __init__(self, policy: Policy) -> None:
        mask = ActionMask(max(1, sum(option_counts(policy.action_space))))
        space = with_mask(policy.observation_space, mask)
        super().__init__(policy, masked_schema(_schema_of(policy), space))

    def convert(self, observations: Tree) -> Tree:
        return without_mask(observations, self.policy.observation_space)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        policy, shown = self.policy, self.convert(observations)
        if not hasattr(policy, "action_outputs"):  # no network: the env refuses a forbidden action
            return act_on(policy, shown, envs, tasks)
        outputs = policy.action_outputs(shown, envs, tasks if self.needs_tasks else None).detach()
        mask = outputs.new_tensor(observations[MASK_KEY])
        return policy.best_actions(policy.action_codec.masked(outputs, mask))


class AlignedPolicy(PolicyWrapper):
    """A policy with the alignment's target schema, for data in the layout of its source."""

    def __init__(self, policy: Policy, alignment: Alignment) -> None:
        super().__init__(policy, alignment.source)
        self.alignment = alignment

    def convert(self, observations: Tree) -> Tree:
        return self.alignment.observations(observations)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        return self.alignment.source_actions(super().act(observations, envs, tasks))

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        super().observe(self.alignment.actions(actions), rewards, envs)

    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        columns = super().teach(observations)
        codes = self.alignment.action_parts[0].codes
        if "logits" in columns and codes is not None:  # only a Discrete action has logits
            columns["logits"] = columns["logits"][:, codes]
        return columns


def _schema_of(policy: Policy) -> Schema:
    """A policy of the user's own may have none."""
    schema = getattr(policy, "schema", None)
    return schema or Schema.of(policy.observation_space, policy.action_space)


def check_action_bounds(alignment: Alignment, env_name: str) -> None:
    """Observations may have other bounds. Actions may not, as a policy scales them by its own."""
    for part in alignment.action_parts:
        limits = np.array(bounds(part.source.space), np.float32).reshape(2, -1)
        limits = limits if part.elements is None else limits[:, part.elements]
        own_limits = np.array(bounds(part.target.space), np.float32).reshape(2, -1)
        other_categories = part.codes is not None and (part.codes < 0).any()
        if other_categories or not np.array_equal(limits, own_limits):
            own, envs = (p.categories or p.space for p in (part.target, part.source))
            raise SchemaMismatch(
                f"'{part.target.name}' is {envs} in {env_name}, and {own} in the policy. "
                "Train it with this env as its [env], so that it takes the env's actions."
            )
