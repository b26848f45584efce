"""The user's function as a policy: one observation in, one action out."""

from collections.abc import Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ..base.actions import into_box
from ..base.errors import InputError, StageError
from ..base.policy import Envs
from ..base.spaces import SpaceCheck, Tree, leaves, map_tree, shape_of, take, tree_length
from ..usercode.references import load_reference, user_line


class FunctionPolicy:
    sample = False  # it has one way of acting

    def __init__(self, observation_space: Space, action_space: Space, function: str) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.settings, self._function = {"function": function}, load_reference(function)
        if not callable(self._function):
            raise InputError(f"{function} should be a function from an observation to an action.")
        ((_, self._actions),) = leaves(action_space)
        # Continuous actions are clipped to their bounds, as a network's are.
        unbounded = Box(-np.inf, np.inf, shape_of(action_space))
        self._check = SpaceCheck(unbounded if isinstance(action_space, Box) else self._actions)

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        pass

    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        observations = map_tree(np.array, observations)  # a copy, which the function may change
        rows = range(tree_length(observations))
        return np.stack([self._act_once(take(observations, row)) for row in rows])

    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        pass

    def _act_once(self, observation: Tree) -> np.ndarray:
        name, space = self.settings["function"], self._actions
        try:
            action = np.asarray(self._function(observation))
        except Exception as error:
            raise StageError(f"{name} raised {error!r}{user_line(error)}.") from error
        if action.size == np.prod(shape_of(space)):
            action = action.reshape(space.shape)
        if problem := self._check.problem(action[None]):
            raise StageError(f"{name} gave an action that {problem[1]}. Actions are {space}.")
        return into_box(space, action) if isinstance(space, Box) else action.astype(space.dtype)
