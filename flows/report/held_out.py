"""What a student would have done in steps that it was not trained on. It needs no env."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...artifacts.store.files import read_json
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.policy import Policy
from ...rl_core.base.spaces import Tree, concatenate, leaf_at, leaves, shape_of, take
from . import charts
from .page import Part, Picture
from .stages import StoredStage

EPISODES, MAX_STEPS = 2, 500
MAX_TRACKS, MAX_CHOICES, MAX_OPTIONS = 8, 3, 10  # that are drawn


class Column(NamedTuple):
    """One number of an action, at each step."""

    name: str
    continuous: bool
    demonstrated: np.ndarray
    predicted: np.ndarray


def predictions(made: StoredStage, trust: bool) -> Iterator[Part]:
    output, demos = made.output(), made.demos()
    if output is None or demos is None:
        raise DamagedError(made.gone)
    file = output.folder / "held_out.json"
    note = read_json(file) if file.exists() else {}
    spans = [(index, 0, int(demos.lengths[index])) for index in note.get("episodes", [])]
    if not (spans := [*spans, *note.get("blocks", [])][:EPISODES]):
        yield f"{made.title} names no held-out episodes."
        return
    policy, episodes = made.policy(trust), []
    for index, start, stop in spans:
        stop = min(stop, start + MAX_STEPS)
        episodes.append(_columns(demos.action_space, *replay(policy, demos[index], start, stop)))
        if continuous := [column for column in episodes[-1] if column.continuous]:
            cut = f", steps {start} to {stop - 1}" * int(stop - start < demos.lengths[index])
            yield _tracks(continuous, f"{made.caption}: held-out episode {index}{cut}.")
    choices = [same for same in zip(*episodes, strict=True) if not same[0].continuous]
    for same in choices[:MAX_CHOICES]:
        yield _confusion(same, made.caption)
    if len(choices) > MAX_CHOICES:
        yield f"{MAX_CHOICES} of an action's {len(choices)} choices are shown."


def replay(
    policy: Policy, episode: Episode, start: int = 0, stop: int = MAX_STEPS
) -> tuple[Tree, Tree]:
    """The demonstrated actions and the policy's, which is told at each step what was played."""
    stop, predicted = min(stop, len(episode)), []
    rewards = np.zeros(stop) if episode.rewards is None else episode.rewards
    policy.reset(None, [0])
    for step in range(start, stop):
        now = slice(step, step + 1)
        predicted.append(policy.act(take(episode.observations, now)))
        policy.observe(take(episode.actions, now), rewards[now])
    return take(episode.actions, slice(start, stop)), concatenate(predicted)


def _columns(space: Space, demonstrated: Tree, predicted: Tree) -> list[Column]:
    columns = []
    for path, leaf in leaves(space):
        name, size = ".".join(map(str, path)) or "action", int(np.prod(shape_of(leaf)))
        both = [np.reshape(leaf_at(tree, path), (-1, size)) for tree in (demonstrated, predicted)]
        columns += [
            Column(
                f"{name} {i}" if size > 1 else name, isinstance(leaf, Box), *(x[:, i] for x in both)
            )
            for i in range(size)
        ]
    return columns


def _tracks(columns: list[Column], caption: str) -> Picture:
    names, _, demonstrated, predicted = zip(*columns[:MAX_TRACKS], strict=True)
    some = f" {MAX_TRACKS} of {len(columns)} parts are shown." * (len(columns) > MAX_TRACKS)
    uri = charts.tracks(names, np.stack(demonstrated, 1), np.stack(predicted, 1))
    return Picture(uri, caption + some)


def _confusion(episodes: tuple[Column, ...], caption: str) -> Picture:
    demonstrated = np.concatenate([column.demonstrated for column in episodes]).astype(int)
    predicted = np.concatenate([column.predicted for column in episodes]).astype(int)
    seen, times = np.unique([demonstrated, predicted], return_counts=True)
    options = np.sort(seen[np.argsort(-times, kind="stable")[:MAX_OPTIONS]])
    counts = (demonstrated == options[:, None]).astype(int) @ (predicted[:, None] == options)
    some = f" The {MAX_OPTIONS} commonest options are shown." * (len(seen) > MAX_OPTIONS)
    agreed = f"{(demonstrated == predicted).mean():.1%} of {len(predicted):,} held-out steps"
    return Picture(
        charts.confusion([str(option) for option in options], counts),
        f"{caption}: the same {episodes[0].name} in {agreed}.{some}",
    )
