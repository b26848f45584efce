"""The spaces of a Stable-Baselines3 model, from the printed fields beside their pickles."""

import re
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import bounds, is_image, leaves, shape_of
from ..reading.limits import check_shape


def model_spaces(data: dict[str, Any], given: tuple[Space, Space] | None) -> tuple[Space, Space]:
    """The env's spaces if they are given, after a check that the model was made for them."""
    observations, actions = _space(data["observation_space"]), _space(data["action_space"])
    if not isinstance(actions, Box | Discrete):
        raise InputError("Its actions are neither Discrete nor Box.")
    if given is None:
        if observations is None:
            raise InputError("Its observation space cannot be read from the zip, so give its env.")
        given = observations, actions
    if observations is None:
        fits = _same_keys(data["observation_space"], given[0])
    else:
        fits = _form(observations) == _form(given[0])
    if not (fits and _same_actions(actions, given[1])):
        raise InputError(
            f"It does not fit the env. It maps {observations or 'a Dict'} to {actions}; the env "
            f"has {given[0]} and {given[1]}."
        )
    for _, leaf in (*leaves(given[0]), *leaves(actions)):
        if is_image(leaf) or (leaf.dtype == np.uint8 and len(shape_of(leaf)) == 3):
            raise InputError("It takes images, and only MLPs on vectors are supported.")
        if isinstance(leaf, Discrete | MultiDiscrete) and np.any(leaf.start):
            raise InputError(f"Its {leaf} does not start at 0, which Stable-Baselines3 ignores.")
    return given


def _space(fields: dict[str, Any]) -> Space | None:
    """None for a Dict, whose parts are printed only in outline."""
    kind = fields[":type:"].rstrip("'>").rpartition(".")[2]
    if kind == "Dict":
        return None
    if kind == "Discrete":
        return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
    shape = tuple(fields["_shape"] if "_shape" in fields else fields["shape"])
    check_shape("its space", (1, *shape))
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "MultiDiscrete":
        return MultiDiscrete(_numbers(fields["nvec"]).reshape(shape).astype(np.int64))
    if kind != "Box":
        raise InputError(f"It has a {kind} space, which is not supported.")
    dtype = np.dtype(fields["dtype"]).type
    if "..." in fields["low"]:  # NumPy prints only the ends of a long array
        return Box(-np.inf, np.inf, shape, np.float32)
    low, high = (_numbers(fields[side]).reshape(shape).astype(dtype) for side in ("low", "high"))
    return Box(low, high, shape, dtype)


def _numbers(printed: str) -> np.ndarray:
    return np.array(re.sub(r"[][,]", " ", printed).split(), np.float64)


def _form(space: Space) -> Any:
    counts = bounds(space)[1].tolist() if isinstance(space, Discrete | MultiDiscrete) else None
    return isinstance(space, Dict), space.shape, counts


def _same_actions(recorded: Box | Discrete, space: Space) -> bool:
    if not isinstance(space, Box | Discrete) or _form(recorded) != _form(space):
        return False
    return np.allclose(bounds(recorded), bounds(space), rtol=1e-6, atol=1e-7)  # printed rounded


def _same_keys(fields: dict[str, Any], space: Space) -> bool:
    keys = re.findall(r"'([^']*)'[,:] [A-Z]\w+\(", fields["spaces"])
    if not isinstance(space, Dict) or sorted(keys) != sorted(space.spaces):
        return False
    if keys != sorted(keys):
        raise InputError("The keys of its Dict observation are not in alphabetical order.")
    return True
