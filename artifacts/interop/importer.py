"""Stream the episodes of one or more sources into one dataset."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.actions import option_counts
from ...rl_core.base.endings import find_time_limit, with_time_limit
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import DamagedError
from ...rl_core.base.monitor import Monitor
from ...rl_core.base.spaces import MASK_KEY, bounds, is_masked, leaf_at, leaves
from ...rl_core.envs.config import EnvConfig
from ...rl_core.envs.making import make_env
from ...rl_core.envs.schemas import env_schema
from ..datasets.reader import open_dataset
from ..datasets.wording import damage, matched_by_position
from ..datasets.writer import DatasetWriter
from ..store.content_hashes import files_in, hash_content
from .feed import Feed
from .formats import aloha_files, format_of, table_files
from .import_options import ImportOptions, option
from .merging import schema_for_env, schema_of_sources, shared_columns, unnamed_sources
from .reading.source import Request

# The folders that are read file by file, so that two of them can have some files in common.
SHARDS: dict[str, Callable[[Path], list[Path]]] = {
    "table": table_files,
    "aloha": lambda folder: list(aloha_files(folder).values()),
}


def import_data(
    paths: Sequence[Path],
    destination: Path,
    options: ImportOptions,
    env: EnvConfig | None,
    seed: int,
    monitor: Monitor,
) -> str:
    """Returns the dataset's digest. If this raises, `destination` is not left behind."""
    in_env = env_space = step_limit = None
    if env:
        with closing(make_env(env.for_student())) as made:
            in_env = env_schema(made)
            env_space = in_env.observation_space
            step_limit = env.max_episode_steps or (made.spec and made.spec.max_episode_steps)
    masked = env_space is not None and is_masked(env_space)

    @cache  # a reader may go through its source several times
    def warn(path: Path, message: str) -> None:
        monitor.warn(f"{path.resolve().name}: {message}")

    with ExitStack() as files:
        feeds = []
        for path, repeated in _distinct_sources(paths, warn).items():
            request = Request(
                options, step_limit, seed, files, partial(warn, path), masked, repeated, bool(env)
            )
            feeds.append(Feed(path, request, env, env_space))
        if env and in_env:
            schema, guessed = schema_for_env(feeds, in_env, f"the env '{env.id}'"), []
        else:
            schema, guessed = schema_of_sources(feeds, options, monitor.warn)
        if unnamed := unnamed_sources(feeds):
            monitor.warn(matched_by_position(unnamed))
        provenance = {
            "options": options.model_dump(mode="json", exclude_defaults=True),
            "env": env and env.model_dump(mode="json", exclude_defaults=True),
            "guessed_spaces": guessed,
            "unnamed_sources": unnamed,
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
            feed.warn(
                f"{timed_out:,} of its flags come after exactly {limit:,} steps, and none later, "
                "so they are taken as time-outs. If they end the task, set "
                f"{option('max_episode_steps')} above {limit}."
            )
        limits.append(limit if timed_out else None)
    return limits


def _add(writer: DatasetWriter, episode: Episode, path: Path, index: int) -> None:
    try:
        writer.add(episode)
        if is_masked(writer.schema.observation_space):
            _check_masks(episode, index, writer.schema.action_space)
    except DamagedError as error:  # the writer counts episodes across all the sources
        refusal = re.sub(r"^Episode \d+", f"Episode {index}", str(error))
        raise DamagedError(f"Cannot import {path}. {refusal}") from error


def _check_masks(episode: Episode, index: int, space: Space) -> None:
    chosen = [
        (leaf_at(episode.actions, path) - bounds(leaf)[0]).reshape(len(episode), -1)
        for path, leaf in leaves(space)
        if not isinstance(leaf, Box)
    ]
    counts = option_counts(space)
    flags = np.concatenate(chosen, axis=1).astype(np.int64) + np.cumsum(counts) - counts
    allowed = np.take_along_axis(episode.observations[MASK_KEY][: len(episode)], flags, 1).all(1)
    if not allowed.all():
        raise damage(index, int(allowed.argmin()), "its own mask forbids the action")


def _distinct_sources(
    paths: Sequence[Path], warn: Callable[[Path, str], None]
) -> dict[Path, frozenset[Path]]:
    """The sources to read, in order, each with its files that an earlier one holds as well.

    A source may be listed twice: by another name, as a copy, or in a listed folder.
    """
    if len(paths) == 1:
        return {paths[0]: frozenset()}
    files = [_hashes(path) for path in paths]
    contents = [set(hashes.values()) for hashes in files]
    sources, taken = {}, set()
    for path, hashes, content in zip(paths, files, contents, strict=True):
        if content <= taken or any(content < other for other in contents):
            warn(path, "the other sources hold all of it, so it is read once.")
            continue
        sharded = format_of(path) in SHARDS
        sources[path] = frozenset(f for f, digest in hashes.items() if sharded and digest in taken)
        if sources[path]:
            warn(path, f"{len(sources[path]):,} of its files are in another source, and read once.")
        taken |= content
    return sources


def _hashes(path: Path) -> dict[Path, str]:
    if (format := format_of(path)) == "demoflow":  # whatever its provenance
        return {path: open_dataset(path).digest}
    if path.is_file():
        files = [path]
    else:
        files = SHARDS[format](path) if format in SHARDS else [path / n for n in files_in(path)]
    return {file: hash_content(file) for file in files}
