"""Stream the episodes of one or more sources into one dataset."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.spaces import Tree, map_tree, same_choices
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import frame_stack, make_env, select
from ..datasets.writer import DatasetWriter
from .import_options import ImportOptions
from .readers.fitting import (
    fitted,
    guess_action_space,
    guess_observation_space,
    joined,
    outline,
    stacked,
)
from .readers.opening import blaming, open_source
from .readers.source import Request, damage
from .source_checks import check_sources


class Feed:
    """An open source. Its first episode is read at once, as it shows what the rest are like."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.options, self.warn = path, request.options, request.warn
        self.source = open_source(path, request)
        with blaming(path, 0):
            self._rest = self.source.episodes()
            if (first := next(self._rest, None)) is None:
                raise DamagedError("It holds no whole episode.")
        self.first = first
        self.frame_stack = self.source.frame_stack
        self._reshape: Callable[[Tree], Tree] = lambda observations: observations

    def actions(self) -> Iterator[np.ndarray]:
        with blaming(self.path):
            cheap = self.source.actions
            yield from cheap() if cheap else (episode.actions for episode in self.source.episodes())

    def aim_at(self, spaces: tuple[Space, Space], env: EnvConfig | None) -> None:
        """Find how this source's rows map onto the spaces, or say that they do not."""
        source, observations = self.source, self.first.observations
        owner = f"the env '{env.id}'" if env else "another source"
        with blaming(self.path):
            for own, values, name in (
                (source.observation_space, observations, "observations"),
                (source.action_space, self.first.actions, "actions"),
            ):
                if own is not None and fitted(values, own) is None:
                    raise damage(0, None, f"its {name} have shape {outline(values)}, unlike {own}")
            if fitted(self.first.actions, spaces[1]) is None or not same_choices(
                source.action_space or spaces[1], spaces[1]
            ):
                has = source.action_space or f"of shape {outline(self.first.actions)}"
                raise InputError(f"Its actions are {has}, but {owner} has {spaces[1]}.")

            ways = [self._reshape]
            if keys := list(self.options.observation_keys or ()):
                ways.append(joined if len(keys) > 1 else lambda values: {keys[0]: values})
            if env and isinstance(observations, dict) and set(env.observe) <= set(observations):
                ways.append(partial(select, keys=env.observe))
            for stack, way in itertools.product(sorted({1, frame_stack(env) if env else 1}), ways):
                reshape = partial(_reshaped, way, stack)
                if fitted(reshape(observations), spaces[0]) is not None:
                    self._reshape, self.frame_stack = reshape, max(stack, source.frame_stack)
                    return
            hint = " Choose among them with observation_keys." * isinstance(observations, dict)
            raise InputError(
                f"Its observations have shape {outline(observations)}, but {owner} has "
                f"{spaces[0]}.{hint}"
            )

    def episodes(self, spaces: tuple[Space, Space]) -> Iterator[Episode]:
        steps, wanted, episodes = 0, self.options.steps, itertools.chain([self.first], self._rest)
        for index in itertools.count():
            if wanted and steps >= wanted:
                return
            with blaming(self.path, index):
                if (episode := next(episodes, None)) is None:
                    break
                if not len(episode):
                    raise damage(index, None, "it has no steps")
                observations = fitted(self._reshape(episode.observations), spaces[0])
                actions = fitted(episode.actions, spaces[1])
                if observations is None or actions is None:
                    shapes = f"{outline(episode.observations)} and {outline(episode.actions)}"
                    what = f"its observations and actions have shapes {shapes}, unlike episode 0's"
                    raise damage(index, None, what)
            steps += len(episode)
            yield replace(episode, observations=observations, actions=actions)
        if wanted:
            self.warn(f"it gave {steps:,} steps, fewer than the {wanted:,} asked for.")


def _reshaped(way: Callable[[Tree], Tree], stack: int, observations: Tree) -> Tree:
    observations = way(observations)
    return map_tree(partial(stacked, count=stack), observations) if stack > 1 else observations


