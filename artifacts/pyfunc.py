"""How `mlflow.pyfunc` loads our models. Stored models name this module, so it must not move."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from ..rl_core.base.errors import InputError
from ..rl_core.base.spaces import Leaf, SpaceCheck, Tree, build_tree, leaves, shape_of
from .loading import load_policy

EPISODE_KEYS = {"observations", "actions", "rewards", "target_return"}


class RefusedInput(MlflowException, InputError):
    """MLflow's server answers with the message of its own errors, and a traceback for others."""


class PyfuncPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any) -> np.ndarray:
        """Actions for a batch of raw observations.

        A Decision Transformer takes one episode so far, as a dict of T + 1 `observations`, T
        `actions`, T `rewards` and optionally a `target_return`, and gives a batch of one action.
        """
        try:
            if hasattr(self.policy, "act_after"):
                return self._next_action(model_input)
            return self.policy.act(self._observations(model_input))
        except InputError as error:
            raise RefusedInput(str(error), INVALID_PARAMETER_VALUE) from None

    def _next_action(self, episode: Any) -> np.ndarray:
        if not isinstance(episode, Mapping) or not {"observations"} <= {*episode} <= EPISODE_KEYS:
            raise InputError(
                "A Decision Transformer takes the episode so far: a dict of T + 1 'observations', "
                "T 'actions', T 'rewards', and optionally a 'target_return'."
            )
        policy = copy.copy(self.policy)  # a server may be answering other requests meanwhile
        number = Box(-np.inf, np.inf, ())
        target = [episode.get("target_return", policy.target_return)]
        policy.target_return = float(_batch("target_return", target, number)[0])
        return policy.act_after(
            self._observations(episode["observations"]),
            _batch("actions", episode.get("actions", []), policy.action_space),
            _batch("rewards", episode.get("rewards", []), number).astype(np.float64),
        )

    def _observations(self, data: Any) -> Tree:
        space = self.policy.observation_space
        if hasattr(data, "to_numpy"):  # a DataFrame
            data = data.to_dict("list") if isinstance(space, Dict | Tuple) else data.to_numpy()
            data = np.ravel(data) if isinstance(space, Discrete) else data
        parts = {}
        for path, leaf in leaves(space):
            name, values = "observations" + "".join(f"[{key!r}]" for key in path), data
            try:
                for key in path:
                    values = _part(values, key)
            except (LookupError, TypeError):
                raise InputError(f"{name} is missing. The space is {space}.") from None
            parts[path] = _batch(name, values, leaf)
        if len(sizes := {len(part) for part in parts.values()}) > 1:
            raise InputError(f"The observations' parts differ in length: {sorted(sizes)}.")
        if sizes == {0}:
            raise InputError("There are no observations.")
        return build_tree(space, parts.__getitem__)


def _part(values: Any, key: str | int) -> Any:
    """From a dict of batches, or a batch of dicts. JSON names a Tuple's parts "0", "1", …."""
    if isinstance(values, np.ndarray) and values.dtype == object:  # how MLflow wraps inner dicts
        values = values.tolist()
    if isinstance(values, Mapping):
        return values[key if key in values else str(key)]
    rows = [
        row.tolist() if getattr(row, "dtype", None) == np.dtype(object) else row for row in values
    ]
    if rows and all(isinstance(row, Mapping) for row in rows):
        return [_part(row, key) for row in rows]
    if isinstance(values, tuple):
        return values[key]  # type: ignore[index]
    raise TypeError  # a list could be a Tuple's parts or a batch of Tuples


def _batch(name: str, values: Any, space: Leaf) -> np.ndarray:
    """A network would give some action for anything, so what it cannot mean is refused."""
    try:
        batch = np.asarray(values)
        batch = batch if batch.dtype.kind in "biuf" else np.array(batch.tolist())
    except ValueError:
        raise InputError(f"{name} has rows of different lengths.") from None
    if batch.shape == (0,):
        return np.zeros((0, *shape_of(space)), space.dtype)
    if batch.dtype.kind not in "biuf":
        raise InputError(f"{name} is not numeric.")
    if batch.ndim == 0 or batch.shape[1:] != shape_of(space):
        wanted = ", ".join(["batch", *map(str, shape_of(space))])
        raise InputError(f"{name} has shape {batch.shape}, not ({wanted}).")
    if np.dtype(space.dtype).kind == "f":  # a real sensor may read past its stated bounds
        space = Box(-np.inf, np.inf, shape_of(space))
    if problem := SpaceCheck(space).problem(batch):
        raise InputError(f"{name}: row {problem[0]} {problem[1]}.")
    return batch


def _load_pyfunc(data_path: str) -> PyfuncPolicy:
    return PyfuncPolicy(load_policy(data_path))
