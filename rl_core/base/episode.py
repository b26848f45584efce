"""One episode, and many laid end to end."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium import Space

from .schema import Part, Schema, name_key
from .spaces import Tree, TreePath, concatenate, tree_length

Ending: TypeAlias = Literal["terminated", "truncated", "unknown"]
INTERVENTION = "intervention"  # the one extra column that only some of a dataset's episodes need


def tree_leaves(tree: Tree, path: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    if isinstance(tree, dict | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from tree_leaves(part, (*path, key))
    else:
        yield path, tree


def named_parts(schema: Schema) -> set[tuple[str, TreePath]]:
    """Those that are aligned by their elements' names or their categories, and not by position."""
    return {
        (group, part.path)
        for group, parts in (("observations", schema.observations), ("actions", schema.actions))
        for part in parts
        if part.categories or (len(part.names or ()) > 1 and part.kind != "mask")
    }


def stack_frames(frames: np.ndarray, stack: int) -> np.ndarray:  # [T, ...] -> [T, stack, ...]
    """One episode's stacks, as a read-only view. Its first frame fills the first stacks."""
    padded = np.concatenate([frames[:1].repeat(stack - 1, axis=0), frames])
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, stack, axis=0), -1, 1)


class StackedFrames:
    """Many episodes' single frames, which read as stacks."""

    def __init__(self, frames: Any, offsets: np.ndarray, stack: int) -> None:
        self.frames, self.offsets, self.back = frames, offsets, np.arange(1 - stack, 1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:  # [B] -> [B, stack, ...]
        return self.frames[self.frames_of(rows)]

    def frames_of(self, rows: np.ndarray) -> np.ndarray:  # [B] -> [B, stack]
        first = self.offsets[np.searchsorted(self.offsets, rows, side="right") - 1]
        return np.maximum(rows[:, None] + self.back, first[:, None])


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps. What the source did not record is None or "unknown", and never invented."""

    observations: Tree  # [T + 1, ...], or [T, ...] if the last one is unknown
    actions: Tree  # [T, ...]
    rewards: np.ndarray | None  # [T]
    ending: Ending = "unknown"
    seed: int | None = None  # the reset seed
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [T, ...]
    task: str | None = None  # a sentence
    success: bool | None = None
    source: str | None = None  # the file or the policy that it came from
    # Its dataset's, if that says more than the spaces.
    schema: Schema | None = field(default=None, repr=False)
    # For each part that a dataset decoded: the `checksum` of its images, and their encoded form.
    decoded_from: Mapping[TreePath, tuple[int, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """`replace` keeps the schema, unless it gives the arrays another form."""
        if self.schema and not (
            _describes(self.schema.observations, self.observations)
            and _describes(self.schema.actions, self.actions)
        ):
            object.__setattr__(self, "schema", None)

    def __len__(self) -> int:
        return tree_length(self.actions)

    @property
    def terminated(self) -> bool:
        return self.ending == "terminated"

    @property
    def truncated(self) -> bool:
        return self.ending == "truncated"

    @property
    def has_last_observation(self) -> bool:
        return tree_length(self.observations) > len(self)

    @property
    def total_reward(self) -> float | None:
        return None if self.rewards is None else float(np.sum(self.rewards, dtype=np.float64))

    def encoded_observations(self) -> Tree:
        """With the encoded form of the images that are still as they were decoded."""

        def encoded(tree: Tree, path: TreePath) -> Tree:
            if isinstance(tree, dict):
                return {key: encoded(part, (*path, key)) for key, part in tree.items()}
            if isinstance(tree, tuple):
                return tuple(encoded(part, (*path, i)) for i, part in enumerate(tree))
            before, frames = self.decoded_from.get(path, (None, None))
            is_alike = frames and isinstance(tree, np.ndarray) and tree.shape == frames.shape
            return frames if is_alike and checksum(tree) == before else tree

        return encoded(self.observations, ())

    @property
    def id(self) -> str:
        """A hash of the observations, actions and rewards.

        A merge keeps it: named elements and categories count by name, and numbers as float32.
        Images that a dataset stores encoded count by their packets, decoded or not.
        """
        parts = (*self.schema.observations, *self.schema.actions) if self.schema else ()
        observed = sorted(tree_leaves(self.encoded_observations()), key=lambda leaf: leaf[0])
        acted = sorted(tree_leaves(self.actions), key=lambda leaf: leaf[0])
        digest = hashlib.sha256(str(len(self)).encode())
        for index, (_, values) in enumerate(observed + acted):
            for column in _canonical(values, parts[index] if parts else None):
                digest.update(column)
        if self.rewards is not None:
            digest.update(np.asarray(self.rewards, "<f4").tobytes())
        return digest.hexdigest()[:16]


def checksum(images: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(images).data)


def _describes(parts: Sequence[Part], tree: Tree) -> bool:
    """Images that have become floats, say, are no longer what their part says."""
    arrays = dict(tree_leaves(tree))
    for part in parts:
        values: Any = arrays.get(part.path)
        if not hasattr(values, "dtype") or values.shape[1:] != part.shape:
            return False
        if values.dtype.kind == "f" and part.dtype.kind != "f":
            return False
    return len(arrays) == len(parts)


def _canonical(values: Any, part: Part | None) -> Iterator[bytes]:
    """The bytes of one part, whatever order and type a dataset stores it in."""
    if hasattr(values, "digest"):
        yield values.digest.encode()
        return
    values = np.asarray(values)
    if values.dtype.kind in "UO":
        yield json.dumps(values.tolist()).encode()
    elif part and part.categories:
        yield "\0".join(name_key(part.categories[code]) for code in values).encode()
    elif part and part.names:
        columns = values.reshape(len(values), -1).T.astype("<f4")
        by_name = dict(zip(part.names, columns, strict=True))
        for name in sorted(sorted(by_name), key=name_key):
            if part.kind != "mask" or by_name[name].any():  # a merge may add actions to a mask
                yield by_name[name].tobytes()
    elif values.dtype == np.uint8 and values.ndim > 2:  # images
        yield values.tobytes()
    else:
        yield values.astype("<f4").tobytes()


@dataclass(frozen=True, eq=False)
class EpisodeTable:
    """Episodes as flat columns. Episode i is rows `offsets[i]:offsets[i + 1]` of each."""

    observation_space: Space
    action_space: Space
    observations: Tree  # each leaf need only be indexable by an array of rows
    observation_offsets: np.ndarray  # [E + 1]
    step_offsets: np.ndarray  # [E + 1], for all the other columns
    actions: Tree
    rewards: np.ndarray | None
    extras: Mapping[str, np.ndarray]
    endings: np.ndarray  # [E] of Ending
    schema: Schema | None = None  # None if the spaces say all that is known
    tasks: Sequence[str | None] | None = None  # [E]
    successes: Sequence[bool | None] | None = None  # [E]
    has_intervention: Sequence[bool] | None = None  # [E] whether it has that column

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], observation_space: Space, action_space: Space
    ) -> "EpisodeTable":
        rewards = [e.rewards for e in episodes if e.rewards is not None]
        extras = [dict(e.extras) for e in episodes]
        if any(INTERVENTION in columns for columns in extras):
            for episode, columns in zip(episodes, extras, strict=True):
                columns.setdefault(INTERVENTION, np.zeros(len(episode), bool))  # none is marked
        return cls(
            observation_space,
            action_space,
            observations=concatenate([e.observations for e in episodes]),
            observation_offsets=np.cumsum([0] + [tree_length(e.observations) for e in episodes]),
            step_offsets=np.cumsum([0] + [len(e) for e in episodes]),
            actions=concatenate([e.actions for e in episodes]),
            rewards=np.concatenate(rewards) if len(rewards) == len(episodes) else None,
            extras=concatenate(extras),
            endings=np.array([e.ending for e in episodes]),
            tasks=[e.task for e in episodes],
            successes=[e.success for e in episodes],
            has_intervention=[INTERVENTION in e.extras for e in episodes],
        )

    def returns(self) -> np.ndarray | None:  # [E]
        if self.rewards is None:
            return None
        return np.add.reduceat(self.rewards.astype(np.float64), self.step_offsets[:-1])
