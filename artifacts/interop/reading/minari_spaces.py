"""Spaces as Minari's metadata writes them, in both directions."""

import json
import math
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import ActionMask
from .limits import MAX_DEPTH, MAX_PARTS, MAX_VALUES, check_limit
from .source import Request

IS_MASK = "is_action_mask"  # our own field, which Minari ignores


def space_from_minari(text: str | None, request: Request | None = None) -> Space | None:
    """With `request`, only the wanted keys are read, so that the others may be of any kind."""
    if text is None:
        return None
    check_limit("A space", text.count('"type"'), 2 * MAX_PARTS, "parts")
    described = json.loads(text)
    if request and described["type"] == "Dict":
        parts = described["subspaces"]
        described["subspaces"] = {key: parts[key] for key in request.wanted(parts)}
    return _space(described, ())


def _space(described: dict[str, Any], place: tuple[str | int, ...]) -> Space:
    check_limit("A space", len(place), MAX_DEPTH, "levels")
    match described["type"]:
        case "Dict":
            parts = described["subspaces"].items()
            return Dict({key: _space(part, (*place, key)) for key, part in parts})
        case "Tuple":
            return Tuple(_space(part, (*place, i)) for i, part in enumerate(described["subspaces"]))
        case "Discrete":
            return Discrete(described["n"], start=described.get("start", 0))
        case "MultiDiscrete":
            dtype = np.dtype(described.get("dtype", "int64")).type
            return MultiDiscrete(described["nvec"], dtype, start=described.get("start"))
        case "MultiBinary":
            size = described["n"]
            check_limit("A space", math.prod(np.ravel(size).tolist()), MAX_VALUES, "values")
            return (ActionMask if described.get(IS_MASK) else MultiBinary)(size)
        case "Text":
            lengths = {name: described[name] for name in ("max_length", "min_length")}
            return Text(**lengths, charset=described["charset"])
        case "Box":
            shape, dtype = tuple(described["shape"]), np.dtype(described["dtype"]).type
            check_limit("A space", math.prod(map(int, shape)), MAX_VALUES, "values")
            low, high = (
                np.broadcast_to(np.array(described[side], dtype), shape).copy()
                for side in ("low", "high")
            )
            return Box(low, high, shape, dtype)
    hint = f" Leave out '{place[0]}' with observation_keys." if place else ""
    raise InputError(f"It has a {described['type']} space, which is not supported.{hint}")


def space_to_minari(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {k: space_to_minari(v) for k, v in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [space_to_minari(part) for part in space.spaces]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "dtype": "int64", "start": int(space.start), "n": int(space.n)}
    if isinstance(space, MultiBinary):
        mark = {IS_MASK: True} if isinstance(space, ActionMask) else {}
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist(), **mark}
    if isinstance(space, Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    dtype = str(space.dtype)
    if isinstance(space, MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": dtype, **sizes}
    assert isinstance(space, Box)
    limits = {"low": space.low.tolist(), "high": space.high.tolist()}
    return {"type": "Box", "dtype": dtype, "shape": list(space.shape), **limits}
