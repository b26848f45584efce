"""Show a policy logs whose columns, or categories, are not numbered as its own were."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from ...artifacts.datasets.legend import Entry, Legend, assemble, category_text
from ...artifacts.interop.reading.fitting import fitted
from ...rl_core.base.policy import Envs
from ...rl_core.base.spaces import Tree


def mismatches(own: Legend | None, logs: Legend | None) -> Iterator[str]:
    """What keeps a policy with its `own` legend from acting in these logs, even by name."""
    if not (own and logs):
        if own or logs:
            yield "only one of the two learned from a table with named columns"
        return
    if _meaning(own["actions"]) != _meaning(logs["actions"]):
        yield f"it sets {_listed(own['actions'])}, and the logs set {_listed(logs['actions'])}"
    logged = {_key(entry): entry for entry in logs["observations"]}
    for entry in own["observations"]:
        name, known = entry["name"], _categories(entry)
        if (other := logged.get(_key(entry))) is None:
            yield f"it observes '{name}', which the logs do not"
        elif bool(known) != ("categories" in other):
            yield f"'{name}' holds categories for one, and numbers for the other"
        elif new := [text for text in _categories(other) if text not in known]:
            yield f"the logs' '{name}' holds {', '.join(new[:10])}, which it has never seen"


class ByName:
    """A policy that takes the logs' observations. There must be no `mismatches`."""

    def __init__(self, policy: Any, logs: Legend, observation_space: Space) -> None:
        self.policy, self.logged = policy, logs["observations"]
        self.observation_space, self.action_space = observation_space, policy.action_space
        self.reset, self.observe = policy.reset, policy.observe

    def act(self, observations: Tree, envs: Envs = None) -> Tree:
        columns = {_key(entry): (entry, cells) for entry, cells in self._columns(observations)}
        entries, values = self.policy.legend["observations"], []
        for entry in entries:
            logged, cells = columns[_key(entry)]
            if known := _categories(entry):
                cells = np.array([known.index(text) for text in _categories(logged)])[cells]
            # `assemble` takes a span from the whole list.
            before = [(0, 0), (entry.get("span", [0])[0], 0)]
            values.append(np.pad(cells, before) if "span" in entry else cells[:, 0])
        own = fitted(assemble(entries, values), self.policy.observation_space)
        return self.policy.act(own, envs)

    def _columns(self, observations: Tree) -> Iterator[tuple[Entry, np.ndarray]]:  # [B, width]
        used = dict.fromkeys((entry["part"] for entry in self.logged), 0)
        for entry in self.logged:
            name, (start, stop) = entry["part"], entry.get("span", (0, 1))
            part = np.asarray(
                observations[name] if isinstance(observations, dict) else observations
            )
            yield entry, part.reshape(len(part), -1)[:, used[name] : used[name] + stop - start]
            used[name] += stop - start


def _key(entry: Entry) -> tuple[object, ...]:
    return entry["name"].lower(), *entry.get("span", ())


def _categories(entry: Entry) -> list[str]:
    return [category_text(text).lower() for text in entry.get("categories", ())]


def _meaning(entries: Sequence[Entry]) -> list[object]:
    return [(_key(entry), _categories(entry)) for entry in entries]


def _listed(entries: Sequence[Entry]) -> str:
    return ", ".join(
        f"'{e['name']}'" + (f" ({', '.join(e['categories'][:10])})" if "categories" in e else "")
        for e in entries
    )
