"""SQL that turns a column's cells into numbers. A cell that cannot be read becomes NULL."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ....rl_core.base.errors import InputError
from ..import_options import option
from ..reading.source import Request
from .columns import Column, as_matrix, row_of
from .files import Table
from .shards import literal

SAMPLE_ROWS, SAMPLE_CELLS = 20_000, 400_000  # a column's kind is inferred from its first cells
MAX_CATEGORIES = 1000
MISSING = "('', 'na', 'n/a', '#n/a', 'nan', '-nan', 'null', '<na>', 'nat', '-', '?')"
SPACES = " \xa0\u202f"  # which may divide thousands
NUMBER = rf"[-+−]?(\d[\d.,'{SPACES}]*|[.,]\d+)([eE][-+]?\d+)?"
QUANTITY = rf"[<>≤≥=~$€£¥ (+-]*{NUMBER} ?([^\d\s.,:_-]\S{{0,9}})?"  # 1.2%, <0.1, $5, 3 m/s
MAX_QUANTITIES = 8  # a few, such as doses, serve well as categories
# Beside one of these, NA is North America or Namibia.
REGION = "[A-Z]{2}|APAC|EMEA|LATAM"
NO_REGIONS = "('NA', 'ON', 'NO', 'OK', 'UP', 'GO')"
DIGIT_DATES = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
DAY_FIRST, MONTH_FIRST = ("%d/%m/", "%d-%m-"), ("%m/%d/", "%m-%d-")
EITHER_WAY = ("%d.%m.", "%d %b ", "%d-%b-", "%d %B ", "%b %d, ", "%b %d ", "%B %d, ", "%B %d ")
CLOCKS = (" %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "")
KINDS = {  # SQL for whether the text `t` is of each
    "dates": r"regexp_matches(t, '\d[-/.]\w+[-/.]\d+( |T|$)|\d:\d\d') "
    r"AND NOT regexp_matches(t, '^\d{1,3}(\.\d{3})+$')",
    "numbers": f"regexp_full_match(t, {literal(NUMBER)}) OR lower(t) IN ('true', 'false')",
    "lists": "t LIKE '[%]'",
}

Kind = Literal["numbers", "lists", "text", "dates", "other"]


def _text(cell: str) -> str:
    return f"CASE WHEN lower(trim({cell})) NOT IN {MISSING} THEN trim({cell}) END"


class Reader:
    def __init__(self, table: Table, request: Request) -> None:
        self._table, self._options, self._warn = table, request.options, request.warn
        self._with_commas: list[int] = []  # the shards whose decimal mark is a comma
        self._kinds: dict[str, Kind] = {}  # of the text columns, by their names in SQL
        table.sql.execute("CREATE TABLE samples (name TEXT, shard INT, t TEXT)")
        texts = [name for name in table.names if self._is_text(name)]
        rows = min(SAMPLE_ROWS, SAMPLE_CELLS // (len(texts) or 1)) // len(table.shards) + 1
        complete = all(shard.rows <= rows for shard in table.shards)
        self._sample(texts, f"line <= {rows}", fewest=1 if complete else 20)

    def text(self, name: str) -> str:
        return _text(f"{self._table.column(name)}::VARCHAR")

    def unit(self, name: str, forced: bool) -> Column:
        """One file may hold the unit 3 as 3.0."""
        label = self._label(name, forced)
        return replace(label, text=rf"regexp_replace({label.text}, '^(-?\d+)[.,]0$', '\1')")

    def _label(self, name: str, forced: bool) -> Column:
        """Without the zeros that pad it, and with its accents written in one way."""
        text, cell = self.text(name), f"trim({self._table.column(name)})"
        if self._is_text(name) and self.kind(name) == "text":
            has_na, has_regions = self._table.one(
                f"SELECT bool_or(t = 'NA'), bool_or(regexp_full_match(t, '{REGION}') "
                f"AND t NOT IN {NO_REGIONS}) FROM (SELECT DISTINCT {cell} AS t FROM cells)"
            )
            if has_na and (forced or has_regions):
                self._warn(f"NA in '{name}' is taken as a name, and not as a missing value.")
                text = f"if({cell} = 'NA', 'NA', {text})"
        advice = f" If NA is a name here, add the column to {option('category_keys')}."
        return Column(name, f"nfc_normalize(replace({text}, chr(0), ''))", "", advice=advice)

    def kind(self, name: str) -> Kind:
        stored = self._table.types[name]
        if re.fullmatch(r"(\w*INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN)(\[\d*\])?", stored):
            return "lists" if "[" in stored else "numbers"
        if stored.startswith(("TIME", "DATE")):
            return "dates"
        if not self._is_text(name):
            return "text" if stored == "UUID" else "other"
        if (column := self._table.column(name)) not in self._kinds:  # its first rows are empty
            self._sample([name], f"{self.text(name)} NOTNULL LIMIT {SAMPLE_ROWS}", fewest=1)
        return self._kinds.setdefault(column, "numbers")

    def first_rows(self, columns: Sequence[Column]) -> np.ndarray:  # [T, width]
        rows = self._table.sql.sql(f"SELECT {row_of(columns)} AS v FROM cells LIMIT 2000")
        return as_matrix(rows.to_arrow_table()["v"].combine_chunks())

    def settle_decimal_marks(self, names: Sequence[str]) -> None:
        """From these columns together, as 1,250 alone may be either a thousand or not.

        Files with different delimiters come from different programs, and each kind has its own.
        """
        texts = {
            self._table.column(name): name
            for name in names
            if self._is_text(name) and self.kind(name) == "numbers"
        }
        delimiters = [shard.delimiter for shard in self._table.shards]
        for delimiter in set(delimiters):
            shards = [i for i, other in enumerate(delimiters) if other == delimiter]
            typed = not delimiter and any(delimiters)  # numbers that were only cast to text
            if texts and not typed and self._decimal_mark(texts, shards, delimiter) == ",":
                self._with_commas += shards

    def _decimal_mark(self, names: dict[str, str], shards: list[int], delimiter: str) -> str:
        if self._options.decimal:
            return self._options.decimal
        shown: dict[str, str] = {}  # each mark that is surely decimal, and a cell that shows it
        possible: dict[str, str] = {}
        for mark, other in (".,", ",."):
            grouped = rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"
            decimal = rf"[-+−]?[\d\{other}'{SPACES}]*\{mark}\d+([eE].*)?"
            sure, unsure = self._table.one(
                f"SELECT min((t, name)) FILTER (NOT regexp_full_match(t, {literal(grouped)})), "
                f"min((t, name)) FROM samples WHERE regexp_full_match(t, {literal(decimal)}) "
                f"AND name IN (FROM unnest({list(names)})) AND shard IN (FROM unnest({shards}))"
            )
            for cells, cell in ((shown, sure), (possible, unsure)):
                if cell:
                    cells[mark] = f"{cell[0]} in '{names[cell[1]]}'"
        if len(shown) == 1:
            return next(iter(shown))
        if not shown and ("," not in possible or delimiter == ";"):
            return "," if set(possible) == {","} else "."
        examples = " and ".join((shown or possible).values())
        raise InputError(
            f"Its decimal mark cannot be inferred from {examples}. Set {option('decimal')}."
        )

    def numbers(self, name: str) -> Column:
        column, kind = self._table.column(name), self.kind(name)
        if kind == "lists":
            # As JSON, Python or NumPy writes them.
            words = f"replace(replace(lower({column}), 'true', '1'), 'false', '0')"
            split = rf"regexp_extract_all({words}, '[^\s,\[\]]+')"
            value = f"TRY_CAST({split if self._is_text(name) else column} AS DOUBLE[])"
            first = f"SELECT len({value}) AS n FROM cells WHERE n > 0 LIMIT {SAMPLE_ROWS}"
            length = self._table.one(f"SELECT mode(n) FROM ({first})")[0] or 1
            whole = f"CASE WHEN len({value}) = {length} THEN {value} END"
            return Column(name, self.text(name), whole, span=range(length))
        if kind != "numbers":
            held = self._table.types[name] if kind == "other" else kind
            raise InputError(f"'{name}' holds {held}, where numbers are needed.")
        if not self._is_text(name):
            return Column(name, self.text(name), "x", x=f"{column}::DOUBLE")
        value = _number("," if self._with_commas else ".")
        if 0 < len(self._with_commas) < len(self._table.shards):
            value = f"CASE WHEN shard IN {self._with_commas} THEN {value} ELSE {_number('.')} END"
        return Column(name, self.text(name), value, x=column)

    def categories(self, names: Sequence[str], forced: bool) -> list[Column]:
        """One list for all these columns. Letter case is ignored, and 3.0 is 3."""
        labels = [self._label(name, forced) for name in names]
        texts = [rf"regexp_replace({label.text}, '^(-?\d+)[.,]0+$', '\1')" for label in labels]
        cells = " UNION ALL ".join(f"SELECT {text} AS t FROM cells" for text in texts)
        found = self._table.sql.execute(
            f"SELECT min(t), lower(t) AS key FROM ({cells}) WHERE t NOTNULL GROUP BY key "
            f"ORDER BY TRY_CAST(key AS DOUBLE), key LIMIT {MAX_CATEGORIES + 1}"
        ).fetchall()
        amounts = [text for text, _ in found if re.fullmatch(QUANTITY, text)]
        if not forced and len(amounts) > max(MAX_QUANTITIES, len(found) / 2):
            example = min(amounts, key=lambda text: bool(re.fullmatch(NUMBER, text)))
            raise InputError(
                f"'{names[0]}' holds numbers with a unit or a limit, such as '{example}'. Write "
                f"them as plain numbers, or add it to {option('category_keys')} if they are names."
            )
        if not 0 < len(found) <= MAX_CATEGORIES:
            raise InputError(
                f"'{names[0]}' has {f'over {MAX_CATEGORIES:,}' if found else 'no'} different "
                f"values, so it cannot be a category. Leave it out of {option('observation_keys')}."
            )
        keys = f"[{', '.join(literal(key) for _, key in found)}]"
        categories = tuple(text for text, _ in found)
        codes = [f"(list_position({keys}, lower({text})) - 1)::DOUBLE" for text in texts]
        return [
            replace(label, text=text, value=code, categories=categories)
            for label, text, code in zip(labels, texts, codes, strict=True)
        ]

    def flag(self, name: str) -> Column:
        cell, number = self.text(name), f"TRY_CAST(replace({self.text(name)}, ',', '.') AS DOUBLE)"
        word = f"TRY_CAST({cell} AS BOOLEAN)::DOUBLE"
        return Column(name, cell, f"CASE WHEN {number} IN (0, 1) THEN {number} ELSE {word} END")

    def time(self, names: Sequence[str]) -> Column:
        """In seconds, for dates."""
        spelling, name = self._options.date_format, " and ".join(names)
        if len(names) == 1 and self.kind(names[0]) == "numbers" and not spelling:
            return self._digit_dates(names[0]) or self.numbers(names[0])
        text = " || ' ' || ".join(f"({self.text(name)})" for name in names)
        if spelling:
            value = f"epoch(try_strptime({text}, {literal(spelling)}))"
            if typed := [i for i, shard in enumerate(self._table.shards) if not shard.delimiter]:
                stored = f"CASE WHEN shard IN {typed} THEN TRY_CAST({text} AS TIMESTAMPTZ) END"
                value = f"coalesce({value}, epoch({stored}))"
            return Column(name, text, value)
        one_way, other_way = (_seconds(text, starts) for starts in (DAY_FIRST, MONTH_FIRST))
        either = f"regexp_matches({text}, '^\\d\\d?[-/]\\d\\d?[-/]')"
        first, second, differences, example, others = self._table.one(
            f"SELECT count(a), count(b), max(a - b) - min(a - b), min(t) FILTER (a != b), "
            f"EXISTS (FROM cells WHERE NOT {either}) FROM "
            f"(SELECT {text} AS t, {one_way} AS a, {other_way} AS b FROM cells WHERE {either})"
        )
        # A shift of all times alike changes nothing.
        if first == second and example and (differences or others):
            raise InputError(
                f"'{name}' holds {example}, which may have its day or its month first. Set "
                f"{option('date_format')}, such as '%d/%m/%Y %H:%M'."
            )
        advice = f" If it is a date, set {option('date_format')}."
        return Column(name, text, one_way if first >= second else other_way, advice=advice)

    def _digit_dates(self, name: str) -> Column | None:
        """As a number, 20260331 is 70 short of the next day."""
        text = rf"regexp_replace({self.text(name)}, '[.,]0$', '')"
        first = "".join(self._table.one(f"SELECT {text} AS t FROM cells WHERE t NOTNULL LIMIT 1"))
        if not (first.startswith(("19", "20")) and (spelling := DIGIT_DATES.get(len(first)))):
            return None
        value = f"if(len({text}) = {len(first)}, epoch(try_strptime({text}, '{spelling}')), NULL)"
        if not self._table.one(f"SELECT count({value}) = count({text}) FROM cells")[0]:
            return None
        self._warn(f"'{name}' is taken to hold dates, written as {spelling}.")
        return Column(name, text, value)

    def _is_text(self, name: str) -> bool:
        return self._table.types[name] == "VARCHAR"

    def _sample(self, names: Sequence[str], where: str, fewest: int) -> None:
        """Add these rows' cells to `samples`, and tell the kinds of columns that have enough."""
        columns = [self._table.column(name) for name in names]
        # Most, not all: a few words among numbers are faults of a sensor, and no categories.
        cases = (f"WHEN avg(({test})::INT) > 0.5 THEN '{kind}'" for kind, test in KINDS.items())
        kinds = self._table.sql.execute(f"""
            INSERT INTO samples SELECT name, shard, {_text("cell")} AS t FROM (
                SELECT unnest({columns}::TEXT[]) AS name, shard,
                    unnest([{", ".join(columns)}]::TEXT[]) AS cell
                FROM cells WHERE {where}
            ) WHERE t NOTNULL;
            SELECT name, CASE {" ".join(cases)} ELSE 'text' END FROM samples
            WHERE name IN (FROM unnest({columns}::TEXT[])) GROUP BY name HAVING count(*) >= {fewest}
        """)
        self._kinds.update(kinds.fetchall())


