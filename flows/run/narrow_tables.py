"""Split a table that is too wide for a run's page, where it would be drawn over the sidebar."""

import re
from collections.abc import Sequence

from ..terminal.description import Table

PAGE_WIDTH, PADDING = 80, 2.5  # in characters, in a window of 1280 px
KEYS = ("policy", "seed", "protocol", "dataset")  # with the first, they name a row
VERDICTS = ("model", "best model", "verdict")  # these belong in the first part


def narrow_tables(table: Table) -> list[Table]:
    """Each part has the columns that name a row."""
    if "against" in table.headings:  # two long names side by side leave no room for the figures
        rows = [[f"{first} against {second}", *rest] for first, second, *rest in table.rows]
        table = Table(["pair", *table.headings[2:]], rows, table.numeric)
    columns = range(len(table.headings))
    keys = [i for i in columns if i == 0 or table.headings[i] in KEYS]
    parts = [[*keys, *(i for i in columns[1:] if table.headings[i] in VERDICTS)]]
    groups: list[list[int]] = []  # a figure and its interval stay together
    for i in (i for i in columns if i not in parts[0]):
        if groups and table.headings[i].endswith("interval"):
            groups[-1].append(i)
        else:
            groups.append([i])
    for index, group in enumerate(groups):
        if index and _width(table, parts[-1] + group) > PAGE_WIDTH:
            parts.append(list(keys))
        parts[-1] += group
    return [_columns(table, sorted(part)) for part in parts]


def _width(table: Table, columns: Sequence[int]) -> float:
    """At its narrowest: a browser breaks a cell at a space or after a hyphen."""
    lines = [table.headings, *table.rows]
    words = ([w for line in lines for w in re.split(r" |(?<=\w-)", line[i])] for i in columns)
    return sum(max(map(len, column)) + PADDING for column in words)


def _columns(table: Table, columns: Sequence[int]) -> Table:
    rows = [[row[i] for i in columns] for row in table.rows]
    return Table([table.headings[i] for i in columns], rows, table.numeric)
