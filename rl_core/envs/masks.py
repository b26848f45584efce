"""With `env.action_mask`, an env's mask becomes the part `action_mask` of its observations."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from ..base.actions import ActionRules
from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import MASK_KEY, ActionMask, Tree, map_tree

OBSERVATION_KEY = "observation"  # holds an observation that is not a Dict, beside its mask


class InterfaceError(Exception):
    """A reset or step broke the env interface's rules. The pool adds which one it was."""


def with_mask(tree: Tree, mask: Any) -> Tree:
    """Of an observation, a batch of them, or their space."""
    if isinstance(tree, Dict | dict):
        parts = dict(tree.items()) | {MASK_KEY: mask}
    else:
        parts = {OBSERVATION_KEY: tree, MASK_KEY: mask}
    return Dict(parts) if isinstance(tree, Space) else parts


def without_mask(observations: Tree, own_space: Space) -> Tree:
    """A batch as the env itself shows it. If that has a mask, it gets its own form back."""
    if not isinstance(own_space, Dict):
        return observations[OBSERVATION_KEY]
    parts = {key: observations[key] for key in own_space.spaces}
    if MASK_KEY in parts:
        parts[MASK_KEY] = Packer(own_space[MASK_KEY]).unpack(parts[MASK_KEY], typed=True)
    return parts


class ReadMask(gym.Wrapper):
    """Keeps the newest mask, and lets no forbidden action through. It lies below any view."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rules = ActionRules(env.action_space)
        if not self.rules.counts:
            raise InputError(f"action_mask needs discrete actions, not {env.action_space}.")
        self.mask = np.ones(sum(self.rules.counts), np.int8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._read(observation, info, ended=False)
        return observation, info

    def step(self, action: Any) -> Any:
        if not self.rules.allows(action, self.mask):
            raise InterfaceError(
                f"the policy chose {readable(action)}, which the action mask forbids"
            )
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._read(observation, info, ended=terminated or truncated)
        return observation, reward, terminated, truncated, info

    def _read(self, observation: Any, info: Any, ended: bool) -> None:
        given, size = self._find(observation, info), len(self.mask)
        if given is None and not ended:
            raise InterfaceError(
                'there is no action mask. Give it as info["action_mask"], as the observation\'s '
                "action_mask, or from a method action_masks()"
            )
        flags = np.zeros(size) if given is None else _flags(given)
        if flags.size != size:
            raise InterfaceError(
                f"the action mask has {flags.size} flags, and {self.action_space} needs {size}: "
                "one for each option of each discrete action"
            )
        if not ((flags == 0) | (flags == 1)).all():
            raise InterfaceError(f"the action mask should hold only 0 and 1, and is {flags}")
        self.mask = flags.astype(np.int8)
        if not all(self.rules.options(self.mask)):
            if not ended:
                raise InterfaceError("the action mask allows no action, but the episode goes on")
            self.mask[:] = 1  # no action is taken there, but a time limit's target looks ahead

    def _find(self, observation: Any, info: Any) -> Any:
        for holder in (info, observation):
            if isinstance(holder, Mapping) and MASK_KEY in holder:
                return holder[MASK_KEY]
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        return None


class ShowMask(gym.ObservationWrapper):
    """Lies above views and frame stacks, so that a mask is always there and is never stacked."""

    def __init__(self, env: gym.Env, reader: ReadMask) -> None:
        super().__init__(env)
        self._reader, space = reader, env.observation_space
        self.observation_space = with_mask(space, ActionMask(len(reader.mask)))
        self.own_space = space  # what a policy that knows nothing of masks is shown
        if isinstance(space, Dict) and MASK_KEY in space.spaces:
            unstacked = reader.observation_space
            has_part = isinstance(unstacked, Dict) and MASK_KEY in unstacked.spaces
            self.own_space = with_mask(space, (unstacked if has_part else space)[MASK_KEY])  # type: ignore[index]

    def observation(self, observation: Any) -> Any:
        return with_mask(observation, self._reader.mask)


def readable(action: Tree) -> Any:
    return map_tree(lambda part: np.asarray(part).tolist(), action)


def _flags(mask: Any) -> np.ndarray:
    """Gymnasium's `sample` takes a tuple or dict with a mask for each part, or None for a Box."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, tuple | list):
        return np.concatenate([np.zeros(0), *(_flags(part) for part in mask if part is not None)])
    return np.ravel(mask)
