"""Replay a dataset's actions in an env from their reset seeds, and compare what happens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from ...rl_core.base.alignment import Alignment, align
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.spaces import (
    TreePath,
    is_image,
    leaf_at,
    leaves,
    same_choices,
    shape_of,
    take,
    tree_length,
)
from ...rl_core.envs.pool import EnvPool
from .out_of_bounds import OutOfBounds
from .reader import Dataset
from .wording import part_label

TOLERANCE = 1e-5  # relative, and absolute near 0: float32, and other machines' rounding


def replay_episodes(dataset: Dataset, pool: EnvPool, monitor: Monitor) -> int:
    """How many episodes had a seed.

    The first difference raises DamagedError. The other episodes must lie in the env's spaces.
    """
    alignment = _alignment(dataset, pool)
    parts, lossy = dict(leaves(pool.observation_space)), _was_lossy(dataset.provenance)
    compared = [place for place, leaf in parts.items() if not (lossy and is_image(leaf))]
    if len(compared) < len(parts):
        monitor.warn(
            "The frames were once JPEG or video, or were resized, so they are not compared."
        )
    observations = OutOfBounds(pool.observation_space)
    actions = OutOfBounds(pool.action_space, "actions")
    replayed = 0
    for index in range(len(dataset)):
        episode = dataset.episode(index, decode=False)
        if alignment:
            episode = alignment.episode(episode)
        if episode.seed is None:
            observations.add(episode.observations)
            actions.add(episode.actions)
        else:
            if difference := next(_differences(episode, pool, compared), None):
                step, what = difference
                raise DamagedError(
                    f"Episode {index}, step {step} does not replay in '{pool.config.id}': {what}."
                )
            replayed += 1
        monitor.progress(index + 1, len(dataset))
    observations.check(pool.config, monitor.warn)
    actions.check(pool.config, monitor.warn)
    return replayed


def _alignment(dataset: Dataset, pool: EnvPool) -> Alignment | None:
    """None if the dataset names nothing: the kinds that guessed spaces imply prove nothing."""
    guessed = dataset.provenance.get("guessed_spaces", ())
    own, envs = dataset.action_space, pool.action_space
    same_actions = _shapes(own) == _shapes(envs) if "action" in guessed else same_choices(own, envs)
    if _shapes(dataset.observation_space) != _shapes(pool.observation_space) or not same_actions:
        raise InputError(
            f"The dataset does not fit '{pool.config.id}'. It has {dataset.observation_space} and "
            f"{own}; the env has {pool.observation_space} and {envs}."
        )
    if dataset.schema.is_implied:
        return None
    return align(dataset.schema, pool.schema, ("the dataset", f"the env '{pool.config.id}'"))


def _shapes(space: Space) -> dict[TreePath, tuple[int, ...]]:
    return {place: shape_of(leaf) for place, leaf in leaves(space)}


def _was_lossy(provenance: dict[str, Any]) -> bool:
    if isinstance(options := provenance.get("options"), dict) and options.get("resize"):
        return True
    sources = [source for source in provenance.get("sources", ()) if isinstance(source, dict)]
    return any(
        s.get("jpeg") or s.get("video") or _was_lossy(s.get("provenance", {})) for s in sources
    )


def _differences(
    episode: Episode, pool: EnvPool, compared: list[TreePath]
) -> Iterator[tuple[int, str]]:
    """Each with its step."""
    seen = pool.reset([0], [episode.seed or 0])
    rows = {path: iter(leaf_at(episode.observations, path)) for path in compared}
    for step in range(tree_length(episode.observations)):
        for path in compared:
            stored, actual = next(rows[path]), leaf_at(seen, path)[0]
            if isinstance(stored, str):
                if stored != actual:
                    name = part_label("the observation", path)
                    yield step, f"{name} is '{stored}' where the env gives '{actual}'"
            elif (stored != actual).any() and (apart := _apart(stored, actual)).any():
                ours, envs = np.asarray(stored)[apart][0], np.asarray(actual)[apart][0]
                name = part_label("the observation", path)
                yield step, f"{name} holds {ours:g} where the env gives {envs:g}"
        if step == len(episode):
            return
        result = pool.step([0], take(episode.actions, slice(step, step + 1)))
        seen, reward, left = result.observations, result.rewards[0], len(episode) - 1 - step
        if episode.rewards is not None and _apart(episode.rewards[step], reward):
            yield step, f"the reward is {episode.rewards[step]:g} where the env gives {reward:g}"
        if result.ended[0] and left:
            yield step, f"the env ends the episode here, {left:,} steps early"
        # An episode may have been cut before the env's own limit, so only terminations compare.
        if not left and episode.ending != "unknown" and result.terminated[0] != episode.terminated:
            does = "terminates" if result.terminated[0] else "does not terminate"
            yield step, f"the episode is stored as {episode.ending}, but the env {does}"


def _apart(stored: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.abs(np.subtract(stored, actual, dtype=float)) > TOLERANCE * (1.0 + np.abs(actual))
