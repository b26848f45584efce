"""SQL that turns a column's cells into numbers. A cell that cannot be read becomes NULL."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ....rl_core.base.errors import InputError
from ..import_options import ImportOptions, option
from .files import Table, literal

SAMPLE_ROWS = 20_000  # a column's kind is told from its first cells
MAX_CATEGORIES = 1000
MISSING = "('', 'na', 'n/a', '#n/a', 'nan', '-nan', 'null', '<na>', 'nat', '-', '?')"
NUMBER = r"[-+−]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?"
DAY_FIRST, MONTH_FIRST = ("%d/%m/", "%d-%m-"), ("%m/%d/", "%m-%d-")
EITHER_WAY = ("%d.%m.", "%d %b ", "%d-%b-", "%d %B ", "%b %d, ", "%b %d ", "%B %d, ", "%B %d ")
CLOCKS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "")

Kind = Literal["numbers", "lists", "text", "dates", "other"]


@dataclass(frozen=True)
class Cells:
    """How to read one column, or a date and a time of day."""

    name: str
    text: str  # SQL for the cell as it stands, NULL where it is missing
    value: str  # SQL for a DOUBLE, or a list of them
    length: int = 0  # of each list


class Reader:
    def __init__(self, table: Table, options: ImportOptions) -> None:
        self._table, self._options = table, options
        self._mark = "."
        self._kinds: dict[str, Kind] = {}

    def text(self, name: str) -> str:
        cell = f"trim({self._table.column(name)}::VARCHAR)"
        return f"CASE WHEN lower({cell}) NOT IN {MISSING} THEN {cell} END"

    def kind(self, name: str) -> Kind:
        if name not in self._kinds:
            self._kinds[name] = self._kind(name)
        return self._kinds[name]

    def settle_decimal_mark(self, names: Sequence[str]) -> None:
        """From these columns together, as 1,250 alone may be either a thousand or not."""
        shown: dict[str, str] = {}  # each mark that is surely decimal, and a cell that shows it
        possible: dict[str, str] = {}
        for name in names:
            if self._is_text(name) and self.kind(name) == "numbers":
                for mark, other in (".,", ",."):
                    grouped = rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"
                    decimal = rf"[-+−]?[\d\{other}' ]*\{mark}\d+([eE].*)?"
                    sure, unsure = self._table.one(
                        f"SELECT min(t) FILTER (NOT regexp_full_match(t, {literal(grouped)})), "
                        f"min(t) FROM {self._sample(name)} "
                        f"WHERE regexp_full_match(t, {literal(decimal)})"
                    )
                    shown |= {mark: f"{sure} in '{name}'"} if sure else {}
                    possible |= {mark: f"{unsure} in '{name}'"} if unsure else {}
        if self._options.decimal or len(shown) == 1:
            self._mark = self._options.decimal or next(iter(shown))
        elif not shown and ("," not in possible or self._table.delimiter == ";"):
            self._mark = "," if set(possible) == {","} else "."
        else:
            examples = " and ".join((shown or possible).values())
            raise InputError(
                f"Its decimal mark cannot be told from {examples}. Set {option('decimal')}."
            )

    def numbers(self, name: str) -> Cells:
        column, kind = self._table.column(name), self.kind(name)
        if kind == "lists":
            spaced = rf"regexp_replace({column}, '([\d.])\s+([-\d])', '\1,\2', 'g')"  # NumPy's
            value = f"TRY_CAST({spaced if self._is_text(name) else column} AS DOUBLE[])"
            first = f"SELECT len({value}) AS n FROM cells WHERE n > 0 LIMIT {SAMPLE_ROWS}"
            length = self._table.one(f"SELECT mode(n) FROM ({first})")[0] or 1
            whole = f"CASE WHEN len({value}) = {length} THEN {value} END"
            return Cells(name, self.text(name), whole, length)
        if kind != "numbers":
            held = self._table.types[name] if kind == "other" else kind
            raise InputError(f"'{name}' holds {held}, where numbers are needed.")
        if not self._is_text(name):
            return Cells(name, self.text(name), f"{column}::DOUBLE")
        mark, other = ".," if self._mark == "." else ",."
        grouped = literal(rf"\s*[-+−]?[1-9]\d{{0,2}}([{other}' ]\d{{3}})+(\{mark}\d*)?\s*")
        plain = f"translate({column}, {literal(mark + '−' + other + chr(39) + ' ')}, '.-')"
        # The other mark, spaces and apostrophes may only divide thousands.
        ungrouped = f"NOT regexp_matches(trim({column}), '[{other}'' ]')"
        spelled = (
            f"CASE WHEN {ungrouped} OR regexp_full_match({column}, {grouped}) THEN {plain} END"
        )
        ways = [f"TRY_CAST({column} AS DOUBLE)"] * (mark == ".")  # which is quicker
        ways += [f"TRY_CAST({spelled} AS DOUBLE)", f"TRY_CAST(trim({column}) AS BOOLEAN)::DOUBLE"]
        return Cells(name, self.text(name), f"coalesce({', '.join(ways)})")

    def categories(self, names: Sequence[str]) -> tuple[list[str], list[Cells]]:
        """One list for all these columns. Letter case is ignored, and 3.0 is 3."""
        texts = [rf"regexp_replace({self.text(n)}, '^(-?\d+)[.,]0+$', '\1')" for n in names]
        cells = " UNION ALL ".join(f"SELECT {text} AS t FROM cells" for text in texts)
        found = self._table.sql.execute(
            f"SELECT min(t), lower(t) AS key FROM ({cells}) WHERE t NOTNULL GROUP BY key "
            f"ORDER BY TRY_CAST(key AS DOUBLE), key LIMIT {MAX_CATEGORIES + 1}"
        ).fetchall()
        if not 0 < len(found) <= MAX_CATEGORIES:
            raise InputError(
                f"'{names[0]}' has {f'over {MAX_CATEGORIES:,}' if found else 'no'} different "
                f"values, so it cannot be a category. Leave it out of {option('observation_keys')}."
            )
        keys = f"[{', '.join(literal(key) for _, key in found)}]"
        codes = [f"(list_position({keys}, lower({text})) - 1)::DOUBLE" for text in texts]
        return [text for text, _ in found], list(map(Cells, names, texts, codes))

    def flag(self, name: str) -> Cells:
        cell, number = self.text(name), f"TRY_CAST(replace({self.text(name)}, ',', '.') AS DOUBLE)"
        word = f"TRY_CAST({cell} AS BOOLEAN)::DOUBLE"
        return Cells(name, cell, f"CASE WHEN {number} IN (0, 1) THEN {number} ELSE {word} END")

    def time(self, names: Sequence[str]) -> Cells:
        """In seconds, for dates."""
        spelling, name = self._options.date_format, " and ".join(names)
        if len(names) == 1 and self.kind(names[0]) == "numbers" and not spelling:
            return self.numbers(names[0])
        text = " || ' ' || ".join(f"({self.text(name)})" for name in names)
        if spelling:
            return Cells(name, text, f"epoch(try_strptime({text}, {literal(spelling)}))")
        one_way, other_way = (_seconds(text, starts) for starts in (DAY_FIRST, MONTH_FIRST))
        first, second, differences, example = self._table.one(
            f"SELECT count(a), count(b), max(a - b) - min(a - b), min(t) FILTER (a != b) FROM "
            f"(SELECT {text} AS t, {one_way} AS a, {other_way} AS b FROM cells "
            "WHERE regexp_matches(t, '^\\d\\d?[-/]\\d\\d?[-/]'))"
        )
        if first == second and differences:  # a shift of all times alike changes nothing
            raise InputError(
                f"'{name}' holds {example}, which may have its day or its month first. Set "
                f"{option('date_format')}, such as '%d/%m/%Y %H:%M'."
            )
        return Cells(name, text, one_way if first >= second else other_way)

    def _is_text(self, name: str) -> bool:
        return self._table.types[name] == "VARCHAR"

    def _sample(self, name: str) -> str:
        return f"(SELECT {self.text(name)} AS t FROM cells WHERE t NOTNULL LIMIT {SAMPLE_ROWS})"

    def _kind(self, name: str) -> Kind:
        stored = self._table.types[name]
        if re.fullmatch(r"(\w*INT\w*|FLOAT|DOUBLE|DECIMAL.*?|BOOLEAN)(\[\d*\])?", stored):
            return "other" if stored == "INTERVAL" else "lists" if "[" in stored else "numbers"
        if stored.startswith(("TIME", "DATE")):
            return "dates"
        if not (self._is_text(name) or stored.startswith(("ENUM", "UUID"))):
            return "other"
        dated = r"regexp_matches(t, '\d[-/.]\w+[-/.]\d+( |T|$)|\d:\d\d') "
        dated += r"AND NOT regexp_matches(t, '^\d{1,3}(\.\d{3})+$')"
        cells, dates, numbers, truths, lists = self._table.one(
            f"SELECT count(*), count(*) FILTER ({dated}), "
            f"count(*) FILTER (regexp_full_match(t, {literal(NUMBER)})), "
            "count(*) FILTER (lower(t) IN ('true', 'false')), "
            f"count(*) FILTER (t LIKE '[%]') FROM {self._sample(name)}"
        )
        # Most, not all: a few words among numbers are faults of a sensor, and no categories.
        counts: dict[Kind, int] = {"dates": dates, "numbers": numbers + truths, "lists": lists}
        kinds: list[Kind] = [kind for kind, count in counts.items() if count > cells / 2]
        return kinds[0] if kinds else "text" if cells else "numbers"


def _seconds(text: str, starts: Sequence[str]) -> str:
    days = itertools.product((*starts, *EITHER_WAY), ("%y", "%Y"), CLOCKS)
    formats = ", ".join(literal("".join(parts)) for parts in days)
    iso = rf"CASE WHEN regexp_matches({text}, '^\d{{4}}') THEN TRY_CAST({text} AS TIMESTAMPTZ) END"
    clock = rf"CASE WHEN regexp_matches({text}, '^\d+:') THEN TRY_CAST({text} AS INTERVAL) END"
    return f"coalesce(epoch({iso}), epoch({clock}), epoch(try_strptime({text}, [{formats}])))"
