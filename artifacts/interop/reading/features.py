"""Pick, rename, slice and join a source's named arrays, as the options for keys ask."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ....rl_core.base.episode import tree_leaves
from ....rl_core.base.errors import DamagedError, InputError, suggest
from ....rl_core.base.schema import Part
from ....rl_core.base.spaces import MASK_KEY, Tree
from ...datasets.stream import map_rows
from ..import_options import split_keys
from .labels import described, labels_of

WHOLE = "observation"  # the one key of an observation that is not a Dict
_RANGE = r"\s*(?:-?\d+|-?\d*\s*:\s*-?\d*)\s*"
_RANGES = re.compile(rf"{_RANGE}(?:,{_RANGE})*")
_SLICED = re.compile(r"(.+?)\s*\[([^\[\]]+)\]")


@dataclass(frozen=True)
class Feature:
    key: str  # in the source
    name: str | None = None  # in the dataset, if that is another
    ranges: str = ""  # of a row, such as `0:2`, or names for `by_name` to find, such as `pan|lift`

    def of(self, parts: Mapping[str, Any]) -> Tree:
        values = parts[self.key]
        if not self.ranges:
            return values
        if isinstance(values, dict | tuple):
            raise InputError(f"{self.key} has several parts, so it cannot be sliced.")
        index = (slice(None), *self.slices(values.shape[1:]))
        return map_rows(lambda rows: rows[index], values)

    def slices(self, shape: tuple[int, ...]) -> list[slice]:
        """Unlike Python's own, a range may not reach past the end."""
        if not _RANGES.fullmatch(self.ranges):
            raise InputError(f"{self.key}[{self.ranges}]: it has no element of such a name.")
        outside = InputError(f"{self.key}[{self.ranges}] is not within its shape, {shape}.")
        found, texts = [], self.ranges.split(",")
        if len(texts) > len(shape):
            raise outside
        for text, size in zip(texts, shape, strict=False):
            ends = [int(end) if end.strip() else None for end in text.split(":")]
            first = ends[0] or 0
            found.append(slice(*ends) if len(ends) > 1 else slice(first, first + 1 or None))
            if any(abs(end or 0) > size for end in ends) or not range(size)[found[-1]]:
                raise outside
        return found


def choose(keys: Collection[str], specs: str | Sequence[str], option: str) -> list[Feature]:
    """A spec is `[NAME=]KEY[[RANGES]]`, and KEY may hold `*`. A key as it stands comes first."""
    found: list[Feature] = []
    for spec in [specs] if isinstance(specs, str) else specs:
        if features := _features(keys, spec):
            found += features
        elif len(several := split_keys(spec)) > 1:
            found += choose(keys, several, option)
        else:
            listed = f"It has: {', '.join(keys)}." if len(keys) <= 30 else suggest(spec, keys)
            raise InputError(f"{option}: it has no key '{spec}'. {listed}")
    return list(dict.fromkeys(found))


def by_name(features: Sequence[Feature], parts: Sequence[Part]) -> list[Feature]:
    """`state[pan|lift]` becomes a feature for each element's position, and those are joined."""
    vectors = {".".join(map(str, p.path)) or WHOLE: p.names for p in parts if len(p.shape) == 1}
    found = []
    for feature in features:
        names, wanted = vectors.get(feature.key) or (), feature.ranges.split("|")
        if set(wanted) <= set(names) and not _RANGES.fullmatch(feature.ranges):
            found += [replace(feature, ranges=str(names.index(name))) for name in wanted]
        else:
            found.append(feature)
    return found


def _features(keys: Collection[str], spec: str) -> list[Feature]:
    name, equals, rest = (part.strip() for part in spec.partition("="))
    for new_name, text in [(None, spec), *([(name, rest)] if equals and name else [])]:
        sliced = _SLICED.fullmatch(text)
        for pattern, ranges in [(text, ""), *([sliced.groups()] if sliced else [])]:
            if matches := _matches(keys, pattern):
                return [Feature(key, new_name, ranges) for key in matches]
    return []


def _matches(keys: Collection[str], pattern: str) -> list[str]:
    """In another letter case only where there is none in the given one."""
    if pattern in keys:
        return [pattern]
    expression = ".*".join(map(re.escape, re.split(r"\*+", pattern.strip())))
    found = [key for key in keys if re.fullmatch(expression, key.strip(), re.DOTALL)]
    found = found or [k for k in keys if re.fullmatch(expression, k.strip(), re.I | re.DOTALL)]
    return found if "*" in pattern or len(found) == 1 else []


def named(observations: Tree) -> dict[str, Any]:
    return observations if isinstance(observations, dict) else {WHOLE: observations}


def with_mask(observations: Tree, mask: Any) -> dict[str, Any]:
    return named(observations) | {MASK_KEY: mask}


def as_observation(features: Sequence[Feature], parts: Mapping[str, Any]) -> dict[str, Any]:
    """Features of one name are joined."""
    groups: dict[str, list[Tree]] = {}
    for feature in features:
        groups.setdefault(feature.name or feature.key, []).append(feature.of(parts))
    return {name: joined(tuple(of)) if len(of) > 1 else of[0] for name, of in groups.items()}


def as_action(features: Sequence[Feature], parts: Mapping[str, Any]) -> np.ndarray:
    values = [feature.of(parts) for feature in features]
    return np.asarray(joined(tuple(values)) if len(values) > 1 else values[0])


def action_part(features: Sequence[Feature], parts: Mapping[str, Part]) -> Part:
    """Describes what `as_action` gives. `parts` has one for each of the features' keys."""
    action = as_action(features, {key: labels_of(part, part.shape) for key, part in parts.items()})
    space = Box(-np.inf, np.inf, action.shape[1:], np.float32)
    return replace(described(Part((), "action", "numbers", space), action), name="action")


def as_reward(features: Sequence[Feature], parts: Mapping[str, Any]) -> np.ndarray | None:
    if not features:
        return None
    terms = joined(tuple(feature.of(parts) for feature in features))
    if terms.shape[1] != len(features):
        keys = ", ".join(feature.key for feature in features)
        raise DamagedError(f"{keys} does not hold one number in each row, as a reward does.")
    return terms.sum(axis=1, dtype=np.float64)


def joined(tree: Tree) -> np.ndarray:
    """The parts of each row side by side, as one vector."""
    parts = (np.asarray(part) for _, part in tree_leaves(tree))
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
