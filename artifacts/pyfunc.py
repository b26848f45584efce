"""How `mlflow.pyfunc` loads our models. Stored models name this module, so it must not move."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from mlflow.exceptions import MlflowException

from ..rl_core.base.actions import option_counts
from ..rl_core.base.errors import InputError
from ..rl_core.base.schema import Part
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
from .loading import load_policy
from .policies.frames import ELEMENT, from_columns, has_names, json_keys, to_columns
from .policies.storage import episode_keys, with_acting
from .tracking.packaging import serve_every_request_form

NUMBER = Box(-np.inf, np.inf, ())


class RefusedInput(MlflowException, InputError):
    """MLflow's server answers with the message of its own errors, and a traceback for others."""


class PyfuncPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any) -> Tree:
        """Actions for a batch of raw observations. Named columns are answered with a DataFrame.

        A policy with memory takes one episode so far, as a dict, and gives its next actions. So
        nothing is kept between calls, and callers' episodes cannot mix.
        """
        try:
            return _predict(self.policy, model_input)
        except InputError as error:
            raise RefusedInput.invalid_parameter_value(str(error)) from None


def _predict(policy: Any, data: Any) -> Tree:
    keys, index = episode_keys(policy), None
    is_episode = bool(keys) and isinstance(data, Mapping) and "observations" in data
    columns = None if is_episode else _named_columns(data, policy.schema.observations)
    if not has_memory(policy):
        actions, index = policy.act(_observations(data, policy)), getattr(data, "index", None)
    elif is_episode and set(data) <= set(keys):
        actions = _next_actions(policy, data)
    elif columns and not policy.plays_back:  # one unit's latest rows
        actions = _next_actions(policy, {"observations": data})
    else:
        wanted = f"its last {policy.history.length} 'observations', or all so far"
        if policy.plays_back:
            wanted = (
                "T + 1 'observations', T 'actions', T 'rewards', and optionally a 'target_return'"
            )
        if policy.noise_shape:
            wanted += f", and optionally 'noise' of shape {policy.noise_shape}"
        raise InputError(f"This policy takes the episode so far: a dict of {wanted}.")
    if not columns:
        return json_keys(actions)
    # A table with columns such as `x[0]` holds no lists.
    lists = not any(ELEMENT.fullmatch(str(name)) for name in columns)
    named = to_columns(policy.schema.actions, actions, lists)
    cells = {name: c.tolist() if c.ndim > 1 else c for name, c in named.items()}
    return pd.DataFrame(cells, index if isinstance(index, pd.Index) else None)


def _named_columns(data: Any, parts: Sequence[Part]) -> dict[str, list[Any]] | None:
    """From a DataFrame, a dict of columns or a list of rows. None for the space's own form."""
    if not has_names(parts):
        return None
    if isinstance(data, pd.DataFrame):
        if not data.columns.is_unique:
            raise InputError(
                f"Two columns are named '{data.columns[data.columns.duplicated()][0]}'."
            )
        named = any(isinstance(name, str) for name in data.columns)
        return {str(name): cells.tolist() for name, cells in data.items()} if named else None
    data = _unwrapped(data)
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        data = {name: [row.get(name) for row in data] for name in data[0]}
    if not isinstance(data, Mapping) or all(p.path and str(p.path[0]) in data for p in parts):
        return None
    return {name: _cells(values) for name, values in data.items()}


def _cells(values: Any) -> list[Any]:
    """MLflow's server makes an array of each value, even of a lone one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    cells = values if isinstance(values, list | tuple) else [values]
    return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]


def _next_actions(policy: MemoryPolicy, episode: Mapping[str, Any]) -> Tree:
    given = {}
    if policy.plays_back:
        given["actions"] = _tree("actions", episode.get("actions", []), policy)
        given["rewards"] = _batch("rewards", episode.get("rewards", []), NUMBER).astype(np.float64)
    if "noise" in episode:
        given["noise"] = _batch("noise", [episode["noise"]], Box(-1, 1, policy.noise_shape))[0]
    if "target_return" in episode:
        policy = copy.copy(policy)  # a server may be answering other requests meanwhile
        target = float(_batch("target_return", [episode["target_return"]], NUMBER)[0])
        with_acting(policy, target_return=target)
    return policy.act_after(_observations(episode["observations"], policy), **given)


def _observations(data: Any, policy: Any) -> Tree:
    observations = _tree("observations", data, policy)
    if not tree_length(observations):
        raise InputError("There are no observations.")
    if is_masked(policy.observation_space):
        counts = np.array(option_counts(policy.action_space))
        allowed = np.add.reduceat(observations[MASK_KEY] != 0, np.cumsum(counts) - counts, axis=1)
        if len(stuck := np.flatnonzero(~allowed.all(axis=1))):
            raise InputError(f"{MASK_KEY}: row {stuck[0]} allows no action.")
    return observations


def _tree(what: str, data: Any, policy: Any) -> Tree:
    """The policy's "observations" or "actions", from any of the forms that they come in."""
    schema = policy.schema
    parts = getattr(schema, what)
    space = policy.action_space if what == "actions" else policy.observation_space
    if columns := _named_columns(data, parts):
        if len(sizes := {len(cells) for cells in columns.values()}) > 1:
            raise InputError(f"The columns differ in length: {sorted(sizes)}.")
        # A table has other columns too. On a robot, another joint means another robot.
        found = from_columns(parts, columns, strict=bool(schema.robot or schema.rate))
        data = build_tree(space, found.__getitem__)
    elif isinstance(data, pd.DataFrame):
        data = data.to_dict("list") if isinstance(space, Dict | Tuple) else data.to_numpy()
        data = np.ravel(data) if isinstance(space, Discrete) else data
    batches, empty = {}, data.size == 0 if isinstance(data, np.ndarray) else data == []
    for path, leaf in leaves(space):
        name, values = what + "".join(f"[{key!r}]" for key in path), data
        try:
            for key in () if empty else path:
                values = _part(values, key)
        except (LookupError, TypeError):
            raise InputError(f"{name} is missing. The space is {space}.") from None
        batches[path] = _batch(name, values, leaf)
    if len(sizes := {len(batch) for batch in batches.values()}) > 1:
        raise InputError(f"The {what}' parts differ in length: {sorted(sizes)}.")
    return build_tree(space, batches.__getitem__)


def _unwrapped(values: Any) -> Any:
    """MLflow's server wraps inner dicts in arrays of objects."""
    return values.tolist() if isinstance(values, np.ndarray) and values.dtype == object else values


def _part(values: Any, key: str | int) -> Any:
    """From a dict of batches, or a batch of dicts. JSON names a Tuple's parts "0", "1", …."""
    if isinstance(values := _unwrapped(values), Mapping):
        return values[key if key in values else str(key)]
    rows = [_unwrapped(row) for row in values]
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
    serve_every_request_form()
    return PyfuncPolicy(load_policy(data_path))
