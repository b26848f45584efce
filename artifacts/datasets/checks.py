"""Check an episode against its spaces, and give the arrays that a dataset stores for its steps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from gymnasium import Space

from ...rl_core.base.episode import Episode
from ...rl_core.base.spaces import SpaceCheck, Tree, TreePath, is_image, leaf_at, leaves
from .frames import Frames
from .stream import Stream, Values, blocks_of
from .wording import damage, part_label


@dataclass(frozen=True)
class StoredPart:
    path: TreePath
    array: str
    label: str  # in a message
    check: SpaceCheck
    frame_stack: int

    def rows(self, tree: Tree, episode: int) -> Values:
        """In its space's type. A stream is checked as it is read, and Frames stay encoded."""
        try:
            values = leaf_at(tree, self.path)
        except (KeyError, IndexError, TypeError):
            raise damage(episode, None, f"{self.label} is missing") from None
        if isinstance(values, Frames) and self._holds_any(values):
            return values

        def checked() -> Iterator[np.ndarray]:
            start = 0
            for block in map(np.asarray, blocks_of(values)):
                if problem := self.check.problem(block):
                    raise damage(episode, start + problem[0], f"{self.label} {problem[1]}")
                start += len(block)
                yield block.astype(self.check.dtype, copy=False)
            if start != len(values):
                what = f"{self.label} has {start:,} rows, not {len(values):,}"
                raise damage(episode, start, what)

        is_stream = isinstance(values, Stream | Frames)
        rows = Stream(values.shape, self.check.dtype, checked) if is_stream else next(checked())
        return _newest_frames(np.asarray(rows), episode) if self.frame_stack > 1 else rows

    def _holds_any(self, frames: Frames) -> bool:
        """Whether its space holds whatever they decode to."""
        check = self.check
        if (frames.row_shape, frames.dtype, self.frame_stack) != (check.shape, check.dtype, 1):
            return False
        if check.any_byte:
            return True
        if not (check.whole or frames.clip.encoding.depths):  # floats may be NaN
            return False
        if not (limits := frames.clip.encoding.depths):
            limits = np.iinfo(check.dtype.name).min, np.iinfo(check.dtype.name).max
        return bool(check.low.max() <= min(limits) and check.high.min() >= max(limits))


def stored_parts(group: str, space: Space, frame_stack: int = 1) -> list[StoredPart]:
    """Keys are the user's text, so they name arrays only if they are all plain and distinct."""
    found = list(leaves(space))
    names = ["_".join(map(str, path)) for path, _ in found]
    plain = all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name) for name in names)
    if not plain or len({name.lower() for name in names}) < len(names):
        names = [f"part{i}" for i in range(len(names))]
    return [
        StoredPart(
            path,
            f"{group}/{name}" if path else group,
            part_label(f"the {group.removesuffix('s')}", path),
            # Recorded float observations need only be finite: they often leave their bounds.
            SpaceCheck(leaf, float_bounds=group == "actions"),
            frame_stack if is_image(leaf) else 1,
        )
        for name, (path, leaf) in zip(names, found, strict=True)
    ]


def step_columns(
    episode: Episode, index: int, observations: list[StoredPart], actions: list[StoredPart]
) -> dict[str, Values]:
    if not (steps := len(episode)):
        raise damage(index, None, "it has no steps")
    if not all(isinstance(text, str | None) for text in (episode.task, episode.source)):
        raise damage(index, None, "its task and its source must each be text, or None")
    if np.asarray(episode.success).tolist() not in (True, False, None):
        raise damage(index, None, "its success must be True, False or None")
    acted = {part.array: np.asarray(part.rows(episode.actions, index)) for part in actions}
    if any(len(values) != steps for values in acted.values()):
        raise damage(index, None, "the parts of its actions differ in length")
    observed = {part.array: part.rows(episode.observations, index) for part in observations}
    counts = {len(values) for values in observed.values()}
    if counts not in ({steps}, {steps + 1}):
        found = " and ".join(map(str, sorted(counts)))
        raise damage(index, None, f"it has {steps} actions but {found} observations")

    others = {f"extras/{name}": np.asarray(values) for name, values in episode.extras.items()}
    if episode.rewards is not None:
        others["rewards"] = np.asarray(episode.rewards, np.float64)
    for name, values in others.items():
        if not re.fullmatch(r"(extras/)?[A-Za-z]\w*", name) or values.dtype.kind not in "biuf":
            raise damage(index, None, f"{name!r} must be a plain word that names numbers")
        if values.shape[:1] != (steps,) or (name == "rewards" and values.ndim != 1):
            raise damage(index, None, f"it has {steps} actions but {name} of shape {values.shape}")
        for row, *_ in np.argwhere(~np.isfinite(values)):
            raise damage(index, int(row), f"{name} holds NaN or infinity")
    return acted | observed | others


def _newest_frames(stacks: np.ndarray, episode: int) -> np.ndarray:  # [T, n, ...] -> [T, ...]
    for step, stack in enumerate(stacks):
        if not (stack[:-1] == (stacks[step - 1, 1:] if step else stack[-1])).all():
            raise damage(episode, step, "the observation is not a stack of the last frames")
    return stacks[:, -1]
