"""Which columns of a table the observations and actions were made from. Datasets and models keep
this, so that a model can take the table's own rows."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part, Schema
from ...rl_core.base.spaces import Tree


class Entry(TypedDict):
    name: str
    part: str  # of the Dict; the columns of one part lie side by side
    categories: NotRequired[list[str]]  # a cell is stored as its index here
    span: NotRequired[list[int]]  # for a column of lists, the start and stop of what is taken


class Legend(TypedDict):
    observations: list[Entry]
    actions: list[Entry]


def implied_schema(
    observation_space: Space, action_space: Space, legend: Mapping[str, Any] | None
) -> Schema:
    """The schema of a file that stores none."""
    schema = Schema.of(observation_space, action_space)
    if not legend:
        return schema
    return Schema(
        tuple(_named(part, legend["observations"]) for part in schema.observations),
        tuple(_named(part, legend["actions"]) for part in schema.actions),
    )


def _named(part: Part, entries: Sequence[Mapping[str, Any]]) -> Part:
    names, categories = [], None
    for entry in entries:
        if part.path not in ((), (entry["part"],)):
            continue
        if "span" in entry:
            names += [f"{entry['name']}[{i}]" for i in range(*entry["span"])]
        else:
            names.append(entry["name"])
        if "categories" in entry and isinstance(part.space, Discrete):
            # An env may have more than the table showed.
            unnamed = range(len(entry["categories"]), int(part.space.n))
            categories = (*entry["categories"], *(f"#{code}" for code in unnamed))
    try:
        return replace(part, names=tuple(names), categories=categories)
    except InputError:  # a column that was taken twice names no one element
        return part


def assemble(entries: Sequence[Entry], columns: Sequence[np.ndarray]) -> Tree:
    """From [B] or [B, length] numbers for each entry. One part alone is no Dict."""
    parts: dict[str, Any] = {}
    for entry, values in zip(entries, columns, strict=True):
        if "categories" in entry:
            parts[entry["part"]] = values.astype(np.int64)
        else:
            taken = values[:, slice(*entry["span"])] if "span" in entry else values[:, None]
            parts.setdefault(entry["part"], []).append(taken)
    for name, part in parts.items():
        parts[name] = np.hstack(part, dtype=np.float32) if isinstance(part, list) else part
    return parts if len(parts) > 1 else next(iter(parts.values()))


def category_text(value: Any) -> str:
    """A DataFrame may hold the category "3" as 3.0."""
    whole = isinstance(value, float) and value.is_integer()
    return unicodedata.normalize("NFC", str(int(value) if whole else value)).strip()


def from_frame(entries: Sequence[Entry], frame: Any) -> Tree:
    """Columns are found by name, in any order and letter case, and others are ignored."""
    names = {str(name).strip().lower(): name for name in frame.columns}
    columns = []
    for entry in entries:
        name = entry["name"]
        if (cells := _column(frame, names, name)) is None:
            wanted = ", ".join(dict.fromkeys(entry["name"] for entry in entries))
            raise InputError(f"The column '{name}' is missing. This policy takes: {wanted}.")
        if cells.isna().any():
            raise InputError(f"'{name}' has no value in row {int(np.argmax(cells.isna()))}.")
        columns.append(_numbers(entry, cells.tolist()))
    return assemble(entries, columns)


def _column(frame: Any, names: Mapping[str, Any], name: str) -> Any:
    """`obs.angle` may be a field of the dicts in `obs`, which is how pandas reads a struct."""
    if name in frame.columns or name.lower() in names:
        return frame[name if name in frame.columns else names[name.lower()]]
    outer, _, field = name.rpartition(".")
    structs = _column(frame, names, outer) if outer else None
    if structs is None or not all(isinstance(cell, Mapping) for cell in structs):
        return None
    return structs.map(lambda cell: cell.get(field))


def _numbers(entry: Entry, cells: list[Any]) -> np.ndarray:
    if categories := entry.get("categories"):
        codes = {category_text(text).lower(): code for code, text in enumerate(categories)}
        texts = [category_text(cell) for cell in cells]
        if unknown := [text for text in texts if text.lower() not in codes]:
            known = ", ".join(categories[:30])
            raise InputError(f"'{entry['name']}' holds '{unknown[0]}'. The logs had only: {known}.")
        return np.array([codes[text.lower()] for text in texts])
    try:
        if "span" in entry:
            cells = [_flat(cell) for cell in cells]
        values = np.array(cells, np.float64)
    except (TypeError, ValueError):
        values = np.empty(())
    if values.ndim != 1 + ("span" in entry):
        raise InputError(f"'{entry['name']}' must hold {'lists of ' * ('span' in entry)}numbers.")
    return values


def _flat(cell: Any) -> np.ndarray:
    """A list of numbers or of lists, or the text that a CSV holds for one."""
    if isinstance(cell, str):
        cell = re.findall(r"[^\s,\[\]]+", cell.lower().replace("true", "1").replace("false", "0"))
    return np.concatenate([np.ravel(np.array(part, np.float64)) for part in cell])


def to_columns(entries: Sequence[Entry], values: Tree) -> Mapping[str, Any]:
    """The reverse of `assemble`, with categories as their text."""
    columns, used = {}, dict.fromkeys((entry["part"] for entry in entries), 0)
    for entry in entries:
        part = np.asarray(values[entry["part"]] if isinstance(values, dict) else values)
        start, stop = entry.get("span", (0, 1))
        taken = part.reshape(len(part), -1)[:, used[entry["part"]] :][:, : stop - start]
        used[entry["part"]] += stop - start
        if categories := entry.get("categories"):
            columns[entry["name"]] = [categories[int(code)] for code in taken[:, 0]]
        else:
            columns[entry["name"]] = taken.tolist() if "span" in entry else taken[:, 0]
    return columns
