"""The report's HTML. Everything put into it is escaped, and it may load and run nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jinja2

from ..terminal.description import Block, as_html


@dataclass(frozen=True)
class Figure:
    uri: str
    caption: str
    kind: Literal["chart", "wide", "film"] = "chart"
    narrow_uri: str = ""  # the same, drawn for a phone


Part = Block | Figure


def render(name: str, subtitle: str, sections: dict[str, list[Part]]) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(name=name, subtitle=subtitle, sections=sections, as_html=as_html)
