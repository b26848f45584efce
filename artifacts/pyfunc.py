"""How `mlflow.pyfunc` loads our models. Stored models name this module, so it must not move."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete

from ..rl_core.errors import InputError
from ..rl_core.spaces import Tree, build_tree, leaf_at
from .loading import load_policy


class PyfuncPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any) -> np.ndarray:
        """Actions for a batch of raw observations.

        A Decision Transformer takes one episode so far, as a dict of T + 1 `observations`, T
        `actions`, T `rewards` and optionally a `target_return`, and gives a batch of one action.
        """
        if not hasattr(self.policy, "act_after"):
            return self.policy.act(self._observations(model_input))
        if not isinstance(model_input, Mapping) or "observations" not in model_input:
            raise InputError(
                "A Decision Transformer takes the episode so far: a dict of T + 1 'observations', "
                "T 'actions' and T 'rewards'."
            )
        policy = copy.copy(self.policy)  # a server may be answering other requests meanwhile
        policy.target_return = float(model_input.get("target_return", policy.target_return))
        return policy.act_after(
            self._observations(model_input["observations"]),
            np.asarray(model_input.get("actions", [])),
            np.asarray(model_input.get("rewards", []), np.float64),
        )

    def _observations(self, data: Any) -> Tree:
        space = self.policy.observation_space
        if hasattr(data, "to_numpy"):  # a DataFrame
            data = data.to_dict("list") if isinstance(space, Dict) else data.to_numpy()
            data = np.ravel(data) if isinstance(space, Discrete) else data
        try:
            return build_tree(space, lambda place: np.asarray(leaf_at(data, place)))
        except (LookupError, TypeError) as error:
            raise InputError(f"The observations do not have the structure of {space}.") from error


def _load_pyfunc(data_path: str) -> PyfuncPolicy:
    return PyfuncPolicy(load_policy(data_path))
