"""A schema's parts as named columns, so that a model takes and gives a table's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np

from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part, name_key
from ...rl_core.base.spaces import Tree, TreePath, leaf_at

ELEMENT = re.compile(r"(.+)\[(\d+)\]")  # of a column that holds lists
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def has_names(parts: Sequence[Part]) -> bool:
    return any(part.names or part.categories for part in parts)


def task_column(parts: Sequence[Part]) -> str:
    """The name of the column that holds the sentence."""
    taken = {name_key(name) for part in parts for name in (part.name, *(part.names or ()))}
    return "prompt" if "task" in taken else "task"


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
            if lists and ELEMENT.fullmatch(name):
                name = _column_of(name)
                cells = np.column_stack([columns[name], cells] if name in columns else [cells])
            columns[name] = cells
    return columns


def from_columns(
    parts: Sequence[Part], columns: Mapping[str, Any], strict: bool
) -> dict[TreePath, Any]:
    """A batch for each part. Columns that none of them needs are refused only if `strict`."""
    wanted = [name for part, names in _names(parts) for name in names or [part.name]]
    advice = f"This policy takes: {', '.join(dict.fromkeys(map(_column_of, wanted)))}."
    # Letter case is ignored. But beside a wanted `t`, `T` is another column.
    by_key = {name_key(name): name for name in columns.keys() - set(wanted)}
    unused = dict(columns)

    def find(name: str) -> str | None:
        return name if name in columns else by_key.get(name_key(name))

    def cells(name: str) -> list[Any]:
        if (column := find(name)) is None:
            raise InputError(f"The column '{name}' is missing. {advice}")
        unused.pop(column, None)
        return _cells(name, columns[column])

    @cache
    def lists(name: str) -> np.ndarray:  # [B, length]
        return np.array([_flat(cell) for cell in cells(name)])

    def numbers(name: str) -> np.ndarray:  # [B]
        try:
            if (element := ELEMENT.fullmatch(name)) and not find(name):
                return lists(element[1])[:, int(element[2])]
            return np.fromiter(cells(name), np.float64)
        except (TypeError, ValueError, IndexError):
            raise InputError(f"'{name}' must hold a number in each row.") from None

    batches = {}
    for part, names in _names(parts):
        if names and find(part.name) and not (find(names[0]) or find(_column_of(names[0]))):
            names = []  # it is given whole
        if part.categories:
            (name,) = names or [part.name]
            batches[part.path] = _codes(name, cells(name), part.categories)
        elif names:
            values = [numbers(name) for name in names]
            if len(sizes := set(map(len, values))) > 1:
                raise InputError(f"The columns differ in length: {sorted(sizes)}.")
            batches[part.path] = np.column_stack(values).reshape(-1, *part.shape)
        else:
            batches[part.path] = cells(part.name)
    if strict and unused:
        raise InputError(f"The column '{next(iter(unused))}' is unknown. {advice}")
    return batches


def _column_of(name: str) -> str:
    return element[1] if (element := ELEMENT.fullmatch(name)) else name


def _cells(name: str, values: Any) -> list[Any]:
    """As Python's own values. MLflow's server makes an array of each, even of a lone one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    cells = values if isinstance(values, list | tuple) else [values]
    cells = [cell.item() if getattr(cell, "ndim", None) == 0 else cell for cell in cells]
    for row, cell in enumerate(cells):
        if cell is None or (isinstance(cell, float) and np.isnan(cell)):
            raise InputError(f"'{name}' has no value in row {row}.")
    return cells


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
