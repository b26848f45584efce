"""Columns that say which actions were allowed. They become the part MASK_KEY, as an env's do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from ....rl_core.base.actions import option_counts
from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import MASK_KEY
from ..import_options import option
from ..reading.features import Feature
from .cells import Reader
from .columns import Column, by_element
from .names import without_next, words

# A name's words, and then for one column of several, the action that it is of.
NAME = (
    r"((?:\w+ )?(?:actions? ?)?(?:masks?|legal|valid|avail|available|allowed|can)"
    r"(?: ?(?:actions?|moves))?(?: mask)?) ?(.*)"
)


def read_mask(reader: Reader, name: str) -> Column:
    return reader.numbers(name) if reader.kind(name) == "lists" else reader.flag(name)


def find_mask(names: Sequence[str], actions: Sequence[Column], reader: Reader) -> list[Feature]:
    """Columns named as a mask, in the order of the actions. Under a name that may mean something
    else, such as `valid`, they must be flags that allow the logged actions."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if (match := re.fullmatch(NAME, words(name))) and without_next(name) is None:
            families[match[1]][match[2]] = name
    categories = [words(text) for text in actions[0].categories or ()]
    for stem, columns in sorted(families.items(), key=lambda item: "mask" not in item[0]):
        sure = re.search(r"actions? ?masks?$|(legal|valid|avail\w*|allowed) ?actions$", stem)
        is_named = bool(categories) and set(categories) <= set(columns)
        if not (sure or is_named or all(re.fullmatch(r"\d*", action) for action in columns)):
            continue
        found = [columns[action] for action in (categories if is_named else columns)]
        logged = reader.first_rows(actions)
        flags = reader.first_rows([read_mask(reader, name) for name in found])
        if (logged % 1 > 0).any():  # the actions are not discrete
            continue
        if sure and (flags > 1).any():
            raise InputError(
                f"'{found[0]}' is named as an action mask, which holds 0 or 1 for each action. "
                "Write it so, or rename it."
            )
        if flags.shape[1] > 1 and (sure or _allows(flags, logged)):
            return [Feature(name, MASK_KEY) for name in found]
    return []


def _allows(flags: np.ndarray, logged: np.ndarray) -> bool:  # [T, actions], [T, 1]
    known = ~np.isnan(flags).any(axis=1) & ~np.isnan(logged).any(axis=1)
    flags, actions = flags[known], logged[known, 0].astype(int)
    if logged.shape[1] > 1 or not len(actions) or not np.isin(flags, (0, 1)).all():
        return False
    places = (actions - start for start in (0, 1))
    return any(
        0 <= at.min() <= at.max() < flags.shape[1] and flags[np.arange(len(at)), at].mean() > 0.98
        for at in places
    )


def in_action_order(masks: Sequence[Feature], action: Column) -> list[Feature]:
    """Text actions are numbered by the alphabet, so their masks must be matched by name."""
    masks, categories = list(masks), list(action.categories or ())
    ends = [[m for m in masks if f" {words(m.key)}".endswith(f" {words(c)}")] for c in categories]
    if ends and all(ends):
        return [min(found, key=lambda m: len(m.key)) for found in ends]
    if not all(re.fullmatch(r"[-.\d]+", category) for category in categories):
        raise InputError(
            f"'{masks[0].key}' does not say which flag is of which '{action.name}'. Number the "
            f"actions, or give each a column such as `mask_{categories[0]}`."
        )
    return masks


def masked_space(
    space: Space, masks: Sequence[Column], logged: Iterable[np.ndarray] | None
) -> Space:
    """A mask shows actions that were never logged. Give `logged` if the actions are numbers."""
    size, first = len(by_element(masks)), masks[0].name
    if isinstance(space, Discrete) and logged:
        low, high = min(int(block.min()) for block in logged), int(space.start + space.n - 1)
        from_one = low >= 1 and (high == size or re.search(r"\D0*1\W*$", first))  # as `mask_1` is
        start = min(low, 1 if from_one else 0)
        space = Discrete(max(size, high - start + 1), start=start)
    if sum(option_counts(space)) != size:
        raise InputError(
            f"The mask '{first}' has {size} flags, which is not one for each option of the "
            f"actions, {space}. Give the env, or if the actions are labels, set "
            f"{option('category_keys')}."
        )
    return space
