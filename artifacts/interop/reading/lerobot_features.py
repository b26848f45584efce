"""What the `features` in LeRobot's `meta/info.json` say of a column or a camera."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from ....rl_core.base.schema import Part, name_key
from ...datasets.stream import Values
from .images import is_depth

# LeRobot's defaults for the quantisation of a depth video. The lengths are in metres.
DEPTH_SCALE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def feature_part(
    key: str, feature: dict[str, Any], values: Values, warn: Callable[[str], None]
) -> Part:
    """The shape is that of the rows, as the stated one is often wrong."""
    info, shape, is_camera = _info(feature), values.shape[1:], feature.get("dtype") == "video"
    if categories := info.get("categories"):
        return Part((key,), key, "category", Discrete(len(categories)), categories=categories)
    space = Box(0, 1, shape)
    if is_depth(key, values, marked=_marked_as_depth(info) or feature.get("dtype") == "image"):
        unit = info.get("depth_unit") or ("mm" if is_camera else None)
        return Part((key,), key, "depth", space, unit=unit)
    names = _flat_names(feature.get("names")) if len(shape) < 3 else []
    if len(names) != math.prod(shape):
        if len(names) > len(shape):  # fewer are the names of its axes, as in ["state"]
            warn(
                f"{key} has {math.prod(shape)} numbers and {len(names)} names, which are left out."
            )
        names = []
    kind = "angles" if info.get("angles") else "numbers"
    return Part((key,), key, kind, space, _numbered(names) or None, unit=info.get("unit"))


def depth_levels(feature: dict[str, Any]) -> np.ndarray | None:  # [4096]
    """The depth of each of a video's codes: in whole millimetres, or in metres if so recorded."""
    if not _marked_as_depth(info := _info(feature)):
        return None
    low, high, shift, use_log = (info.get(f"video.{k}", v) for k, v in DEPTH_SCALE.items())
    metres = np.linspace(low, high, 4096)
    if use_log:
        metres = np.geomspace(low + shift, high + shift, 4096) - shift
    if info.get("depth_unit") == "m":
        return metres.astype(np.float32)
    return np.rint(1000 * metres).clip(0, 65535).astype(np.uint16)


def _info(feature: dict[str, Any]) -> dict[str, Any]:
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})  # v2.0's, and later
    return {name: value for name, value in info.items() if value is not None}


def _marked_as_depth(info: dict[str, Any]) -> bool:
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _flat_names(names: Any) -> list[str]:
    """From a list, nested lists, groups as in {"motors": […]}, or places as in {"x": 0}."""
    if isinstance(names, list):
        return [name for inner in names for name in _flat_names(inner)]
    if not isinstance(names, dict):
        return [] if names is None else [str(names)]
    if all(isinstance(place, int) for place in names.values()):
        return sorted(names, key=names.__getitem__)
    flat = _flat_names(list(names.values()))
    if len(set(flat)) == len(flat) or len(names) == 1:
        return flat
    return [f"{group}.{name}" for group, inner in names.items() for name in _flat_names(inner)]


def _numbered(names: list[str]) -> tuple[str, ...]:
    """Two arms may both have a `waist`. The second is `waist#2`."""
    seen, numbered = Counter(), []
    for name in names:
        seen[name_key(name)] += 1
        numbered.append(name if seen[name_key(name)] == 1 else f"{name}#{seen[name_key(name)]}")
    return tuple(numbered)
