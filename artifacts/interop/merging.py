"""The schema and the columns of a dataset that is imported from one source or several."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiDiscrete

from ...rl_core.base.alignment import Conversion, align, merge_schemas
from ...rl_core.base.episode import INTERVENTION, Episode, named_parts
from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.space_guess import as_space, describe_guess, guess_action_space
from ...rl_core.base.spaces import map_tree, same_choices
from .feed import Feed
from .import_options import ImportOptions, option
from .reading.labels import described, labels_of


def schema_for_env(feeds: list[Feed], env: Schema, owner: str) -> Schema:
    """The env's, with what the sources add. The env's rate and robot are compared, not taken."""
    for feed in feeds:
        _check_action_bounds(feed, env, owner)
        feed.fit(env, owner)
        feed.schema = _with_bounds_of(env, owner, feed)
    merged = merge_schemas({owner: env} | _schemas(feeds))

    def within(own: Part, part: Part) -> Part:
        """No source adds a category to the env."""
        if own.categories or own.shape != part.shape or (own.kind == "mask" and own.names):
            return own
        return replace(part, space=own.space)

    return Schema(
        tuple(map(within, env.observations, merged.observations)),
        tuple(map(within, env.actions, merged.actions)),
        next((feed.schema.rate for feed in feeds if feed.schema.rate), None),
        next((feed.schema.robot for feed in feeds if feed.schema.robot), None),
    )


def schema_of_sources(
    feeds: list[Feed], options: ImportOptions, warn: Callable[[str], None]
) -> tuple[Schema, list[str]]:
    """With the names of the spaces that had to be guessed, as no source records them."""
    # A source that records no space takes another's, unless that has categories of its own.
    plain = [feed for feed in feeds if not any(p.categories for p in feed.stated.observations)]
    observer = next((feed for feed in plain if feed.recorded_space is not None), None)
    plain = [feed for feed in feeds if not any(p.categories for p in feed.stated.actions)]
    actor = next((feed for feed in plain if feed.source.action_space is not None), None)
    for feed in feeds:
        observations = feed.recorded_space or (observer and observer.recorded_space)
        actions = feed.source.action_space or (actor and actor.source.action_space)
        observations = observations or feed.selection.guessed_space()
        feed.fit(Schema.of(observations, actions or _unbounded_actions(feed)), "another source")
    for feed in feeds:
        if observer and feed.recorded_space is None:
            lent = _with_bounds_of(observer.schema, f"the source {observer.path}", feed)
            feed.schema = replace(feed.schema, observations=lent.observations)
        if actor and feed.source.action_space is None:
            lent = _with_bounds_of(actor.schema, f"the source {actor.path}", feed)
            feed.schema = replace(feed.schema, actions=lent.actions)
    recorded = [feed for feed in feeds if feed.source.action_space is not None]
    for feed, other in itertools.combinations(recorded, 2):
        _check_action_bounds(other, feed.schema, "another source")
    schema, guessed = merge_schemas(_schemas(feeds)), []

    if all(feed.recorded_space is None for feed in feeds):
        guessed.append("observation")
        warn(describe_guess("observation", schema.observation_space))
    if not recorded:
        if options.clip_actions:
            raise InputError("clip_actions: there are no bounds to clip to. Give the env.")
        blocks = (block for feed in feeds for block in feed.actions(schema))
        space = guess_action_space(blocks, options.action_kind)
        for feed in feeds:
            feed.fit(Schema.of(feed.schema.observation_space, space), "another source")
        parts = zip(Schema.of(space, space).actions, schema.actions, strict=True)
        acted = tuple(described(new, labels_of(old, old.shape)) for new, old in parts)
        schema = replace(schema, actions=acted)
        guessed.append("action")
        hint = f" If that is of the wrong kind, set {option('action_kind')}."
        warn(describe_guess("action", space) + ("" if options.action_kind else hint))
    return schema, guessed


def unnamed_sources(feeds: list[Feed]) -> list[str]:
    """Those that are matched by position to others with names, now or in an earlier import."""
    named, found = set().union(*(named_parts(feed.schema) for feed in feeds)), []
    for feed in feeds:
        found += feed.source.facts.get("provenance", {}).get("unnamed_sources", [])
        if named - named_parts(feed.schema):
            found.append(feed.name)
    return found


def shared_columns(feeds: list[Feed], options: ImportOptions) -> Callable[[Episode], Episode]:
    sources = [(str(feed.path), feed.first, feed.warn) for feed in feeds]
    return columns_in_common(sources, options.skip_missing, option("skip_missing"))


def columns_in_common(
    sources: Sequence[tuple[str, Episode, Callable[[str], None]]], skip_missing: bool, setting: str
) -> Callable[[Episode], Episode]:
    """A column is known for a whole dataset or not at all. Gives what drops the others.

    Each source comes as its name, its first episode and its way to warn.
    """
    columns = [_columns(first) for _, first, _ in sources]
    shared, every = set.intersection(*columns), set.union(*columns)
    for (source, _, warn), own in zip(sources, columns, strict=True):
        # Timestamps are kept only for a source whose clock is irregular, and no student reads them.
        if lacking := " and no ".join(sorted({name for name, _ in every - own} - {"timestamp"})):
            if not skip_missing:
                raise InputError(
                    f"{source} has no {lacking}, as another source has. Keep them apart, or "
                    f"set {setting} to keep only what all of them have."
                )
            warn(f"it has no {lacking}, so those of the other sources are left out.")
    dropped = {name for name, shape in every - shared if shape is not None}
    return lambda episode: replace(
        episode,
        rewards=episode.rewards if ("rewards", None) in shared else None,
        extras={name: values for name, values in episode.extras.items() if name not in dropped},
    )


def _columns(episode: Episode) -> set[tuple[str, tuple[int, ...] | None]]:
    """With the shape of a row. Interventions are stored for just the episodes that have them."""
    rewards = [] if episode.rewards is None else [("rewards", None)]
    extras = [(name, v.shape[1:]) for name, v in episode.extras.items() if name != INTERVENTION]
    return {*rewards, *extras}


def _schemas(feeds: list[Feed]) -> dict[str, Schema]:
    return {f"the source {feed.path}": feed.schema for feed in feeds}


def _with_bounds_of(lender: Schema, owner: str, feed: Feed) -> Schema:
    """The schema of a feed that was fitted to the lender's spaces. Bounds follow their names."""

    def reordered(conversion: Conversion) -> Part:
        space, part, order = conversion.source.space, conversion.target, conversion.elements
        if order is None or not isinstance(space, Box | MultiDiscrete):
            return part
        order = order.reshape(part.shape)
        if isinstance(space, Box):
            space = Box(space.low.take(order), space.high.take(order), dtype=part.dtype.type)
        else:
            space = MultiDiscrete(
                space.nvec.take(order), part.dtype.type, start=space.start.take(order)
            )
        return replace(part, space=space)

    alignment = align(lender, feed.schema, (owner, f"the source {feed.path}"))
    return replace(
        feed.schema,
        observations=tuple(map(reordered, alignment.observation_parts)),
        actions=tuple(map(reordered, alignment.action_parts)),
    )


def _unbounded_actions(feed: Feed) -> Space:
    """Stands in until the sources are aligned: only then does each column hold one joint."""
    boxes = map_tree(
        lambda values: Box(-np.inf, np.inf, values.shape[1:] or (1,)), feed.first.actions
    )
    return as_space(boxes)


def _check_action_bounds(feed: Feed, other: Schema, owner: str) -> None:
    """Where no names say that two actions are the same, other bounds mean that they are not."""
    own, theirs = feed.source.action_space, other.action_space
    parts = (*feed.stated.actions, *other.actions)
    named = feed.stated.actions and all(part.names or part.categories for part in parts)
    if own is not None and not named and not same_choices(own, theirs):
        raise InputError(
            f"Cannot import {feed.path}. Its actions are {own}, but {owner} has {theirs}."
        )
