"""What a student would have done in steps that it was not trained on. It needs no env."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from ...artifacts.store.files import read_json
from ...rl_core.base.alignment import Alignment, align
from ...rl_core.base.episode import Episode
from ...rl_core.base.policy import Policy, act_on
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import Tree, concatenate, leaf_at, map_tree, take
from . import charts
from .page import Figure, Part
from .stages import StoredStage

EPISODES, MAX_STEPS = 2, 500  # from each dataset
MAX_TRACKS, MAX_MATRICES, MAX_CATEGORIES = 8, 3, 10  # that are drawn
Span = tuple[int, int, int]  # an episode, and the steps from and to


class Column(NamedTuple):
    """One element of an action, at each step."""

    name: str
    continuous: bool
    categories: tuple[str, ...] | None
    demonstrated: np.ndarray
    predicted: np.ndarray


def predictions(made: StoredStage, trust: bool) -> Iterator[Part]:
    file, policy = made.output.folder / "held_out.json", made.policy(trust)
    stored = read_json(file) if file.exists() else {}
    for source in made.datasets:
        # By each dataset's digest, but for earlier releases, which had only one.
        held_out, dataset = stored.get(source.stage["digest"], stored), source.dataset()
        spans = [(index, 0, int(dataset.lengths[index])) for index in held_out.get("episodes", [])]
        spans = _of_several_tasks([*spans, *held_out.get("blocks", [])], dataset.tasks)
        caption, replays = f"{made.caption}, on {source.stage['name']}", []
        if not spans:
            yield f"{caption}: no episodes were held out."
            continue
        alignment = align(dataset.schema, policy.schema, (source.title, made.title))
        for index, start, stop in spans:
            stop = min(stop, start + MAX_STEPS)
            episode = dataset.episode(index, decode=False)
            replays.append(replay(policy, episode, start, stop, alignment))
            if continuous := [c for c in _columns(policy.schema, *replays[-1]) if c.continuous]:
                steps = f"steps {start} to {stop - 1}"
                steps += f', of "{episode.task}"' if episode.task else ""
                yield _tracks(continuous, f"{caption}: held-out episode {index}, {steps}.")
        columns = _columns(policy.schema, *map(concatenate, zip(*replays, strict=True)))
        discrete = [column for column in columns if not column.continuous]
        yield from (_confusion(column, caption) for column in discrete[:MAX_MATRICES])
        if len(discrete) > MAX_MATRICES:
            yield f"{MAX_MATRICES} of an action's {len(discrete)} discrete elements are shown."


def _of_several_tasks(spans: list[Span], tasks: Sequence[str | None]) -> list[Span]:
    """The first of each task, before a second of any."""
    firsts = {tasks[span[0]]: span for span in reversed(spans)}.values()
    return sorted(spans, key=lambda span: span not in firsts)[:EPISODES]


def replay(
    policy: Policy,
    episode: Episode,
    start: int = 0,
    stop: int = MAX_STEPS,
    alignment: Alignment | None = None,
) -> tuple[Tree, Tree]:
    """The demonstrated actions and the policy's, whose history holds the demonstrated ones."""
    stop, predicted = min(stop, len(episode)), []
    rewards = np.zeros(stop) if episode.rewards is None else episode.rewards
    actions = alignment.actions(episode.actions) if alignment else episode.actions
    # One step at a time and in order, so that a video's frames are never all in memory.
    streams = map_tree(iter, take(episode.observations, slice(start, stop)))
    policy.reset(None, [0])
    for step in range(start, stop):
        now, seen = slice(step, step + 1), map_tree(lambda rows: np.array([next(rows)]), streams)
        seen = alignment.observations(seen) if alignment else seen
        predicted.append(act_on(policy, seen, None, episode.task))
        policy.observe(take(actions, now), rewards[now])
    return take(actions, slice(start, stop)), concatenate(predicted)


def _columns(schema: Schema, demonstrated: Tree, predicted: Tree) -> list[Column]:
    columns = []
    for part in schema.actions:
        size, continuous = int(np.prod(part.shape)), isinstance(part.space, Box)
        numbered = [f"{part.name} {i}" for i in range(size)] if size > 1 else [part.name]
        both = [np.reshape(leaf_at(t, part.path), (-1, size)).T for t in (demonstrated, predicted)]
        for name, *values in zip(part.names or numbered, *both, strict=True):
            columns.append(Column(name, continuous, part.categories, *values))
    return columns


def _tracks(columns: list[Column], caption: str) -> Figure:
    names, _, _, demonstrated, predicted = zip(*columns[:MAX_TRACKS], strict=True)
    if len(columns) > MAX_TRACKS:
        caption += f" {MAX_TRACKS} of {len(columns)} elements are shown."
    return Figure(charts.tracks(names, demonstrated, predicted), caption)


def _confusion(column: Column, caption: str) -> Figure:
    name, categories = column.name, column.categories
    demonstrated, predicted = column.demonstrated.astype(int), column.predicted.astype(int)
    seen, times = np.unique([demonstrated, predicted], return_counts=True)
    shown = np.sort(seen[np.argsort(-times, kind="stable")[:MAX_CATEGORIES]])
    counts = (demonstrated == shown[:, None]).astype(int) @ (predicted[:, None] == shown)
    accuracy = (demonstrated == predicted).mean()
    caption += f": the same {name} in {accuracy:.1%} of {len(predicted):,} held-out steps."
    if len(seen) > MAX_CATEGORIES:
        caption += f" The {MAX_CATEGORIES} commonest values are shown."
    labels = [categories[code] if categories else str(code) for code in shown]
    return Figure(charts.confusion(labels, counts), caption)
