"""Find values that lie outside an env's space, as data in other units or another order does."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
from gymnasium import Space

from ...rl_core.base.errors import InputError
from ...rl_core.base.spaces import (
    SpaceCheck,
    Tree,
    is_masked,
    is_text,
    leaf_at,
    leaves,
    stack,
    tree_length,
)
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from .stream import blocks_of
from .wording import listed, part_label

# Envs overstep their own bounds now and then. Data that does so half of the time is not the env's.
WARNED_SHARE, REFUSED_SHARE = 0.01, 0.5
PROBED_STEPS = 200


class OutOfBounds:
    """Counts the values that lie outside a space's bounds, column by column."""

    def __init__(self, space: Space, name: str = "observations") -> None:
        self.name, self.rows = name, 0
        self._checks = {path: SpaceCheck(leaf) for path, leaf in leaves(space) if not is_text(leaf)}
        self.counts = {path: np.zeros(c.shape, np.int64) for path, c in self._checks.items()}

    def add(self, tree: Tree) -> None:
        self.rows += tree_length(tree)
        for path, check in self._checks.items():
            values = leaf_at(tree, path)
            if check.any_byte and values.dtype == np.uint8:
                continue
            for block in blocks_of(values):
                self.counts[path] += ((block < check.low) | (block > check.high)).sum(0)

    def check(self, env: EnvConfig, warn: Callable[[str], None]) -> None:
        """Refuse values that often lie outside the env's space, unless the env's own do."""
        enough = WARNED_SHARE * max(1, self.rows)
        if self.name == "observations" and any(c.max() >= enough for c in self.counts.values()):
            for path, counts in _under_random_actions(env).counts.items():
                self.counts[path] *= counts == 0
        for path, counts in self.counts.items():
            shares = counts.ravel() / max(1, self.rows)
            often = np.flatnonzero(shares >= WARNED_SHARE)
            columns = [f"{shares[i]:.0%} of column {i}" for i in often]
            message = (
                f"In {part_label(self.name, path)}, {listed(columns)} lie outside the space of the "
                f"env '{env.id}'. They may be in other units or another order, or from another env."
            )
            if shares.max() >= REFUSED_SHARE:
                raise InputError(f"{message} If they are right, widen the env's space.")
            if columns:
                warn(message)


def _under_random_actions(config: EnvConfig) -> OutOfBounds:
    """Some envs state bounds that are false, as Meta-World does."""
    with closing(make_env(config.for_student())) as env:
        outside, ended = OutOfBounds(env.observation_space), True
        env.action_space.seed(0)
        for step in range(PROBED_STEPS):
            if ended or is_masked(env.observation_space):  # a random action may be forbidden
                observation, ended = env.reset(seed=step)[0], False
            else:
                observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
                ended = terminated or truncated
            outside.add(stack([observation]))
    return outside