def _number(mark: str) -> str:
    """SQL for the text `x` as a number with this decimal mark."""
    other = "," if mark == "." else "."
    grouped = literal(rf"\s*[-+−]?[1-9]\d{{0,2}}([{other}'{SPACES}]\d{{3}})+(\{mark}\d*)?\s*")
    plain = f"translate(x, {literal(mark + '−' + other + chr(39) + SPACES)}, '.-')"
    # The other mark, spaces and apostrophes may only divide thousands.
    ungrouped = f"NOT regexp_matches(trim(x), '[{other}''{SPACES}]')"
    spelled = f"CASE WHEN {ungrouped} OR regexp_full_match(x, {grouped}) THEN {plain} END"
    ways = f"TRY_CAST({spelled} AS DOUBLE), TRY_CAST(trim(x) AS BOOLEAN)::DOUBLE"
    quick = "TRY_CAST(x AS DOUBLE), " if mark == "." else ""
    return f"coalesce({quick}{ways})"


def _seconds(text: str, starts: Sequence[str]) -> str:
    days = itertools.product((*starts, *EITHER_WAY), ("%y", "%Y"), CLOCKS)
    formats = ", ".join(literal("".join(parts)) for parts in days)
    iso = rf"CASE WHEN regexp_matches({text}, '^\d{{4}}') THEN TRY_CAST({text} AS TIMESTAMPTZ) END"
    clock = rf"CASE WHEN regexp_matches({text}, '^\d+:') THEN TRY_CAST({text} AS INTERVAL) END"
    return f"coalesce(epoch({iso}), epoch({clock}), epoch(try_strptime({text}, [{formats}])))"
