"""The one description of a result, and its renderers: the terminal, Markdown and HTML.

All its text is plain, whatever the user typed. Each renderer escapes it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import pairwise

from ...artifacts.tracking.text import markdown_text
from .tables import TEXT_COLUMNS, Row, print_table, tabulate

# The address of `models:/NAME/VERSION`, `runs:/MLFLOW_RUN_ID` or `datasets:/STAGE_KEY`, if any.
Addresses = Callable[[str], str | None]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str]  # headings
    folded_under: str = ""  # in HTML

    @classmethod
    def of(cls, rows: Sequence[Row], folded_under: str = "") -> "Table":
        headings, cells = tabulate(rows)
        return cls(headings, cells, set(headings) - TEXT_COLUMNS, folded_under)


@dataclass(frozen=True)
class Command:
    line: str


@dataclass(frozen=True)
class Links:
    title: str
    targets: dict[str, str]  # by their words


Block = str | Heading | Table | Command | Links  # a string is a note


@dataclass(frozen=True)
class Description:
    headline: str  # the gist, for where there is room for one line only
    blocks: Sequence[Block]
    # For a page to offer: each one's policy and score, by its URI. The best comes first.
    models: Mapping[str, str] = field(default_factory=dict[str, str])
    best: str | None = None  # of these, if all can be ranked together


def print_description(description: Description, address: Addresses = lambda _: None) -> None:
    """Notes and commands go on with the paragraph of the text before them."""
    shown = [b for b in description.blocks if not isinstance(b, Links) or _urls(b, address)]
    for before, block in pairwise([None, *shown]):
        goes_on = isinstance(block, str | Command) and isinstance(before, str | Command | Heading)
        if before and not goes_on:
            print()
        match block:
            case str(text) | Heading(text):
                print(text)
            case Command(line):
                print(f"  {line}")
            case Table(headings, rows, numeric):
                print_table(headings, rows, numeric)
            case Links(title):
                urls = _urls(block, address).items()
                print(f"{title}:", *(f"  {words}: {url}" for words, url in urls), sep="\n")


def as_markdown(blocks: Iterable[Block], address: Addresses = lambda _: None) -> str:
    def cell(text: str) -> str:
        url = address(text) if text.startswith("models:/") else None
        return f"[{markdown_text(text)}]({url})" if url else markdown_text(text)

    paragraphs = []
    for block in blocks:
        match block:
            case str(text):
                paragraphs.append(markdown_text(text))
            case Heading(text):
                paragraphs.append(f"### {markdown_text(text)}")
            case Command(line):  # indented, so that no backticks can end it
                paragraphs.append("\n".join(f"    {part}" for part in line.splitlines()))
            case Table(headings, rows, numeric):
                sides = ["--:" if name in numeric else "---" for name in headings]
                lines = [map(markdown_text, headings), sides, *(map(cell, row) for row in rows)]
                paragraphs.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
            case Links(title) if urls := _urls(block, address):
                links = (f"[{markdown_text(words)}]({url})" for words, url in urls.items())
                paragraphs.append(f"**{markdown_text(title)}:** {' · '.join(links)}")
    return "\n\n".join(paragraphs)


def as_html(blocks: Iterable[Block]) -> str:
    """Without links, as a page that is kept would outlive the servers' addresses."""
    parts = []
    for block in blocks:
        match block:
            case str(text):
                parts.append(f"<p>{escape(text)}</p>")
            case Heading(text):
                parts.append(f"<h3>{escape(text)}</h3>")
            case Command(line):
                parts.append(f"<pre>{escape(line)}</pre>")
            case Table(folded_under=""):
                parts.append(_html_table(block))
            case Table(folded_under=words):
                summary = f"<summary>{escape(words)}</summary>"
                parts.append(f"<details>{summary}{_html_table(block)}</details>")
    return "\n".join(parts)


def _html_table(table: Table) -> str:
    def cell(tag: str, heading: str, text: str) -> str:
        kind = "number" if heading in table.numeric else "long" if len(text) > 24 else ""
        return f'<{tag} data-heading="{escape(heading)}" class="{kind}">{escape(text)}</{tag}>'

    def row(tag: str, texts: Sequence[str]) -> str:
        cells = (cell(tag, *pair) for pair in zip(table.headings, texts, strict=True))
        return f"<tr>{' '.join(cells)}</tr>"

    head, body = row("th", table.headings), "\n".join(row("td", texts) for texts in table.rows)
    kind = "wide" if len(table.headings) > 3 else ""
    return f'<div class="scroll"><table class="{kind}"><thead>{head}</thead>{body}</table></div>'


def _urls(links: Links, address: Addresses) -> dict[str, str]:
    return {words: url for words, target in links.targets.items() if (url := address(target))}
