"""The report's HTML. Everything put into it is escaped, and it may load and run nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jinja2

from ..terminal.tables import TEXT_COLUMNS, Row, tabulate


@dataclass(frozen=True)
class Figure:
    uri: str
    caption: str
    kind: Literal["chart", "wide", "film"] = "chart"
    narrow_uri: str = ""  # the same, drawn for a phone


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: Collection[str] = ()
    folded_under: str = ""

    @classmethod
    def of(cls, rows: Sequence[Row], folded_under: str = "") -> "Table":
        headings, cells = tabulate(rows)
        return cls(headings, cells, set(headings) - TEXT_COLUMNS, folded_under)


@dataclass(frozen=True)
class Code:
    code: str


Part = str | Figure | Table | Code


def render(name: str, subtitle: str, sections: dict[str, list[Part]]) -> str:
    template = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    pages = jinja2.Environment(autoescape=True, trim_blocks=True)
    return (
        pages.from_string(template).render(name=name, subtitle=subtitle, sections=sections).lstrip()
    )
