"""Stream the episodes of one or more sources into one dataset."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from ...rl_core.base.endings import find_time_limit, with_time_limit
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.space_guess import describe_guess, guess_action_space, guess_observation_space
from ...rl_core.base.spaces import bounds, is_masked, leaves
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ..datasets.legend import Legend
from ..datasets.writer import DatasetWriter
from .feed import Feed
from .import_options import ImportOptions, option
from .reading.fitting import fitted
from .reading.source import Request, time_out_guess
from .repeats import distinct_sources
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

    @cache  # a reader may go through its source several times
    def warn(path: Path, message: str) -> None:
        monitor.warn(f"{path.resolve().name}: {message}")

    with ExitStack() as files:
        feeds = []
        for path, repeated in distinct_sources(paths, warn).items():
            request = Request(
                options, step_limit, seed, files, partial(warn, path), masked, repeated, bool(env)
            )
            feeds.append(Feed(path, request))
        spaces, guessed = (env_spaces, []) if env_spaces else _spaces_of(feeds, options, monitor)
        for feed in feeds:
            feed.aim_at(spaces, env)
        shared = _shared_columns(feeds, options)
        limits = _time_limits(feeds, options, step_limit)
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
            for feed, limit in zip(feeds, limits, strict=True):
                episodes_before, steps_before = writer.episodes, done
                for index, episode in enumerate(feed.episodes(spaces)):
                    _add(writer, shared(with_time_limit(episode, limit)), feed.path, index)
                    done += len(episode)
                    monitor.progress(done, max(done, total))
                writer.provenance["sources"].append(
                    {
                        "name": feed.path.resolve().name,
                        "format": feed.source.format,
                        "episodes": writer.episodes - episodes_before,
                        "steps": done - steps_before,
                    }
                    | ({"time_limit": limit} if limit else {})
                    | feed.source.facts
                )
    return writer.digest


def _env_facts(config: EnvConfig) -> tuple[tuple[Space, Space], int | None]:
    with closing(make_env(config.for_student())) as env:
        limit = config.max_episode_steps or (env.spec and env.spec.max_episode_steps)
        return (env.observation_space, env.action_space), limit or None


def _spaces_of(
    feeds: list[Feed], options: ImportOptions, monitor: Monitor
) -> tuple[tuple[Space, Space], list[str]]:
    """Those that a source records, or else a guess; and which of the two were guessed."""
    guessed = {}
    observations, actions = (
        max((space for space in spaces if space is not None), key=_width, default=None)
        for spaces in zip(*(feed.recorded_spaces for feed in feeds), strict=True)
    )
    if observations is None:
        guesses = (guess_observation_space(feed.sample()) for feed in feeds)
        observations = guessed["observation"] = max(guesses, key=_width)
    if actions is None and options.clip_actions:
        raise InputError("clip_actions: there are no bounds to clip to. Give the env.")
    if actions is None:
        blocks = (block for feed in feeds for block in feed.actions())
        actions = guessed["action"] = guess_action_space(blocks, options.action_kind)
    for name, space in guessed.items():
        settled = name == "observation" or options.action_kind
        hint = f" If that is of the wrong kind, set {option('action_kind')}."
        monitor.warn(describe_guess(name, space) + hint * (not settled))
    return (observations, actions), list(guessed)


def _width(space: Space) -> list[tuple[bool, int, float]]:
    """The widest of the sources' spaces is taken, so that their order changes nothing."""
    return [
        (dtype.kind == "f", dtype.itemsize, float(np.ptp(np.clip(bounds(leaf), -1e30, 1e30))))
        for _, leaf in leaves(space)
        for dtype in [np.dtype(leaf.dtype)]
    ]


def _time_limits(
    feeds: list[Feed], options: ImportOptions, env_limit: int | None
) -> list[int | None]:
    """For each source, the length at which its flag for terminations marks a time-out."""
    if options.max_episode_steps:
        return [options.max_episode_steps if f.source.single_flag else None for f in feeds]
    flagged = [feed.flagged() for feed in feeds]
    # A source may be too small to show the limit that it shares with the others.
    shared = find_time_limit([episode for own in flagged for episode in own], env_limit)
    limits = []
    for feed, own in zip(feeds, flagged, strict=True):
        limit = find_time_limit(own, env_limit) or shared
        timed_out = sum(episode.length == limit for episode in own)
        if timed_out and limit and limit != env_limit:
            feed.warn(time_out_guess(timed_out, limit))
        limits.append(limit if timed_out else None)
    return limits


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


def _shared_columns(feeds: list[Feed], options: ImportOptions) -> Callable[[Episode], Episode]:
    """A column is known for a whole dataset or not at all. Gives what drops the others."""
    columns = [
        {(name, values.shape[1:]) for name, values in feed.first.extras.items()}
        | (set() if feed.first.rewards is None else {("rewards", None)})
        for feed in feeds
    ]
    shared, every = set.intersection(*columns), set.union(*columns)
    for feed, own in zip(feeds, columns, strict=True):
        if lacking := " and no ".join(sorted({name for name, _ in every - own})):
            if not options.skip_missing:
                raise InputError(
                    f"{feed.path} has no {lacking}, as another source has. Import them apart, or "
                    f"set {option('skip_missing')} to keep only what all of them have."
                )
            feed.warn(f"it has no {lacking}, so those of the other sources are left out.")
    return lambda episode: replace(
        episode,
        rewards=episode.rewards if ("rewards", None) in shared else None,
        extras={name: episode.extras[name] for name, shape in shared if shape is not None},
    )


def _add(writer: DatasetWriter, episode: Episode, path: Path, index: int) -> None:
    try:
        writer.add(episode)
    except DamagedError as error:  # the writer counts episodes across all the sources
        refusal = re.sub(r"^Episode \d+", f"Episode {index}", str(error))
        raise DamagedError(f"Cannot import {path}. {refusal}") from error
