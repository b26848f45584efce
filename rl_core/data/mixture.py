"""Several datasets as one table, in one schema. Observations stay where they are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Text

from ..base.alignment import Alignment, Conversion, SchemaMismatch, align, merge_schemas
from ..base.architecture import Architecture, inherit_architecture
from ..base.episode import Episode, EpisodeTable, named_parts
from ..base.errors import InputError
from ..base.monitor import warn
from ..base.parsing import about
from ..base.scales import clip_reward_outliers
from ..base.schema import Part, Schema
from ..base.spaces import SpaceCheck, bounds, build_tree, concatenate, leaf_at, take
from ..base.student_config import StudentConfig
from ..nets.codec import make_codec
from .init import Init

FIRST_ROW = np.zeros(1, int)


@dataclass(frozen=True)
class Demos:
    """One of a student's datasets."""

    table: EpisodeTable
    name: str = "demos"  # for messages only
    share: float | None = None  # of every batch; None where the datasets are pooled

    @property
    def owner(self) -> str:
        return f"the dataset '{self.name}'"

    @property
    def schema(self) -> Schema:
        table = self.table
        return table.schema or Schema.of(table.observation_space, table.action_space)

    def aligned_to(self, schema: Schema, owner: str = "the student") -> Alignment:
        return align(self.schema, schema, (self.owner, owner))

    def locate(self, step: int) -> str:
        offsets = self.table.step_offsets
        episode = np.searchsorted(offsets, step, side="right") - 1
        place = f"step {step - offsets[episode]} of episode {episode}"
        return place if self.name == "demos" else f"{place} of {self.owner}"


def resolve(
    datasets: Sequence[Demos], config: StudentConfig, init: Init | None
) -> tuple[Schema, StudentConfig]:
    """The policy's schema, and the config with all that follows from it, the data and the init."""
    named = set().union(*(named_parts(demos.schema) for demos in datasets))
    for demos in datasets:
        if named - named_parts(demos.schema):
            warn(
                f"The dataset '{demos.name}' lacks names that another has, so it is matched by "
                "position. Check that its order is the same."
            )
        rewards = [] if demos.table.rewards is None else ["rewards"]
        config.require_columns([*demos.table.extras, *rewards], demos.table.endings, demos.owner)
    config = config.for_steps(sum(int(demos.table.step_offsets[-1]) for demos in datasets))
    if init:
        schema = _schema_with_init(datasets, init)
        config = config.with_values(init=config.init or "init").for_schema(schema)
        return schema, inherit_architecture(config, Architecture(init.kind, init.settings), schema)
    if len(datasets) == 1:
        return datasets[0].schema, config.for_schema(datasets[0].schema)
    # Sorted, so that the layout stays the same when the datasets grow or are renamed.
    schema = merge_schemas({demos.owner: demos.schema for demos in sorted(datasets, key=_names)})
    parts = [part for demos in datasets for part in demos.aligned_to(schema).observation_parts]
    reordered = any(part.elements is not None for part in parts)
    return schema, config.for_schema(schema, reordered)


def _names(demos: Demos) -> list[tuple]:
    parts = (*demos.schema.observations, *demos.schema.actions)
    return [(part.name, part.names or (), part.categories or ()) for part in parts]


def _schema_with_init(datasets: Sequence[Demos], init: Init) -> Schema:
    """The init's layout, with what only the datasets know, and with their bounds on actions.

    Without an env those may be just the range of a few demos, so the init's bounds count too.
    """
    described = {}
    for demos in datasets:
        alignment = demos.aligned_to(init.policy.schema, "the init")
        described[demos.owner] = replace(
            demos.schema,
            observations=tuple(map(_with_names, alignment.observation_parts)),
            actions=tuple(map(_with_bounds, alignment.action_parts)),
        )
        read = {part.source.path: part.target.shape for part in alignment.observation_parts}
        for part in demos.schema.observations:
            if read.get(part.path) != part.shape:
                warn(f"The init does not observe all of '{part.name}', which {demos.owner} has.")
    schema = merge_schemas({"the init": init.policy.schema, **described})
    return replace(schema, actions=merge_schemas(described).actions) if init.in_env else schema


def _with_names(conversion: Conversion) -> Part:
    source, target = conversion.source, conversion.target
    categories = target.categories or source.categories
    return replace(target, names=target.names or source.names, categories=categories)


def _with_bounds(conversion: Conversion) -> Part:
    source, part = conversion.source.space, _with_names(conversion)
    if not (isinstance(source, Box) and isinstance(part.space, Box)):
        return part
    low, high = _of_part(conversion)(np.stack(bounds(source))).astype(part.dtype)
    return replace(part, space=Box(low, high, dtype=part.dtype.type))


