"""A robot's own layout of observations and actions, and how its requests are read into it."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ...rl_core.base.actions import ActionRules
from ...rl_core.base.alignment import Alignment, align
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.schema import Part, Schema, name_key
from ...rl_core.base.spaces import SpaceCheck, Tree, bounds, build_tree, leaf_at
from .images import prepared
from .messages import Report, Request, text_of

# Left out of both names where they differ: `observation/images/top` is `top`.
PREFIXES = re.compile(r"^((observation|obs)s?\.)?(images?\.)?")
GRIPPER = re.compile(r"grip|finger|jaw|claw|suction|vacuum")
MAX_DEPTH = 8  # of nested maps


class Layout:
    """The served schema, with the rate, type and order of elements that the robot has stated.

    Observations and actions are batches of one row, and are checked.
    """

    def __init__(self, served: Schema, report: Report) -> None:
        known = [part.name for part in (*served.observations, *served.actions)]
        names = {_short(name): elements for name, elements in report.names.items()}
        for name in report.names:
            if _short(name) not in map(_short, known):
                raise InputError(f"names: the policy has no part '{name}'. {suggest(name, known)}")
        self.schema = Schema(
            tuple(_named(part, names.get(_short(part.name))) for part in served.observations),
            tuple(_named(part, names.get(_short(part.name))) for part in served.actions),
            report.rate or served.rate,
            report.robot or served.robot,
        )
        self._to_served = align(self.schema, served, ("the client", "the policy"))
        _require_action_order(self._to_served, names)
        self._observations = {p.path: SpaceCheck(p.space, False) for p in self.schema.observations}
        self._actions = {p.path: SpaceCheck(p.space, False) for p in self.schema.actions}

    def observation(self, request: Request, prompt: str | None) -> Tree:
        given = list(_flattened(request.parts))
        texts = [part for part in self.schema.observations if part.kind == "text"]
        rows = {}
        for part in self.schema.observations:
            value = self._find(part, given)
            if value is None and [part] == texts:
                value = prompt
            if value is None:
                wanted = ", ".join(map(_described, self.schema.observations))
                has = (
                    ", ".join(k[:50] + " (None)" * (v is None) for k, v in given[:20]) or "nothing"
                )
                raise InputError(
                    f"'{part.name}' is missing. The policy takes: {wanted}. The request has: {has}."
                )
            rows[part.path] = row = _row(part, value, self._observations[part.path])
            if part.kind == "mask" and not all(ActionRules(self.schema.action_space).options(*row)):
                raise InputError(f"'{part.name}' allows no action.")
        return build_tree(self.schema.observation_space, rows.__getitem__)

    def action(self, flat: Any) -> Tree:
        """One that the robot took. A person may exceed the bounds that the demos stayed in."""
        values, rows = _numbers("action", flat).ravel(), {}
        if len(values) != (size := sum(math.prod(part.shape) for part in self.schema.actions)):
            raise InputError(f"The reported action has {len(values)} numbers, not {size}.")
        for part in self.schema.actions:
            own, values = np.split(values, [math.prod(part.shape)])
            rows[part.path] = _row(part, own.reshape(part.shape), self._actions[part.path])
        return build_tree(self.schema.action_space, rows.__getitem__)

    def flat(self, actions: Tree) -> np.ndarray:  # [steps, size]
        parts = [np.asarray(leaf_at(actions, part.path)) for part in self.schema.actions]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    def blending(self) -> dict[str, np.ndarray]:  # each [size]
        """Which of the flat actions a client may blend between chunks, and how far each ranges."""
        served, blend = self._to_served.target, []
        for part in self.schema.actions:
            names = [f"{part.name} {n}" for n in part.names or range(math.prod(part.shape))]
            blend += [part.dtype.kind == "f" and not GRIPPER.search(name_key(n)) for n in names]
        limits = {part.path: np.stack(bounds(part.space)) for part in served.actions}
        own = self._to_served.source_actions(build_tree(served.action_space, limits.__getitem__))
        low, high = self.flat(own)
        return {"blend": np.array(blend), "range": high - low}

    def _find(self, part: Part, given: list[tuple[str, Any]]) -> Any:
        """By its name; by that without prefixes; or else by its elements' names."""
        name, short = _key(part.name), _short(part.name)
        by_name = [(k, v) for k, v in given if k in (name, _key(".".join(map(str, part.path))))]
        found = by_name or [(k, v) for k, v in given if _short(k) == short]
        if not found and len(self.schema.observations) == 1:
            usual = ("observation", "image" if part.kind == "rgb" else "state")
            found = [(k, v) for k, v in given if _short(k) in usual]
        if len(found) > 1:
            raise InputError(f"Both '{found[0][0]}' and '{found[1][0]}' may be '{part.name}'.")
        if found or not part.names:
            return found[0][1] if found else None
        values = {_short(key): value for key, value in given}
        elements = [values.get(f"{short}.{_key(n)}", values.get(_key(n))) for n in part.names]
        if all(element is None for element in elements):
            return None
        for element, value in zip(part.names, elements, strict=True):
            if value is None:
                raise InputError(f"'{element}' of '{part.name}' is missing.")
        return elements[0] if len(elements) == 1 else elements


