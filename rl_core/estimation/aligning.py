"""Align logs with the policies that are to be estimated on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from ..base.alignment import Alignment, Conversion, SchemaMismatch, align
from ..base.episode import EpisodeTable
from ..base.schema import Part, Schema
from ..base.spaces import bounds, take


def align_logs(table: EpisodeTable, policy: Any, name: str) -> Alignment:
    """The logs also get the policy's action categories that they lack, after their own. A step
    that takes one is then out of distribution, like any other action that was never logged.
    """
    logs = table.schema or Schema.of(table.observation_space, table.action_space)
    alignment = align(logs, policy.schema, ("the dataset", name))
    for each in alignment.observation_parts:
        _check_codes(each, name)
    actions = {each.source.path: _with_all_categories(each) for each in alignment.action_parts}
    logs = replace(logs, actions=tuple(actions[part.path] for part in logs.actions))
    widened = align(logs, policy.schema, ("the dataset", name))
    return replace(widened, observation_parts=alignment.observation_parts)  # a mask has no more


def _with_all_categories(action: Conversion) -> Part:
    if action.codes is None:
        return action.source
    new = [text for i, text in enumerate(action.target.categories or ()) if i not in action.codes]
    categories = (*(action.source.categories or ()), *new)
    return replace(action.source, space=Discrete(len(categories)), categories=categories)


def _check_codes(observed: Conversion, name: str) -> None:
    """Categories with no names go by their number, so the policy needs an input for each."""
    ours, theirs = observed.source.space, observed.target.space
    ends = bounds(ours) if isinstance(ours, Discrete) and observed.codes is None else ()
    if not all(theirs.contains(int(end)) for end in ends):
        part = observed.target.name
        raise SchemaMismatch(f"'{part}' is {ours} in the dataset, and {theirs} in {name}.")


def unknown_rows(table: EpisodeTable, alignments: Sequence[Alignment]) -> tuple[np.ndarray, str]:
    """The observations that hold a category which one of the policies lacks, and those in words."""
    unknown, words = np.zeros(table.observation_offsets[-1], bool), []
    for alignment in alignments:
        if categories := replace(alignment, action_parts=()).unknown_categories():
            unknown |= ~alignment.known_rows(take(table.observations, np.arange(len(unknown))))
            words += [f"'{name}' is {' or '.join(new[:10])}" for name, new in categories.items()]
    return unknown, ", or ".join(dict.fromkeys(words))
