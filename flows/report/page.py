"""The report's HTML. Everything put into it is escaped, and it may load and run nothing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import jinja2


@dataclass(frozen=True)
class Picture:
    uri: str
    caption: str
    kind: Literal["chart", "wide", "film"] = "chart"
    narrow_uri: str = ""  # the same, drawn for a phone


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: list[str] = field(default_factory=list)
    folded_under: str = ""


@dataclass(frozen=True)
class Code:
    code: str


Part = str | Picture | Table | Code


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part]


def render(name: str, subtitle: str, sections: list[Section]) -> str:
    template = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    pages = jinja2.Environment(autoescape=True, trim_blocks=True)
    return (
        pages.from_string(template).render(name=name, subtitle=subtitle, sections=sections).lstrip()
    )
