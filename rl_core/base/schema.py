"""What the numbers of a dataset or a policy mean."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple

from .errors import InputError, suggest
from .spaces import (
    ActionMask,
    Leaf,
    TreePath,
    is_image,
    is_text,
    leaves,
    shape_of,
    space_from_json,
    space_to_json,
)

Kind: TypeAlias = Literal["numbers", "angles", "category", "rgb", "depth", "mask", "text"]


def name_key(name: str) -> str:
    """Names and categories match whatever their letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).strip().lower()


@dataclass(frozen=True)
class Part:
    """One array of the observation or of the action. What its source did not record is None."""

    path: TreePath  # its place in a Dict or Tuple, or () if it is the whole
    name: str
    kind: Kind
    space: Leaf
    names: tuple[str, ...] | None = None  # of its elements, in flat order
    categories: tuple[str, ...] | None = None  # what a category's 0, 1, 2, … stand for
    unit: str | None = None  # such as a depth image's "mm"

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InputError(
                f"'{self.name}': there is no kind '{self.kind}'. "
                + suggest(self.kind, get_args(Kind))
            )
        if is_text(self.space) != (self.kind == "text"):
            raise InputError(f"'{self.name}': a Text space, and no other, is of the kind 'text'.")
        options = int(self.space.n) if isinstance(self.space, Discrete) else 0
        for field, count in (("names", math.prod(self.shape)), ("categories", options)):
            if (texts := getattr(self, field)) is None:
                continue
            object.__setattr__(self, field, texts := tuple(map(str, texts)))
            if len(texts) != count or len(set(texts)) != count:
                raise InputError(
                    f"'{self.name}' is {self.space}, so it takes {count} different {field}, "
                    f"not: {', '.join(texts[:20])}."
                )

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.space)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.space.dtype)

    def to_json(self) -> dict[str, Any]:
        known = {"names": self.names, "categories": self.categories}
        return (
            {"path": list(self.path), "name": self.name, "kind": self.kind}
            | space_to_json(self.space)
            | {field: list(texts) for field, texts in known.items() if texts}
            | ({"unit": self.unit} if self.unit else {})
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Part":
        ((_, space),) = leaves(space_from_json(dict(data)))
        known = (data.get(field) for field in ("names", "categories", "unit"))
        return cls(tuple(data["path"]), data["name"], data["kind"], space, *known)


@dataclass(frozen=True)
class Schema:
    observations: tuple[Part, ...]  # in the order of `leaves`
    actions: tuple[Part, ...]
    rate: float | None = None  # steps a second
    robot: str | None = None

    def __post_init__(self) -> None:
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise InputError(f"A rate is a number of steps a second, above 0, not {self.rate}.")
        if any(part.kind == "text" for part in self.actions):
            raise InputError("Text can be observed, but cannot be an action. Use Discrete.")

    @property
    def has_images(self) -> bool:
        return any(part.kind in ("rgb", "depth") for part in self.observations)

    @classmethod
    def of(
        cls,
        observation_space: Space,
        action_space: Space,
        *,
        names: Mapping[str, Sequence[str]] | None = None,
        categories: Mapping[str, Sequence[str]] | None = None,
        kinds: Mapping[str, Kind] | None = None,
        rate: float | None = None,
        robot: str | None = None,
    ) -> "Schema":
        """What the spaces imply, with whatever else is known.

        The mappings go by a part's name: `observation`, `action`, a key of a Dict observation, or
        `action.KEY` for one of a Dict action.
        """
        observations = tuple(
            Part(path, ".".join(map(str, path)) or "observation", _kind_of(leaf), leaf)
            for path, leaf in leaves(observation_space)
        )
        actions = tuple(
            Part(path, ".".join(map(str, ("action", *path))), _kind_of(leaf), leaf)
            for path, leaf in leaves(action_space)
        )
        given = {"names": names or {}, "categories": categories or {}, "kind": kinds or {}}
        known = [part.name for part in (*observations, *actions)]
        if unknown := [name for of in given.values() for name in of if name not in known]:
            raise InputError(
                f"The spaces have no part '{unknown[0]}'. {suggest(unknown[0], known)}"
            )

        def described(part: Part) -> Part:
            return replace(part, **{k: of[part.name] for k, of in given.items() if part.name in of})

        rate = None if rate is None else float(rate)
        return cls(tuple(map(described, observations)), tuple(map(described, actions)), rate, robot)

    @cached_property
    def observation_space(self) -> Space:
        return _space_of({part.path: part.space for part in self.observations})

    @cached_property
    def action_space(self) -> Space:
        return _space_of({part.path: part.space for part in self.actions})

    @property
    def is_implied(self) -> bool:
        """Whether it says no more than its spaces do."""
        return self == Schema.of(self.observation_space, self.action_space)

    def to_json(self) -> dict[str, Any]:
        return {
            "observations": [part.to_json() for part in self.observations],
            "actions": [part.to_json() for part in self.actions],
            "rate": self.rate,
            "robot": self.robot,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Schema":
        observations = tuple(map(Part.from_json, data["observations"]))
        actions = tuple(map(Part.from_json, data["actions"]))
        return cls(observations, actions, data["rate"], data["robot"])


def _kind_of(leaf: Leaf) -> Kind:
    if isinstance(leaf, ActionMask):
        return "mask"
    if is_text(leaf):
        return "text"
    return "category" if isinstance(leaf, Discrete) else "rgb" if is_image(leaf) else "numbers"


def _space_of(parts: Mapping[TreePath, Space]) -> Space:
    if () in parts:
        return parts[()]
    inner = {
        key: _space_of({path[1:]: space for path, space in parts.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in parts)
    }
    if all(isinstance(key, int) for key in inner):
        return Tuple(inner.values())
    return Dict({str(key): space for key, space in inner.items()})
