"""A table's columns, and the arrays and the schema that they make."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box, Discrete

from ....rl_core.base.schema import Part
from ....rl_core.base.spaces import ActionMask, Tree


@dataclass(frozen=True)
class Column:
    """How to read one column, or a date and a time of day."""

    name: str
    text: str  # SQL for the cell as it stands, NULL where it is missing
    value: str  # SQL for a DOUBLE, or a list of them
    x: str = ""  # if given, `value` is in terms of `x`, which stands for this
    span: range | None = None  # of a list, the elements that `value` gives
    categories: tuple[str, ...] | None = None  # `value` is an index into these
    part: str = ""  # of the observation or the action; the columns of one part lie side by side
    is_mask: bool = False
    advice: str = ""  # for a refusal of one of its cells

    @property
    def elements(self) -> list[str]:
        """The names of its values."""
        return [f"{self.name}[{i}]" for i in self.span] if self.span else [self.name]


def by_element(columns: Sequence[Column]) -> list[Column]:
    """The column of each value in a row."""
    return [column for column in columns for _ in column.elements]


def row_of(columns: Sequence[Column]) -> str:
    """SQL for all their values as one list. A lambda serves thousands of columns at once."""
    lists = []
    for value, alike in itertools.groupby(columns, lambda column: column.value):
        first, *_ = alike = list(alike)
        if first.x:
            lists.append(f"list_transform([{', '.join(c.x for c in alike)}], lambda x: {value})")
        elif first.span:
            lists += [f"list_resize(coalesce({value}, []), {len(first.span)})"] * len(alike)
        else:
            lists += [f"[{value}]"] * len(alike)
    return f"flatten([{', '.join(lists)}])::DOUBLE[]"


def as_matrix(rows: pa.Array) -> np.ndarray:
    """[T, width] from lists that `row_of` gave, with NaN for what is missing."""
    values = rows.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1)
    return np.where(np.isfinite(values), values, np.nan)


def assemble(columns: Sequence[Column], values: np.ndarray) -> Tree:  # [T, width]
    """One part alone is no Dict."""
    owners, parts = np.array([column.part for column in by_element(columns)]), {}
    for name, column in {column.part: column for column in columns}.items():
        taken = np.nan_to_num(values.compress(owners == name, axis=1), copy=False)
        parts[name] = taken[:, 0].astype(np.int64) if column.categories else np.float32(taken)
    return parts if len(parts) > 1 else parts[columns[0].part]


def describe(columns: Sequence[Column], whole: str, prefix: str = "") -> tuple[Part, ...]:
    """The parts that `assemble` gives. One alone is called `whole`."""
    keys, parts = sorted({column.part for column in columns}), []
    for key in keys:
        own = [column for column in columns if column.part == key]
        names = tuple(name for column in own for name in column.elements)
        if categories := own[0].categories:
            kind, space = "category", Discrete(len(categories))
        elif own[0].is_mask:
            kind, space = "mask", ActionMask(len(names))
        else:
            kind, space = "numbers", Box(-np.inf, np.inf, (len(names),), np.float32)
        path, name = ((key,), prefix + key) if len(keys) > 1 else ((), whole)
        distinct = len(set(names)) == len(names)  # slices may overlap
        parts.append(Part(path, name, kind, space, names if distinct else None, categories))
    return tuple(parts)
