"""An env's schema: what its spaces imply, with what it declares in `metadata["schema"]`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import gymnasium as gym
from gymnasium import Space, wrappers
from gymnasium.spaces import Dict, Discrete, Tuple

from ..base.errors import InputError
from ..base.schema import Part, Schema
from ..base.spaces import Leaf, TreePath
from .making import Select
from .masks import OBSERVATION_KEY, ShowMask

MUJOCO = ("gymnasium.envs.mujoco.", "gymnasium_robotics.")  # where `dt` is the time of one step
FRAME_SKIPS = (wrappers.MaxAndSkipObservation, wrappers.AtariPreprocessing)


def env_schema(env: gym.Env) -> Schema:
    """A wrapper keeps the names of the parts whose spaces it leaves alone, or declares its own."""
    declared = env.metadata.get("schema")
    space, action_space = _supported(env.observation_space), _supported(env.action_space)
    if not isinstance(env, gym.Wrapper) or declared != env.env.metadata.get("schema"):
        return _declared_schema(env, space, action_space)
    inner = env_schema(env.env)
    if isinstance(env, Select):
        return view_schema(inner, space, env.keys[0] if len(env.keys) == 1 else None)
    if isinstance(env, wrappers.FrameStackObservation):
        return stacked_schema(inner, space)
    if isinstance(env, ShowMask):
        return masked_schema(inner, space)
    actions = _described(Schema.of(space, action_space).actions, _by_path(inner.actions))
    rate = inner.rate if _steps_once(env) else None
    return replace(view_schema(inner, space), actions=actions, rate=rate)


def view_schema(schema: Schema, space: Space, key: str | None = None) -> Schema:
    """For observations in `space`, which holds some of the schema's parts, or its part `key`."""
    parts = _by_path(schema.observations)
    if key is not None:
        parts = {path[1:]: part for path, part in parts.items() if path[0] == key}
    return _observing(schema, space, parts)


def stacked_schema(schema: Schema, space: Space) -> Schema:
    """For stacks of its observations, in `space`. Two stacked `x` are named `x[t-1]` and `x`."""
    stacks, parts = _by_path(Schema.of(space, schema.action_space).observations), {}
    for frame in schema.observations:
        stack = stacks[frame.path]
        suffixes = [f"[t-{age}]" for age in range(stack.shape[0] - 1, 0, -1)] + [""]
        names = frame.names and tuple(name + end for end in suffixes for name in frame.names)
        kind = frame.kind if frame.kind in ("angles", "depth") else stack.kind
        parts[frame.path] = replace(stack, names=names, kind=kind, unit=frame.unit)
    return _observing(schema, space, parts)


def masked_schema(schema: Schema, space: Space) -> Schema:
    """For its observations with an action mask, in `space`."""
    prefix = () if isinstance(schema.observation_space, Dict) else (OBSERVATION_KEY,)
    return _observing(schema, space, {(*prefix, *p.path): p for p in schema.observations})


def _supported(space: Space) -> Space:
    """With a stand-in for each part that an outer wrapper must remove, such as MiniGrid's text."""
    if isinstance(space, Dict):
        return Dict({key: _supported(part) for key, part in space.items()})
    if isinstance(space, Tuple):
        return Tuple(map(_supported, space))
    return space if isinstance(space, Leaf) else Discrete(1)


def _declared_schema(env: gym.Env, space: Space, action_space: Space) -> Schema:
    try:
        schema = Schema.of(space, action_space, **env.metadata.get("schema") or {})
    except (InputError, TypeError, ValueError) as error:
        raise InputError(f"{type(env).__name__}.metadata['schema']: {error}") from None
    dt = getattr(env, "dt", None) if type(env).__module__.startswith(MUJOCO) else None
    return replace(schema, rate=round(1 / dt, 6)) if dt and not schema.rate else schema


def _steps_once(wrapper: gym.Wrapper) -> bool:
    """A `step` of the user's own may repeat each action, which changes the rate."""
    package = type(wrapper).step.__module__.partition(".")[0]
    return package in ("gymnasium", "demoflow") and not isinstance(wrapper, FRAME_SKIPS)


def _observing(schema: Schema, space: Space, known: Mapping[TreePath, Part]) -> Schema:
    parts = _described(Schema.of(space, schema.action_space).observations, known)
    flags = schema.actions[0].categories if len(schema.actions) == 1 else None
    named = (replace(part, names=flags) if part.kind == "mask" else part for part in parts)
    return replace(schema, observations=tuple(named))


def _described(parts: Sequence[Part], known: Mapping[TreePath, Part]) -> tuple[Part, ...]:
    """Each part with what is known of it, if its space is still the same."""
    described = []
    for part in parts:
        old = known.get(part.path)
        if old and part.kind != "mask" and (old.space is part.space or old.space == part.space):
            part = replace(old, path=part.path, name=part.name)
        described.append(part)
    return tuple(described)


def _by_path(parts: Sequence[Part]) -> dict[TreePath, Part]:
    return {part.path: part for part in parts}
