"""How `mlflow.pyfunc` loads our models. Stored models name this module, so it must not move."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Discrete, Text
from mlflow.exceptions import MlflowException

from ..rl_core.base.actions import option_counts
from ..rl_core.base.errors import InputError
from ..rl_core.base.policy import Tasks
from ..rl_core.base.schema import Part, name_key
from ..rl_core.base.spaces import (
    MASK_KEY,
    Leaf,
    SpaceCheck,
    Tree,
    build_tree,
    is_masked,
    is_text,
    shape_of,
    tree_length,
)
from ..rl_core.nets.memory import MemoryPolicy, has_memory
from .loading import load_policy
from .policies.frames import ELEMENT, from_columns, has_names, json_keys, task_column, to_columns
from .policies.storage import episode_keys, with_acting

NUMBER = Box(-np.inf, np.inf, ())


class RefusedInput(MlflowException, InputError):
    """MLflow's server answers with the message of its own errors, and a traceback for others."""


class PyfuncPolicy:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any) -> Tree:
        """Actions for a batch of raw observations. Named columns are answered with a DataFrame.

        A policy with memory takes one episode so far, as a dict, and gives its next actions. So
        nothing is kept between calls, and callers' episodes cannot mix. A column or key `task`
        holds the sentence.
        """
        try:
            return _predict(self.policy, model_input)
        except InputError as error:
            raise RefusedInput.invalid_parameter_value(str(error)) from None


def _predict(policy: Any, data: Any) -> Tree:
    keys, schema = episode_keys(policy), policy.schema
    data, tasks = _split_tasks(data, policy)
    if keys and isinstance(data, Mapping) and "observations" in data and set(data) <= set(keys):
        return json_keys(_next_actions(policy, data, tasks))
    columns, by_name = _columns(data, schema.observations)
    if not has_memory(policy):
        observations = _observations(data, policy)
        actions = (
            policy.act(observations) if tasks is None else policy.act(observations, None, tasks)
        )
    elif by_name and not policy.reads_actions_and_rewards:  # the latest rows
        actions = _next_actions(policy, {"observations": data}, tasks)
    else:
        raise InputError(f"This policy takes the episode so far: a dict of {', '.join(keys)}.")
    if not by_name:
        return json_keys(actions)
    # A table with columns such as `x[0]` holds no lists.
    named = to_columns(schema.actions, actions, lists=not any(map(ELEMENT.fullmatch, columns)))
    index = data.index if isinstance(data, pd.DataFrame) and not keys else None
    return pd.DataFrame({n: c.tolist() if c.ndim > 1 else c for n, c in named.items()}, index)


def _split_tasks(data: Any, policy: Any) -> tuple[Any, Tasks]:
    """The input without its task column, and that column."""
    if not getattr(policy, "instructions", ()):
        return data, None
    wanted, tasks = task_column(policy.schema.observations), None
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        data = {name: [row.get(name) for row in data] for name in data[0]}
    names = list(data) if isinstance(data, pd.DataFrame | Mapping) else []
    if found := [name for name in names if name_key(str(name)) == wanted]:
        tasks = np.array(data[found[0]], object).tolist()
        rest = [name for name in names if name != found[0]]
        data = data[rest] if isinstance(data, pd.DataFrame) else {n: data[n] for n in rest}
        if rest == ["observations"] and not has_memory(policy):
            data = data["observations"]
            data = data.tolist() if isinstance(data, pd.Series) else data
    if tasks is None and policy.needs_tasks:
        raise InputError(
            f"This policy does several tasks, and was not told which. Give a column or key "
            f"'{wanted}', with a sentence such as '{policy.instructions[0]}'."
        )
    return data, tasks[0] if isinstance(tasks, list) and len(tasks) == 1 else tasks


def _next_actions(policy: MemoryPolicy, episode: Mapping[str, Any], tasks: Tasks) -> Tree:
    given: dict[str, Any] = {} if tasks is None else {"tasks": tasks}
    if policy.reads_actions_and_rewards:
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
    parts: Sequence[Part] = getattr(policy.schema, what)
    space = policy.action_space if what == "actions" else policy.observation_space
    columns, by_name = _columns(data, parts)
    if getattr(data, "size", None) == 0 or (isinstance(data, list) and not data):
        found = {part.path: [] for part in parts}
    elif by_name:
        # A table has other columns too. On a robot, another joint means another robot.
        found = from_columns(parts, columns, strict=bool(policy.schema.robot))
    else:
        found = {part.path: columns.get(_dotted(part)) for part in parts}
    batches = {}
    for part in parts:
        name = what + "".join(f"[{key!r}]" for key in part.path)
        if (values := found[part.path]) is None:
            raise InputError(f"{name} is missing. The space is {space}.")
        rows = values if isinstance(values, list | tuple) else [values]
        if part.names and any(isinstance(row, pd.DataFrame | pd.Series) for row in rows):
            # They would be taken by position, whatever their labels.
            raise InputError(f"Give {name} as an array, or all the {what} as one DataFrame.")
        batches[part.path] = _batch(name, values, part.space)
    if len(sizes := {len(batch) for batch in batches.values()}) > 1:
        raise InputError(f"The {what}' parts differ in length: {sorted(sizes)}.")
    return build_tree(space, batches.__getitem__)


def _columns(data: Any, parts: Sequence[Part]) -> tuple[dict[str, Any], bool]:
    """Its batches by their dotted keys; and whether those are names, and not the space's keys."""
    keys = set(map(_dotted, parts))
    if not isinstance(data, pd.DataFrame):
        columns = _flattened(data, keys)
        # Under the space's own keys, a category is its code, unless it is text.
        texts = (np.array(columns.get(_dotted(p))).dtype.kind == "U" for p in parts if p.categories)
        by_name = not keys <= columns.keys() or any(texts)
        return columns, by_name and has_names(parts) and "" not in columns
    by_name = has_names(parts) and any(isinstance(name, str) for name in data.columns)
    if not by_name and not parts[0].path:
        values = data.to_numpy()
        return {
            "": values.ravel() if isinstance(parts[0].space, Discrete | Text) else values
        }, False
    if not data.columns.is_unique:
        raise InputError(f"Two columns are named '{data.columns[data.columns.duplicated()][0]}'.")
    return _flattened(data.to_dict("list"), keys), by_name


def _flattened(data: Any, leaves: Collection[str], key: str = "") -> dict[str, Any]:
    """From a dict of batches or a batch of dicts, at any depth. Anything else has the key ""."""
    if isinstance(data, np.ndarray) and data.dtype == object:  # how MLflow wraps inner dicts
        data = data.tolist()
    if isinstance(data, tuple) and key not in leaves:  # a list would be a batch of Tuples
        data = dict(enumerate(data))
    elif isinstance(data, list | tuple) and data:
        rows = [row.item() if getattr(row, "shape", None) == () else row for row in data]
        if all(isinstance(row, Mapping) for row in rows):
            data = {name: [row.get(name) for row in rows] for name in rows[0]}
    if not isinstance(data, Mapping):
        return {key: data}
    found = {}
    for name, inner in data.items():
        found |= _flattened(inner, leaves, f"{key}.{name}" if key else str(name))
    return found


def _dotted(part: Part) -> str:
    return ".".join(map(str, part.path))


def _batch(name: str, values: Any, space: Leaf) -> np.ndarray:
    """A network would give some action for anything, so what it cannot mean is refused."""
    if is_text(space):  # the policy checks each sentence
        return np.atleast_1d(np.array(values, object))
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