def unbounded(part: Part) -> Part:
    if not (isinstance(part.space, Box) and part.dtype.kind == "f"):
        return part
    return replace(part, space=Box(-np.inf, np.inf, part.shape, part.dtype.type))


def _named(part: Part, names: tuple[str, ...] | None) -> Part:
    """A robot may have more elements than the policy reads."""
    if names is None:
        return part
    if part.names and isinstance(part.space, Box):
        whole = np.iinfo(part.dtype) if part.dtype.kind in "iu" else None
        low, high = (whole.min, whole.max) if whole else (-np.inf, np.inf)
        return replace(part, names=names, space=Box(low, high, (len(names),), part.dtype.type))
    return replace(part, names=names)


def _require_action_order(to_served: Alignment, names: Mapping[str, tuple[str, ...]]) -> None:
    """A robot that observes its joints in another order hardly takes commands in the policy's."""
    for action in to_served.target.actions:
        joints = [name_key(name) for name in action.names or ()]
        for part in to_served.source.observations if _short(action.name) not in names else ():
            own = [key for key in map(name_key, names.get(_short(part.name), ())) if key in joints]
            if own != joints and len(own) == len(joints):
                raise InputError(
                    f"names gives '{part.name}' another order than the policy's actions have: "
                    f"{', '.join(joints)}. Give the order of '{action.name}' too."
                )


def _described(part: Part) -> str:
    return f"{part.name} {part.shape}" + (f" [{', '.join(part.names[:20])}]" if part.names else "")


def _key(name: str) -> str:
    return name_key(name).replace("/", ".")


def _short(name: str) -> str:
    return PREFIXES.sub("", _key(name))


def _flattened(parts: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for name, value in parts.items():
        inner = (*path, name.decode(errors="replace") if isinstance(name, bytes) else str(name))
        if isinstance(value, dict) and len(inner) < MAX_DEPTH:
            yield from _flattened(value, inner)
        else:
            yield _key(".".join(inner)), value


def _row(part: Part, value: Any, check: SpaceCheck) -> np.ndarray:  # [1, *part.shape]
    if part.kind == "text":
        return np.array([text_of(part.name, value)])
    if part.categories and isinstance(value, str):
        codes = {name_key(category): code for code, category in enumerate(part.categories)}
        if (code := codes.get(name_key(value))) is None:
            raise InputError(f"'{part.name}' is '{value[:50]}'. {suggest(value[:50], codes)}")
        value = code
    given = _numbers(part.name, value)
    row = prepared(part, given)[None] if part.kind in ("rgb", "depth") else given[None]
    if row.size == math.prod(part.shape) == 1:  # a lone number, with or without its axis
        row = row.reshape(1, *part.shape)
    if row.shape[1:] != part.shape:
        raise InputError(f"'{part.name}' has shape {given.shape}, not {part.shape}.")
    if problem := check.problem(row):
        raise InputError(f"'{part.name}' {problem[1]}.")
    return row.astype(part.dtype)


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"'{name}' has rows of different lengths.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"'{name}' is not numeric.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"'{name}' holds {'NaN' if np.isnan(array).any() else 'infinity'}.")
    return array