def joined(datasets: Sequence[Demos], schema: Schema, config: StudentConfig) -> EpisodeTable:
    """End to end, in the schema's layout, with the extra columns that the student reads."""
    tables = [demos.table for demos in datasets]
    steps = [_aligned_steps(demos, schema, config) for demos in datasets]
    rewards = [_clipped_rewards(demos) for demos in datasets if demos.table.rewards is not None]
    columns = {}
    for parts in zip(*(d.aligned_to(schema).observation_parts for d in datasets), strict=True):
        first, *others = parts
        if others or first.elements is not None or first.codes is not None:
            columns[first.target.path] = JoinedRows(tables, parts)
        else:
            columns[first.target.path] = leaf_at(tables[0].observations, first.source.path)
    return EpisodeTable(
        schema.observation_space,
        schema.action_space,
        observations=build_tree(schema.observation_space, columns.__getitem__),
        observation_offsets=_joined_offsets([table.observation_offsets for table in tables]),
        step_offsets=_joined_offsets([table.step_offsets for table in tables]),
        actions=concatenate([each.actions for each in steps]),
        rewards=np.concatenate(rewards) if len(rewards) == len(tables) else None,
        extras=concatenate([each.extras for each in steps]),
        endings=np.concatenate([table.endings for table in tables]),
        tasks=[task for table in tables for task in table.tasks or [None] * len(table.endings)],
    )


def _aligned_steps(demos: Demos, schema: Schema, config: StudentConfig) -> Episode:
    """All of the dataset's actions and extra columns, as one episode."""
    table, alignment = demos.table, demos.aligned_to(schema)
    intended = () if config.labels == "played" else ("intended_actions",)
    extras = {n: table.extras[n] for n in (*config.batch_columns, *intended) if n in table.extras}
    try:
        _require_known_categories(table, alignment)
    except SchemaMismatch as error:
        raise InputError(
            f"In {demos.owner}: {error} The init has no input or output for that. Train without "
            "init, or leave those episodes out."
        ) from None
    steps = Episode(take(table.observations, FIRST_ROW), table.actions, None, extras=extras)
    with about(f"In {demos.owner}"):
        steps = alignment.episode(steps)
    if not intended:
        return steps
    # As flat actions. A dataset that has none was recorded without noise.
    played = make_codec(schema.action_space).flatten(steps.actions)
    labels = np.array(steps.extras.get("intended_actions", played), played.dtype)
    return replace(steps, extras={**steps.extras, "intended_actions": labels.reshape(played.shape)})


def _require_known_categories(table: EpisodeTable, alignment: Alignment) -> None:
    """An init has no input or output for a new one. Found now, and not in some later batch."""
    for parts, tree, count in (
        (alignment.observation_parts, table.observations, table.observation_offsets[-1]),
        (alignment.action_parts, table.actions, table.step_offsets[-1]),
    ):
        for part in parts:
            space = part.target.space
            if isinstance(space, Box | Text) or (space == part.source.space and part.codes is None):
                continue
            values = _of_part(part)(leaf_at(tree, part.source.path)[np.arange(count)])
            if problem := SpaceCheck(space).problem(values):
                raise SchemaMismatch(f"'{part.target.name}' {problem[1]}, {space}.")


def _clipped_rewards(demos: Demos) -> np.ndarray:
    recorded = np.asarray(demos.table.rewards, np.float64)
    final = np.zeros(len(recorded), bool)
    final[demos.table.step_offsets[1:] - 1] = demos.table.endings != "truncated"
    rewards = clip_reward_outliers(recorded, final)
    if len(changed := np.flatnonzero(rewards != recorded)):
        first = changed[0]
        warn(
            f"Clipped {len(changed):,} of the demos' rewards as outliers. The first, at "
            f"{demos.locate(first)}, is {recorded[first]:g}, and counts as {rewards[first]:g}."
        )
    return rewards


def _joined_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([[0], *map(np.diff, offsets)]).cumsum()


def _of_part(conversion: Conversion) -> Conversion:
    """One that takes the part's own values, and not the tree that holds them."""
    return replace(conversion, source=replace(conversion.source, path=()))


class JoinedRows:
    """One part of several tables' observations, as one column. Rows are converted when read."""

    def __init__(self, tables: Sequence[EpisodeTable], conversions: Sequence[Conversion]) -> None:
        self.sources = [
            (leaf_at(table.observations, conversion.source.path), _of_part(conversion))
            for table, conversion in zip(tables, conversions, strict=True)
        ]
        self.starts = np.cumsum([0, *(table.observation_offsets[-1] for table in tables)])
        self.like = np.concatenate([convert(column[FIRST_ROW]) for column, convert in self.sources])
        if self.like.dtype.kind == "U":  # which would cut other rows to the first one's length
            self.like = self.like.astype(object)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.like.shape[1:]), self.like.dtype)
        tables = np.searchsorted(self.starts, rows, side="right") - 1
        for table in np.unique(tables):
            column, convert = self.sources[table]
            values[tables == table] = convert(column[rows[tables == table] - self.starts[table]])
        return values
