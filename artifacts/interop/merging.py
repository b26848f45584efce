"""The schema and the columns of a dataset that is imported from one source or several."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.alignment import merge_schemas
from ...rl_core.base.episode import INTERVENTION, Episode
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
    merged = merge_schemas({owner: env} | _schemas(feeds))

    def within(own: Part, part: Part) -> Part:
        """No source adds a category to the env."""
        return own if own.categories or (own.kind == "mask" and own.names) else part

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
    observations = next((f.recorded_space for f in plain if f.recorded_space is not None), None)
    plain = [feed for feed in feeds if not any(p.categories for p in feed.stated.actions)]
    actions = next((f.source.action_space for f in plain if f.source.action_space), None)
    for feed in feeds:
        observation_space = feed.recorded_space or observations or feed.selection.guessed_space()
        action_space = feed.source.action_space or actions or _unbounded_actions(feed)
        feed.fit(Schema.of(observation_space, action_space), "another source")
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


def shared_columns(feeds: list[Feed], options: ImportOptions) -> Callable[[Episode], Episode]:
    """A column is known for a whole dataset or not at all. Gives what drops the others."""
    columns = [_columns(feed.first) for feed in feeds]
    shared, every = set.intersection(*columns), set.union(*columns)
    for feed, own in zip(feeds, columns, strict=True):
        if lacking := " and no ".join(sorted({name for name, _ in every - own})):
            if not options.skip_missing:
                raise InputError(
                    f"{feed.path} has no {lacking}, as another source has. Import them apart, or "
                    f"set {option('skip_missing')} to keep only what all of them have."
                )
            feed.warn(f"it has no {lacking}, so those of the other sources are left out.")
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
