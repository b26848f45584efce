"""The schema of a file from a release that stored none.

One that was made from a table has a `legend`: for the observations and for the actions, a list of
columns. Each has its `name` and `part`, and its `categories`, or for a list the `span` taken of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Discrete

from ...rl_core.base.errors import InputError
from ...rl_core.base.schema import Part, Schema


def implied_schema(
    observation_space: Space, action_space: Space, legend: Mapping[str, Any] | None
) -> Schema:
    schema = Schema.of(observation_space, action_space)
    if not legend:
        return schema
    return Schema(
        tuple(_named(part, legend["observations"]) for part in schema.observations),
        tuple(_named(part, legend["actions"]) for part in schema.actions),
    )


def _named(part: Part, entries: Sequence[Mapping[str, Any]]) -> Part:
    names, categories = [], None
    for entry in entries:
        if part.path not in ((), (entry["part"],)):
            continue
        if "span" in entry:
            names += [f"{entry['name']}[{i}]" for i in range(*entry["span"])]
        else:
            names.append(entry["name"])
        if "categories" in entry and isinstance(part.space, Discrete):
            # An env may have more than the table showed.
            unnamed = range(len(entry["categories"]), int(part.space.n))
            categories = (*entry["categories"], *(f"#{code}" for code in unnamed))
    try:
        return replace(part, names=tuple(names), categories=categories)
    except InputError:  # a column that was taken twice names no one element
        return part
