"""The report's HTML. Everything put into it is escaped, and it may load and run nothing."""

from dataclasses import dataclass, field
from typing import Any, Literal

import jinja2


@dataclass(frozen=True)
class Picture:
    uri: str
    caption: str
    kind: Literal["chart", "wide", "film"] = "chart"


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]
    numeric: list[str] = field(default_factory=list)
    folded_under: str = ""


Part = str | Picture | Table


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part]


TEMPLATE = """\
{% macro table(part) %}
<div class="scroll"><table>
<tr>{% for name in part.headings %}
<th{% if name in part.numeric %} class="number"{% endif %}>{{ name }}</th>{% endfor %}</tr>
{% for row in part.rows %}<tr>{% for cell in row %}
<td{% if part.headings[loop.index0] in part.numeric %} class="number"{% endif %}>{{ cell }}</td>
{% endfor %}</tr>{% endfor %}
</table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ name }} · demoflow</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff;
       max-width: 66rem; margin: 2rem auto; padding: 0 1.25rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; }
h2 { margin: 2.2rem 0 .6rem; padding-bottom: .2rem; border-bottom: 1px solid #d8dde3; }
p, figcaption, summary { color: #556070; overflow-wrap: anywhere; }
p { margin: .4rem 0; }
summary { cursor: pointer; margin: .6rem 0; }
.scroll { overflow-x: auto; margin: .8rem 0 1.2rem; }
table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem 1rem .25rem 0; text-align: left; white-space: nowrap; }
td:first-child { white-space: normal; }
th { border-bottom: 1px solid #8a929c; }
td { border-bottom: 1px solid #eceff2; }
.number { text-align: right; }
figure { display: inline-block; vertical-align: top; width: 20.6rem; max-width: 100%;
         margin: .6rem 1rem .6rem 0; }
figure.wide { display: block; width: auto; margin-right: 0; }
figure.film { width: 15rem; }
figure img { max-width: 100%; }
figure.film img { width: 100%; border: 1px solid #d8dde3; }
figcaption { font-size: 13px; }
</style>
</head>
<body>
<h1>{{ name }}</h1>
<p>{{ subtitle }}</p>
{% for section in sections if section.parts %}
<h2>{{ section.title }}</h2>
{% for part in section.parts %}
{% if part is string %}
<p>{{ part }}</p>
{% elif part.uri is defined %}
<figure class="{{ part.kind }}">
<img src="{{ part.uri }}" alt="{{ part.caption }}">
<figcaption>{{ part.caption }}</figcaption>
</figure>
{% elif part.folded_under %}
<details><summary>{{ part.folded_under }}</summary>{{ table(part) }}</details>
{% else %}
{{ table(part) }}
{% endif %}
{% endfor %}
{% endfor %}
</body>
</html>
"""


def render(**content: Any) -> str:
    pages = jinja2.Environment(autoescape=True, trim_blocks=True)
    return pages.from_string(TEMPLATE).render(**content).lstrip()
