"""How `mlflow.pyfunc` loads our models. Stored models name this module, so it must not move."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from mlflow.exceptions import MlflowException

from ..rl_core.base.actions import option_counts
from ..rl_core.base.errors import InputError
from ..rl_core.base.spaces import (
    MASK_KEY,
    Leaf,
    SpaceCheck,
    Tree,
    build_tree,
    is_masked,
    leaves,
    shape_of,
    tree_length,
)
from ..rl_core.nets.memory import MemoryPolicy, has_memory
from .datasets.legend import Legend, from_frame, to_columns
from .interop.reading.fitting import fitted
from .loading import load_policy
from .policies.storage import with_acting

NUMBER = Box(-np.inf, np.inf, ())


class RefusedInput(MlflowException, InputError):
    """MLflow's server answers with the message of its own errors, and a traceback for others."""


class PyfuncPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any) -> Tree:
        """Actions for a batch of raw observations.

        A policy with memory takes one episode so far, as a dict, and gives its next actions. So
        nothing is kept between calls, and callers' episodes cannot mix.
        """
        policy = self.policy
        try:
            if has_memory(policy) and (legend := _legend_for(model_input, policy)):
                return _next_rows(policy, model_input, legend)
            if has_memory(policy):
                return _by_name(_next_actions(policy, model_input))
            actions = policy.act(_observations(model_input, policy))
            if legend := _legend_for(model_input, policy):
                return type(model_input)(to_columns(legend["actions"], actions), model_input.index)
            return _by_name(actions)
        except InputError as error:
            raise RefusedInput.invalid_parameter_value(str(error)) from None


def _legend_for(data: Any, policy: Any) -> Legend | None:
    """For a DataFrame with named columns, given to a policy that learned from a table."""
    named = hasattr(data, "columns") and any(isinstance(name, str) for name in data.columns)
    return getattr(policy, "legend", None) if named else None


def _next_rows(policy: MemoryPolicy, frame: Any, legend: Legend) -> Any:
    """The frame holds one unit's latest rows."""
    if policy.plays_back:
        raise InputError(
            "This policy takes the episode so far: a dict of T + 1 'observations', which may be a "
            "DataFrame, T 'actions' and T 'rewards'."
        )
    actions = _next_actions(policy, {"observations": frame})
    return type(frame)(to_columns(legend["actions"], actions))


def _next_actions(policy: MemoryPolicy, episode: Any) -> Tree:
    keys = {"observations", *["noise"] * bool(policy.noise_shape)}
    keys |= {"actions", "rewards", "target_return"} if policy.plays_back else set()
    if not isinstance(episode, Mapping) or not {"observations"} <= {*episode} <= keys:
        wanted = (
            "T + 1 'observations', T 'actions', T 'rewards', and optionally a 'target_return'"
            if policy.plays_back
            else f"its last {policy.history.length} 'observations', or all so far"
        )
        noise = f", and optionally 'noise' of shape {policy.noise_shape}" * bool(policy.noise_shape)
        raise InputError(f"This policy takes the episode so far: a dict of {wanted}{noise}.")
    given = {}
    if policy.plays_back:
        played = episode.get("actions", [])
        given["actions"] = _tree("actions", played, policy.action_space)
        given["rewards"] = _batch("rewards", episode.get("rewards", []), NUMBER).astype(np.float64)
    if "noise" in episode:
        given["noise"] = _batch("noise", [episode["noise"]], Box(-1, 1, policy.noise_shape))[0]
    if "target_return" in episode:
        policy = copy.copy(policy)  # a server may be answering other requests meanwhile
        target = float(_batch("target_return", [episode["target_return"]], NUMBER)[0])
        with_acting(policy, target_return=target)
    return policy.act_after(_observations(episode["observations"], policy), **given)


def _observations(data: Any, policy: Any) -> Tree:
    space = policy.observation_space
    if legend := _legend_for(data, policy):
        data = fitted(from_frame(legend["observations"], data), space) if len(data) else []
    elif hasattr(data, "to_numpy"):  # a DataFrame
        data = data.to_dict("list") if isinstance(space, Dict | Tuple) else data.to_numpy()
        data = np.ravel(data) if isinstance(space, Discrete) else data
    if not tree_length(observations := _tree("observations", data, space)):
        raise InputError("There are no observations.")
    if is_masked(space):
        counts = np.array(option_counts(policy.action_space))
        allowed = np.add.reduceat(observations[MASK_KEY] != 0, np.cumsum(counts) - counts, axis=1)
        if len(stuck := np.flatnonzero(~allowed.all(axis=1))):
            raise InputError(f"{MASK_KEY}: row {stuck[0]} allows no action.")
    return observations


def _tree(what: str, data: Any, space: Space) -> Tree:
    parts, empty = {}, data.size == 0 if isinstance(data, np.ndarray) else data == []
    for path, leaf in leaves(space):
        name, values = what + "".join(f"[{key!r}]" for key in path), data
        try:
            for key in () if empty else path:
                values = _part(values, key)
        except (LookupError, TypeError):
            raise InputError(f"{name} is missing. The space is {space}.") from None
        parts[path] = _batch(name, values, leaf)
    if len(sizes := {len(part) for part in parts.values()}) > 1:
        raise InputError(f"The {what}' parts differ in length: {sorted(sizes)}.")
    return build_tree(space, parts.__getitem__)


def _by_name(actions: Tree) -> Tree:
    """JSON would show a Tuple's parts as a batch, so they are named "0", "1", …."""
    if isinstance(actions, tuple):
        actions = {str(i): part for i, part in enumerate(actions)}
    return {k: _by_name(v) for k, v in actions.items()} if isinstance(actions, dict) else actions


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
    if problem := SpaceCheck(space, float_bounds=False).problem(batch):
        raise InputError(f"{name}: row {problem[0]} {problem[1]}.")
    return batch


def _load_pyfunc(data_path: str) -> PyfuncPolicy:
    return PyfuncPolicy(load_policy(data_path))