def import_data(
    paths: Sequence[Path],
    destination: Path,
    options: ImportOptions,
    env: EnvConfig | None,
    seed: int,
    monitor: Monitor,
) -> str:
    """Returns the dataset's digest. If this raises, `destination` is not left behind."""
    check_sources(paths, options)
    env_spaces, step_limit = _env_facts(env) if env else (None, None)
    with ExitStack() as files:
        feeds = [
            Feed(path, Request(options, step_limit, seed, files, partial(_warn, monitor, path)))
            for path in paths
        ]
        spaces, guessed = (env_spaces, []) if env_spaces else _spaces_of(feeds, monitor)
        for feed in feeds:
            feed.aim_at(spaces, env)
        shared = _shared_columns(feeds, monitor)
        stacks = {feed.frame_stack for feed in feeds}
        provenance: dict[str, Any] = {"sources": []}
        for name, value in (
            ("options", options.model_dump(mode="json", exclude_defaults=True)),
            ("env", env and env.model_dump(mode="json", exclude_defaults=True)),
            ("guessed_spaces", guessed),
        ):
            provenance |= {name: value} if value else {}
        sizes = [min(filter(None, (f.source.steps, options.steps)), default=0) for f in feeds]
        total, done = sum(sizes) if all(sizes) else 0, 0

        stack = stacks.pop() if len(stacks) == 1 else 1
        with DatasetWriter(
            destination, *spaces, frame_stack=stack, provenance=provenance
        ) as writer:
            for feed in feeds:
                episodes_before, steps_before = writer.episodes, done
                for index, episode in enumerate(feed.episodes(spaces)):
                    _add(writer, shared(episode), feed.path, index)
                    done += len(episode)
                    monitor.progress(done, max(done, total))
                writer.provenance["sources"].append(
                    {
                        "name": feed.path.resolve().name,
                        "format": feed.source.format,
                        "episodes": writer.episodes - episodes_before,
                        "steps": done - steps_before,
                    }
                    | feed.source.facts
                )
    return writer.digest


def _warn(monitor: Monitor, path: Path, message: str) -> None:
    monitor.warn(f"{path.resolve().name}: {message}")


def _env_facts(config: EnvConfig) -> tuple[tuple[Space, Space], int | None]:
    with contextlib.closing(make_env(config.for_student())) as env:
        limit = config.max_episode_steps or (env.spec and env.spec.max_episode_steps)
        return (env.observation_space, env.action_space), limit or None


def _spaces_of(feeds: list[Feed], monitor: Monitor) -> tuple[tuple[Space, Space], list[str]]:
    """The first that a source records, or else a guess; and which of the two were guessed."""
    sources, guessed = [feed.source for feed in feeds], {}
    observations = next(
        (s.observation_space for s in sources if s.observation_space is not None), None
    )
    actions = next((s.action_space for s in sources if s.action_space is not None), None)
    if observations is None:
        observations = guessed["observation"] = guess_observation_space(feeds[0].first.observations)
    if actions is None:
        actions = guessed["action"] = guess_action_space(a for f in feeds for a in f.actions())
    for name, space in guessed.items():
        monitor.warn(
            f"The {name} space is not recorded and no env is given, so it is guessed from the "
            f"data: {' '.join(str(space).split())}."
        )
    return (observations, actions), list(guessed)


def _shared_columns(feeds: list[Feed], monitor: Monitor) -> Callable[[Episode], Episode]:
    """A column is known for a whole dataset or not at all. Gives what drops the others."""
    without = [feed.path.name for feed in feeds if feed.first.rewards is None]
    if 0 < len(without) < len(feeds):
        monitor.warn(f"{without[0]} has no rewards, so those of the other sources are left out.")
    columns = [{(n, v.shape[1:]) for n, v in feed.first.extras.items()} for feed in feeds]
    extras = {name for name, _ in set.intersection(*columns)}
    if lost := sorted({name for name, _ in set.union(*columns)} - extras):
        monitor.warn(f"Not every source has {' and '.join(lost)}, so they are left out.")
    return lambda episode: replace(
        episode,
        rewards=None if without else episode.rewards,
        extras={name: episode.extras[name] for name in extras},
    )


def _add(writer: DatasetWriter, episode: Episode, path: Path, index: int) -> None:
    try:
        writer.add(episode)
    except DamagedError as error:  # the writer counts episodes across all the sources
        refusal = re.sub(r"^Episode \d+", f"Episode {index}", str(error))
        raise DamagedError(f"Cannot import {path}. {refusal}") from error
