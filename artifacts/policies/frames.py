"""A schema's parts as named columns, so that a model takes and gives a table's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part, name_key
from ...rl_core.base.spaces import Tree, TreePath, leaf_at

ELEMENT = re.compile(r"(.+)\[(\d+)\]")  # of a column that holds lists
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def has_names(parts: Sequence[Part]) -> bool:
    return any(part.names or part.categories for part in parts)


def json_keys(tree: Tree) -> Tree:
    """JSON would show a Tuple's parts as a batch, so they are named "0", "1", …."""
    if isinstance(tree, tuple):
        tree = {str(i): part for i, part in enumerate(tree)}
    return {key: json_keys(part) for key, part in tree.items()} if isinstance(tree, dict) else tree


def _names(parts: Sequence[Part]) -> Iterator[tuple[Part, list[str]]]:
    """A name that two parts share, as positions and velocities do, gains its part's."""
    counts = Counter(name for part in parts for name in part.names or ())
    for part in parts:
        yield part, [f"{part.name}.{n}" if counts[n] > 1 else n for n in part.names or ()]


def to_columns(parts: Sequence[Part], tree: Tree, lists: bool = True) -> dict[str, np.ndarray]:
    """With `lists`, the elements `u[0]` and `u[1]` make one column `u`, of shape [B, 2]."""
    columns: dict[str, np.ndarray] = {}
    for part, names in _names(parts):
        values = np.asarray(leaf_at(tree, part.path))
        if part.categories:
            values = np.array(part.categories)[values]
        if not names:
            columns[part.name] = values
        for name, cells in zip(names, values.reshape(len(values), -1).T, strict=False):
            if lists and (element := ELEMENT.fullmatch(name)):
                name = element[1]
                cells = np.column_stack([columns[name], cells] if name in columns else [cells])
            columns[name] = cells
    return columns


def from_columns(
    parts: Sequence[Part], columns: Mapping[str, list[Any]], strict: bool
) -> dict[TreePath, Any]:
    """A batch for each part. Columns that none of them needs are refused only if `strict`."""
    wanted = [name for part, names in _names(parts) for name in names or [part.name]]
    finder, batches = _Finder(columns, wanted), {}
    for part, names in _names(parts):
        by_element = names and (finder.has(names[0]) or not finder.has(part.name))
        if part.categories:
            name = names[0] if by_element else part.name
            batches[part.path] = _codes(name, finder.cells(name), part.categories)
        elif by_element:
            values = np.column_stack([finder.numbers(name) for name in names])
            batches[part.path] = values.reshape(len(values), *part.shape)
        else:
            batches[part.path] = finder.cells(part.name)
    if strict and (unknown := [name for name in columns if name not in finder.used]):
        raise InputError(f"The column '{unknown[0]}' is unknown. {finder.advice}")
    return batches


class _Finder:
    """Finds columns in any order and letter case, and inside lists and structs."""

    def __init__(self, columns: Mapping[str, list[Any]], wanted: Sequence[str]) -> None:
        self._columns, self._lists, self.used = columns, {}, set()
        # Beside a wanted `t`, `T` is another column.
        self._keys = {name_key(str(name)): name for name in columns.keys() - set(wanted)}
        listed = dict.fromkeys(ELEMENT.sub(r"\1", name) for name in wanted)
        self.advice = f"This policy takes: {', '.join(listed)}."

    def has(self, name: str) -> bool:
        return any(self._find(n) is not None for n in (name, ELEMENT.sub(r"\1", name)))

    def cells(self, name: str) -> list[Any]:
        if (cells := self._find(name)) is None:
            raise InputError(f"The column '{name}' is missing. {self.advice}")
        for row, cell in enumerate(cells):
            if cell is None or (isinstance(cell, float) and np.isnan(cell)):
                raise InputError(f"'{name}' has no value in row {row}.")
        return cells

    def numbers(self, name: str) -> np.ndarray:  # [B]
        element = ELEMENT.fullmatch(name)
        try:
            if self._find(name) is not None or not element:
                cells = self.cells(name)
                return np.array(cells, np.float64).reshape(len(cells))
            if element[1] not in self._lists:
                self._lists[element[1]] = np.array([_flat(c) for c in self.cells(element[1])])
            return self._lists[element[1]][:, int(element[2])]
        except (TypeError, ValueError, IndexError):
            raise InputError(f"'{name}' must hold a number in each row.") from None

    def _find(self, name: str) -> list[Any] | None:
        key = name if name in self._columns else self._keys.get(name_key(name))
        if key is not None:
            self.used.add(key)
            return self._columns[key]
        # `obs.angle` may be a field of the dicts in `obs`, which is how pandas reads a struct.
        outer, _, field = name.rpartition(".")
        structs = self._find(outer) if outer else None
        if structs and all(isinstance(cell, Mapping) and field in cell for cell in structs):
            return [cell[field] for cell in structs]
        return None


def _flat(cell: Any) -> np.ndarray:
    """A list of numbers or of lists, or the text that a CSV holds for one."""
    if isinstance(cell, str):
        cell = re.findall(r"[^\s,\[\]]+", cell.lower().replace("true", "1").replace("false", "0"))
    return np.concatenate([np.ravel(np.array(part, np.float64)) for part in cell])


def _codes(name: str, cells: list[Any], categories: Sequence[str]) -> list[int]:
    """Text matches by name. A number matches by value, as pandas reads `007` as 7."""
    codes = {}
    for text, is_text in {(str(cell).strip(), isinstance(cell, str)) for cell in cells}:
        if is_text or not NUMBER.fullmatch(text):
            key = name_key(re.sub(r"^(-?\d+)[.,]0+$", r"\1", text))  # as the importer reads it
            found = [c for c in categories if name_key(c) in (key, name_key(text))][:1]
        else:
            found = [c for c in categories if NUMBER.fullmatch(c) and Decimal(c) == Decimal(text)]
        if not found:
            known = ", ".join(categories[:30])
            raise InputError(f"'{name}' holds '{text}'. The logs had only: {known}.")
        if len(found) > 1:
            raise InputError(
                f"'{name}' holds the number {text}, which may be {' or '.join(found)}. Give it as "
                f"text, as pd.read_csv(…, dtype={{'{name}': str}}) does."
            )
        codes[text, is_text] = categories.index(found[0])
    return [codes[str(cell).strip(), isinstance(cell, str)] for cell in cells]
