"""Which of a table's columns hold the observation, the action, the reward and the rest."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import MASK_KEY
from ..import_options import option, split_keys
from ..reading.features import WHOLE, Feature, choose
from ..reading.source import Request
from .cells import Reader
from .columns import Column
from .files import FILE
from .leaks import leak_refusal, named_leaks
from .masks import find_mask, in_action_order, read_mask
from .names import EPISODE_ID, USUAL_NAMES, suggested_command, usual, without_next, words

NUMBERS = "numbers"  # the part of a Dict that holds all that is no category
ROW_NUMBER = r"__index_level_\d+__|Unnamed: \d+"  # as pandas saves it


@dataclass(frozen=True)
class Roles:
    observations: list[Column]  # the masks come last
    next_observations: list[Column]  # may lack the masks
    actions: list[Column]
    rewards: list[Column]
    terminated: list[Column]
    truncated: list[Column]
    time: list[Column]  # one, or none
    units: list[Column]  # only their text is used

    @property
    def masks(self) -> list[Column]:
        return [column for column in self.observations if column.is_mask]


def find_roles(path: Path, names: Sequence[str], reader: Reader, request: Request) -> Roles:
    options = request.options
    if not options.action_key:
        raise _no_action_key(path, names, reader, request)
    chosen = {role: _choose(names, getattr(options, role) or (), role) for role in USUAL_NAMES}
    forced = {feature.key for feature in _choose(names, options.category_keys, "category_keys")}
    if not chosen["episode_key"]:
        _add_boundaries(chosen, names, reader, request)
    observed = chosen.pop("observation_keys")
    keys = {role: [feature.key for feature in features] for role, features in chosen.items()}
    taken = {FILE}.union(*keys.values())
    free = [name for name in names if name not in taken]
    if not observed:
        usable = [name for name in free if reader.kind(name) not in ("dates", "other")]
        observed = [Feature(name) for name in usable if not re.fullmatch(ROW_NUMBER, name)]
    following = chosen["next_observation_keys"]
    if leaked := [f for f in observed if f in (*chosen["action_key"], *following)]:
        raise InputError(
            f"'{leaked[0].key}' is not known before the action, so it cannot be part of the "
            f"observation. Narrow {option('observation_keys')}."
        )
    observed_keys = [feature.key for feature in observed]
    if leaks := named_leaks(observed_keys, options.observation_keys or ()):
        raise leak_refusal(path, options, observed_keys, leaks)
    if not options.observation_keys:
        listed = textwrap.shorten(", ".join(observed_keys), 1000)
        request.warn(f"the observation is all the other columns: {listed}.")
    others = [key for role in keys if role != "episode_key" for key in keys[role]]
    reader.settle_decimal_marks(observed_keys + others)

    actions, _ = _read(reader, chosen["action_key"], (), forced)
    masks = _masks(observed, free, actions, reader, request)
    observed, following = _paired(observed, following, masks, names)
    columns, next_observations = _read(reader, [*observed, *masks], following, forced)
    columns[len(observed) :] = [replace(c, is_mask=True) for c in columns[len(observed) :]]
    if masks and all(column.part == NUMBERS or column.is_mask for column in columns):
        columns = [c if c.is_mask else replace(c, part=WHOLE) for c in columns]  # as an env's are
    rewards = [reader.numbers(key) for key in keys["reward_key"]]
    if lists := [column.name for column in rewards if len(column.elements) > 1]:
        raise InputError(f"'{lists[0]}' does not hold one number in each row, as a reward does.")
    return Roles(
        observations=columns,
        next_observations=next_observations,
        actions=actions,
        rewards=rewards,
        terminated=[reader.flag(key) for key in keys["terminated_key"]],
        truncated=[reader.flag(key) for key in keys["truncated_key"]],
        time=[reader.time(keys["time_key"])] if keys["time_key"] else [],
        units=[reader.unit(key, key in forced) for key in keys["episode_key"]],
    )


def _no_action_key(
    path: Path, names: Sequence[str], reader: Reader, request: Request
) -> InputError:
    taken = {FILE, *named_leaks(names, ()), *(n for r in USUAL_NAMES for n in usual(names, r))}
    rest = [n for n in names[:100] if n not in taken and reader.kind(n) in ("numbers", "text")]
    observed = [name for name in usual(names, "observation_keys") if without_next(name) is None]
    columns = textwrap.shorten(", ".join(f"{n} ({reader.kind(n)})" for n in names[:300]), 3000)
    return InputError(
        f"Say which columns hold what, with {option('action_key')} at least. It has: {columns}. "
        "Start from this, and check each role:\n"
        + suggested_command(path, request.options, observed or rest, names)
    )


def _choose(names: Sequence[str], specs: str | Sequence[str], role: str) -> list[Feature]:
    """The name of a struct gives its fields, each as a part of its own."""
    found = []
    for spec in [specs] if isinstance(specs, str) else specs:
        fields = {
            key: [Feature(n, n[len(key) + 1 :]) for n in names if n.startswith(f"{key}.")]
            for key in split_keys(spec)
            if key not in names
        }
        for key in split_keys(spec) if any(fields.values()) else [spec]:
            found += fields.get(key) or choose(names, key, role)
    return list(dict.fromkeys(found))


def _add_boundaries(
    chosen: dict[str, list[Feature]], names: Sequence[str], reader: Reader, request: Request
) -> None:
    """With no episode key, take the columns that plainly end episodes, lest those be joined."""
    taken = {feature.key for features in chosen.values() for feature in features}
    free = [name for name in names if name not in taken]
    found = {"episode_key": [n for n in free if re.fullmatch(EPISODE_ID, n, re.IGNORECASE)][:1]}
    for role in ("terminated_key", "truncated_key"):
        samples = {name: reader.first_rows([reader.flag(name)]) for name in usual(free, role)}
        found[role] = [name for name, flags in samples.items() if np.isnan(flags).mean() <= 0.5]
    for role, keys in found.items():
        if keys and not chosen[role]:
            chosen[role] = [Feature(key) for key in keys]
            request.warn(f"{option(role)} is taken to be {', '.join(keys)}.")


def _masks(
    observed: Sequence[Feature],
    free: Sequence[str],
    actions: Sequence[Column],
    reader: Reader,
    request: Request,
) -> list[Feature]:
    if not request.masked and (request.has_env or request.options.action_kind == "continuous"):
        return []
    masks = [feature for feature in observed if feature.name == MASK_KEY]
    if not masks and (masks := find_mask(free, actions, reader)):
        listed = ", ".join(mask.key for mask in masks)
        request.warn(f"its action mask is {listed}, so policies choose only what that allows.")
    return in_action_order(masks, actions[0]) if masks and len(actions) == 1 else masks


def _paired(
    observed: Sequence[Feature],
    following: Sequence[Feature],
    masks: Sequence[Feature],
    names: Sequence[str],
) -> tuple[list[Feature], list[Feature]]:
    """The observation without its masks, and the next one in the same order, with any masks."""
    masked = {(mask.key, mask.ranges) for mask in masks}
    rest = [feature for feature in observed if (feature.key, feature.ranges) not in masked]
    if not rest:
        raise InputError("It has no column left to be the observation.")
    if not following:
        return rest, []
    twins = {without_next(feature.key): feature for feature in following}
    if len(twins) == len(following) and all(words(feature.key) in twins for feature in rest):
        following = [twins[words(feature.key)] for feature in rest]
    elif len(following) != len(rest):
        raise InputError(
            f"next_observation_keys names {len(following)} columns, but the observation has "
            f"{len(rest)}, not counting any mask."
        )
    next_masks = [Feature(n) for mask in masks for n in names if without_next(n) == words(mask.key)]
    return rest, [*following, *(next_masks if len(next_masks) == len(masks) else ())]


def _read(
    reader: Reader, features: Sequence[Feature], twins: Sequence[Feature], forced: set[str]
) -> tuple[list[Column], list[Column]]:
    """How to read the features, and any twins of theirs in the next observation."""
    found = []
    for i, feature in enumerate(features):
        keys = [feature.key, *(twin.key for twin in twins[i : i + 1])]
        part = feature.name or NUMBERS
        if part == MASK_KEY:
            pair = [read_mask(reader, key) for key in keys]
        elif feature.key in forced or reader.kind(feature.key) == "text":
            part = feature.name or (f"{NUMBERS}_" if feature.key == NUMBERS else feature.key)
            pair = reader.categories(keys, feature.key in forced)
        else:
            pair = [reader.numbers(key) for key in keys]
        if pair[-1].span != pair[0].span:
            raise InputError(f"'{keys[-1]}' does not have the length of '{keys[0]}'.")
        if feature.ranges:
            whole = pair[0].span or range(0)
            span = whole[feature.slices((len(whole),))[0]]
            ends = f"[{span.start + 1}:{span.stop}]"
            pair = [replace(c, value=f"({c.value}){ends}", span=span) for c in pair]
        found.append([replace(column, part=part) for column in pair])
    columns = [pair[0] for pair in found]
    parts = [column.part for column in columns]
    if shared := [c.name for c in columns if c.categories and parts.count(c.part) > 1]:
        raise InputError(f"'{shared[0]}' is a category, so it needs a name of its own.")
    return columns, [pair[1] for pair in found[: len(twins)]]
