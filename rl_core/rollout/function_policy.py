"""The user's function, object or class as a policy: one observation in, one action out."""

import math
import reprlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ..base.actions import ActionRules, into_box
from ..base.errors import StageError
from ..base.policy import Envs
from ..base.schema import Schema
from ..base.spaces import (
    MASK_KEY,
    SpaceCheck,
    Tree,
    TreePath,
    build_tree,
    is_masked,
    leaf_at,
    leaves,
    map_tree,
    space_from_json,
    take,
    tree_length,
)
from ..envs.generators import GlobalGenerators
from ..envs.masks import readable, without_mask
from ..usercode.references import user_line
from .expert_copies import Expert, ExpertCopies


class FunctionPolicy:
    """If its observations hold a mask, `own_space` is the env's space without that, as JSON."""

    sample = False  # it has one way of acting

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        function: str,
        own_space: dict[str, Any] | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.schema = Schema.of(observation_space, action_space)  # its env's may say more
        self.settings = {"function": function} | ({"own_space": own_space} if own_space else {})
        self._own_space = space_from_json(own_space) if own_space else None
        self._name, self._copies = function, ExpertCopies(function)
        self._generators = GlobalGenerators(self._copies.files, stream=3)
        self._seeds: dict[int, int] = {}  # of each env's episode
        self._experts: dict[int, Expert] = {}
        self._rules, self._leaves = ActionRules(action_space), dict(leaves(action_space))
        # Continuous actions are clipped to their bounds, as a network's are.
        self._checks = {
            path: SpaceCheck(Box(-np.inf, np.inf, leaf.shape) if isinstance(leaf, Box) else leaf)
            for path, leaf in self._leaves.items()
        }

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        for env in list(self._seeds) if envs is None else envs:
            self._seeds.pop(env, None)
            self._experts.pop(env, None)
        if seeds is not None:
            envs = range(len(seeds)) if envs is None else envs
            self._seeds.update(zip(envs, map(int, seeds), strict=True))

    def act(self, observations: Tree, envs: Envs = None) -> Tree:
        masked = is_masked(self.observation_space)
        mask = np.asarray(observations[MASK_KEY], np.int8) if masked else None
        shown = map_tree(np.array, observations)  # a copy, which the function may change
        shown = without_mask(shown, self._own_space) if self._own_space else shown
        with self._generators:
            answers = [
                self._ask(env, take(shown, row), None if mask is None else mask[row].copy())
                for row, env in enumerate(range(tree_length(shown)) if envs is None else envs)
            ]
        actions = build_tree(self.action_space, lambda path: self._part(answers, path))
        for row, flags in enumerate(() if mask is None else mask):
            if not self._rules.allows(action := take(actions, row), flags):
                raise StageError(
                    f"{self._name} chose {readable(action)}, which the action mask forbids. To be "
                    "given the mask, it needs a parameter named action_mask."
                )
        return actions

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        pass

    def _ask(self, env: int, observation: Tree, mask: np.ndarray | None) -> dict[TreePath, Any]:
        """Copies of the action's parts, as the function may write its next action over them."""
        try:
            if env not in self._experts:
                seed = self._seeds.setdefault(env, secrets.randbits(31))
                self._generators.seed(env, seed)
                self._experts[env] = self._generators.call(env, self._copies.for_episode, seed)
            action = self._generators.call(env, self._experts[env], observation, mask)
        except StageError:
            raise
        except Exception as error:
            raise StageError(f"{self._name} raised {error!r}{user_line(error)}.") from error
        try:
            return {path: np.asarray(leaf_at(action, path)).copy() for path in self._leaves}
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise self._wrong_action(
                f"an action, {reprlib.repr(action)}, of another form"
            ) from None

    def _part(self, answers: list[dict[TreePath, Any]], path: TreePath) -> np.ndarray:
        leaf, check, rows = self._leaves[path], self._checks[path], [a[path] for a in answers]
        size = math.prod(check.shape)
        misshapen = next((row for row in rows if row.size != size), None)
        if misshapen is None:
            batch = np.array([row.reshape(check.shape) for row in rows])
        else:
            batch = misshapen[None]
        if problem := check.problem(batch):
            name = "".join(f"[{key!r}]" for key in path)
            raise self._wrong_action(f"an action{name} that {problem[1]}")
        return into_box(leaf, batch) if isinstance(leaf, Box) else batch.astype(leaf.dtype)

    def _wrong_action(self, what: str) -> StageError:
        return StageError(f"{self._name} gave {what}. Actions are {self.action_space}.")
