"""Several datasets as one table, in one schema. Observations stay where they are."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box

from ..base.alignment import Alignment, Conversion, SchemaMismatch, align, merge_schemas
from ..base.episode import Episode, EpisodeTable
from ..base.monitor import warn
from ..base.schema import Part, Schema
from ..base.spaces import SpaceCheck, bounds, build_tree, concatenate, leaf_at, take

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

    def locate(self, step: int) -> str:
        offsets = self.table.step_offsets
        episode = np.searchsorted(offsets, step, side="right") - 1
        place = f"step {step - offsets[episode]} of episode {episode}"
        return place if self.name == "demos" else f"{place} of {self.owner}"


def merged_schema(datasets: Sequence[Demos]) -> Schema:
    """Its layout follows from their parts' names alone, so it stays when the datasets grow."""

    def names(demos: Demos) -> list[tuple]:
        parts = (*demos.schema.observations, *demos.schema.actions)
        return [(part.name, part.names or (), part.categories or ()) for part in parts]

    if len(datasets) == 1:
        return datasets[0].schema
    return merge_schemas({demos.owner: demos.schema for demos in sorted(datasets, key=names)})


def is_reordered(datasets: Sequence[Demos], schema: Schema) -> bool:
    """Whether one of them lists the numbers of an observation in another order."""
    alignments = (align(demos.schema, schema, (demos.owner, "the student")) for demos in datasets)
    return any(part.elements is not None for a in alignments for part in a.observation_parts)


def schema_with_init(datasets: Sequence[Demos], init: Schema, in_env: bool) -> Schema:
    """The init's layout, with what only the datasets know, and with their bounds on actions.

    Without an env those may be just the range of a few demos, so the init's bounds count too.
    """
    described = {}
    for demos in datasets:
        alignment = align(demos.schema, init, (demos.owner, "the init"))
        described[demos.owner] = replace(
            demos.schema,
            observations=tuple(map(_with_names, alignment.observation_parts)),
            actions=tuple(map(_with_bounds, alignment.action_parts)),
        )
        read = {part.source.path: part for part in alignment.observation_parts}
        for part in demos.schema.observations:
            if part.path not in read or read[part.path].target.shape != part.shape:
                warn(f"The init does not observe all of '{part.name}', which {demos.owner} has.")
    schema = merge_schemas({"the init": init, **described})
    return replace(schema, actions=merge_schemas(described).actions) if in_env else schema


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


def aligned(demos: Demos, schema: Schema, extras: Collection[str]) -> Demos:
    """In the schema's layout, with only these extra columns."""
    table = demos.table
    alignment = align(demos.schema, schema, (demos.owner, "the student"))
    kept = {name: column for name, column in table.extras.items() if name in extras}
    try:
        _require_known_categories(table, alignment)
        steps = alignment.episode(
            Episode(take(table.observations, FIRST_ROW), table.actions, None, extras=kept)
        )
    except SchemaMismatch as error:
        raise SchemaMismatch(f"In {demos.owner}: {error}") from None
    columns = {}
    for part in alignment.observation_parts:
        column = leaf_at(table.observations, part.source.path)
        unchanged = part.elements is None and part.codes is None
        columns[part.target.path] = column if unchanged else ConvertedRows(column, part)
    converted = replace(
        table,
        observation_space=schema.observation_space,
        action_space=schema.action_space,
        observations=build_tree(schema.observation_space, columns.__getitem__),
        actions=steps.actions,
        extras=steps.extras,
        schema=schema,
    )
    return replace(demos, table=converted)


def _require_known_categories(table: EpisodeTable, alignment: Alignment) -> None:
    """An init has no input or output for a new one. Found now, and not in some later batch."""
    for parts, tree, count in (
        (alignment.observation_parts, table.observations, table.observation_offsets[-1]),
        (alignment.action_parts, table.actions, table.step_offsets[-1]),
    ):
        for part in parts:
            space = part.target.space
            if isinstance(space, Box) or (space == part.source.space and part.codes is None):
                continue
            values = _of_part(part)(leaf_at(tree, part.source.path)[np.arange(count)])
            if problem := SpaceCheck(space).problem(values):
                raise SchemaMismatch(f"'{part.target.name}' {problem[1]}, the init's {space}.")


def joined(tables: Sequence[EpisodeTable]) -> EpisodeTable:
    """Aligned tables, end to end, without their rewards and extra columns."""
    first = tables[0]
    if len(tables) == 1:
        return first
    starts = np.cumsum([0, *(table.observation_offsets[-1] for table in tables)])
    return replace(
        first,
        observations=build_tree(
            first.observation_space,
            lambda path: JoinedRows([leaf_at(t.observations, path) for t in tables], starts),
        ),
        observation_offsets=_joined_offsets([table.observation_offsets for table in tables]),
        step_offsets=_joined_offsets([table.step_offsets for table in tables]),
        actions=concatenate([table.actions for table in tables]),
        rewards=None,
        extras={},
        endings=np.concatenate([table.endings for table in tables]),
        tasks=[task for t in tables for task in t.tasks or [None] * len(t.endings)],
    )


def _joined_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([[0], *map(np.diff, offsets)]).cumsum()


def _of_part(conversion: Conversion) -> Conversion:
    """One that takes the part's own values, and not the tree that holds them."""
    return replace(conversion, source=replace(conversion.source, path=()))


class ConvertedRows:
    """A column whose elements or categories are reordered as its rows are read."""

    def __init__(self, column: np.ndarray, conversion: Conversion) -> None:
        self.column, self.convert = column, _of_part(conversion)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self.column[rows])


class JoinedRows:
    """Several columns that read as one. Column i starts at row `starts[i]`."""

    def __init__(self, columns: Sequence[np.ndarray], starts: np.ndarray) -> None:
        self.columns, self.starts = columns, starts
        self.like = np.concatenate([column[FIRST_ROW] for column in columns])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), *self.like.shape[1:]), self.like.dtype)
        sources = np.searchsorted(self.starts, rows, side="right") - 1
        for source in np.unique(sources):
            chosen = sources == source
            values[chosen] = self.columns[source][rows[chosen] - self.starts[source]]
        return values
