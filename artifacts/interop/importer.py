"""Stream the episodes of one or more sources into one dataset."""

import contextlib
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Discrete

from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.spaces import is_masked
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ..datasets.legend import Legend
from ..datasets.writer import DatasetWriter
from .feed import Feed
from .import_options import ImportOptions, option
from .reading.fitting import fitted, guess_action_space, guess_observation_space
from .reading.source import Request
from .source_checks import check_sources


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
    masked = bool(env_spaces and is_masked(env_spaces[0]))
    with ExitStack() as files:
        feeds = []
        for path in paths:
            warn = partial(_warn, monitor, path)
            feeds.append(Feed(path, Request(options, step_limit, seed, files, warn, masked)))
        spaces, guessed = (env_spaces, []) if env_spaces else _spaces_of(feeds, options, monitor)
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
            destination,
            *spaces,
            frame_stack=stack,
            provenance=provenance,
            legend=_legend(feeds, spaces),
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


def _spaces_of(
    feeds: list[Feed], options: ImportOptions, monitor: Monitor
) -> tuple[tuple[Space, Space], list[str]]:
    """The first that a source records, or else a guess; and which of the two were guessed."""
    guessed = {}
    observations, actions = (
        next((space for space in spaces if space is not None), None)
        for spaces in zip(*(feed.recorded_spaces for feed in feeds), strict=True)
    )
    if observations is None:
        observations = guessed["observation"] = guess_observation_space(feeds[0].sample())
    if actions is None and options.clip_actions:
        raise InputError("clip_actions: there are no bounds to clip to. Give the env.")
    if actions is None:
        blocks = (block for feed in feeds for block in feed.actions())
        actions = guessed["action"] = guess_action_space(blocks, options.action_kind)
    for name, space in guessed.items():
        unsure = name == "action" and isinstance(space, Discrete) and not options.action_kind
        monitor.warn(
            f"The {name} space is not recorded and no env is given, so it is guessed from the "
            f"data: {' '.join(str(space).split())}."
            + f" If they are amounts, set {option('action_kind')} to continuous."
            * unsure
        )
    return (observations, actions), list(guessed)


def _legend(feeds: list[Feed], spaces: tuple[Space, Space]) -> Legend | None:
    """None if the env rearranges the columns, as a stack of frames does."""
    tables = [feed for feed in feeds if feed.source.legend]
    for feed in tables[1:]:
        if feed.source.legend != tables[0].source.legend:
            raise InputError(
                f"{tables[0].path} and {feed.path} differ in their columns or categories. Put them "
                "in one folder, which is read as one table."
            )
    plain = tables and fitted(tables[0].first.observations, spaces[0]) is not None
    return tables[0].source.legend if plain else None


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
