"""Stream the episodes of one or more sources into one dataset."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...rl_core.base.endings import find_time_limit, with_time_limit
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import is_masked
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ...rl_core.envs.schemas import env_schema
from ..datasets.writer import DatasetWriter
from .feed import Feed
from .import_options import ImportOptions
from .merging import schema_for_env, schema_of_sources, shared_columns
from .reading.source import Request, time_out_guess
from .repeats import distinct_sources


def import_data(
    paths: Sequence[Path],
    destination: Path,
    options: ImportOptions,
    env: EnvConfig | None,
    seed: int,
    monitor: Monitor,
) -> str:
    """Returns the dataset's digest. If this raises, `destination` is not left behind."""
    in_env, step_limit = _env_facts(env) if env else (None, None)
    env_space = in_env.observation_space if in_env else None
    masked = env_space is not None and is_masked(env_space)

    @cache  # a reader may go through its source several times
    def warn(path: Path, message: str) -> None:
        monitor.warn(f"{path.resolve().name}: {message}")

    with ExitStack() as files:
        feeds = []
        for path, repeated in distinct_sources(paths, warn).items():
            request = Request(
                options, step_limit, seed, files, partial(warn, path), masked, repeated, bool(env)
            )
            feeds.append(Feed(path, request, env, env_space))
        if env and in_env:
            schema, guessed = schema_for_env(feeds, in_env, f"the env '{env.id}'"), []
        else:
            schema, guessed = schema_of_sources(feeds, options, monitor.warn)
        provenance = {
            "options": options.model_dump(mode="json", exclude_defaults=True),
            "env": env and env.model_dump(mode="json", exclude_defaults=True),
            "guessed_spaces": guessed,
        }
        stacks = {feed.frame_stack for feed in feeds}
        with DatasetWriter(
            destination,
            schema=schema,
            frame_stack=stacks.pop() if len(stacks) == 1 else 1,
            provenance={name: value for name, value in provenance.items() if value},
        ) as writer:
            writer.provenance["sources"] = _write(writer, feeds, options, step_limit, monitor)
    return writer.digest


def _write(
    writer: DatasetWriter,
    feeds: list[Feed],
    options: ImportOptions,
    step_limit: int | None,
    monitor: Monitor,
) -> list[dict[str, Any]]:
    """Returns what the provenance says of each source."""
    shared, limits = shared_columns(feeds, options), _time_limits(feeds, options, step_limit)
    sizes = [min(filter(None, (feed.source.steps, options.steps)), default=0) for feed in feeds]
    total, sources = sum(sizes) if all(sizes) else 0, []
    for feed, limit in zip(feeds, limits, strict=True):
        episodes_before, steps_before = writer.episodes, writer.steps
        for index, episode in enumerate(feed.episodes(writer.schema)):
            _add(writer, shared(with_time_limit(episode, limit)), feed.path, index)
            monitor.progress(writer.steps, max(writer.steps, total))
        source = {
            "name": feed.name,
            "format": feed.source.format,
            "episodes": writer.episodes - episodes_before,
            "steps": writer.steps - steps_before,
        }
        sources.append(source | ({"time_limit": limit} if limit else {}) | feed.source.facts)
    return sources


def _env_facts(config: EnvConfig) -> tuple[Schema, int | None]:
    with closing(make_env(config.for_student())) as env:
        limit = config.max_episode_steps or (env.spec and env.spec.max_episode_steps)
        return env_schema(env), limit or None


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


def _add(writer: DatasetWriter, episode: Episode, path: Path, index: int) -> None:
    try:
        writer.add(episode)
    except DamagedError as error:  # the writer counts episodes across all the sources
        refusal = re.sub(r"^Episode \d+", f"Episode {index}", str(error))
        raise DamagedError(f"Cannot import {path}. {refusal}") from error
