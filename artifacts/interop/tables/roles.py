"""Which of a table's columns hold the observation, the action, the reward and the rest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import MASK_KEY
from ..import_options import ImportOptions, option, split_keys
from ..reading.features import WHOLE, Feature, choose
from ..reading.source import Request
from .cells import Reader
from .columns import Column
from .files import FILE
from .leaks import named_leaks
from .masks import find_mask, in_action_order, read_mask
from .names import EPISODE_ID, USUAL_NAMES, command, usual, without_next, words

NUMBERS = "numbers"  # the part of a Dict that holds all that is no category
ROW_NUMBER = r"__index_level_\d+__|Unnamed: \d+"  # as pandas saves it


@dataclass(frozen=True)
class Roles:
    observations: list[Column]  # the masks come last
    following: list[Column]  # the next observation's, if the table has them; may lack the masks
    actions: list[Column]
    rewards: list[Column]
    terminated: list[Column]
    truncated: list[Column]
    time: list[Column]  # one, or none
    units: list[Column]  # only their text is used

    @property
    def masks(self) -> list[Column]:
        return [column for column in self.observations if column.is_mask]


def with_usual_names(names: Sequence[str], options: ImportOptions) -> ImportOptions:
    """Arrays in D4RL's names need no options."""
    if options.action_key or not {"observations", "actions"} <= set(names):
        return options
    known = {
        "observation_keys": "observations",
        "action_key": "actions",
        "reward_key": "rewards",
        "terminated_key": "terminals",
        "truncated_key": "timeouts",
    }
    if not options.observation_keys:
        known["next_observation_keys"] = "next_observations"
    given = options.model_dump(exclude_defaults=True)
    return options.model_copy(
        update={key: (name,) for key, name in known.items() if name in names and key not in given}
    )


def starting_command(path: Path, names: Sequence[str], reader: Reader) -> InputError:
    found = {role: usual(names, role) for role in USUAL_NAMES}
    taken = {name for of in found.values() for name in of} | {FILE, *named_leaks(names, False)}
    rest = [n for n in names[:100] if n not in taken and reader.kind(n) in ("numbers", "text")]
    seen = [name for name in found["observation_keys"] if without_next(name) is None]
    found["observation_keys"] = seen or rest or ["COLUMNS"]
    found["action_key"] = found["action_key"] or ["COLUMN"]
    columns = _listed([f"{name} ({reader.kind(name)})" for name in names[:101]], 100)
    return InputError(
        f"Say which columns hold what, with {option('action_key')} at least. It has: {columns}. "
        "Start from this, and check each role:\n" + command(path, ImportOptions(), found)
    )


def leak_refusal(
    path: Path, options: ImportOptions, observed: Sequence[str], leaks: Mapping[str, str]
) -> InputError:
    """`leaks` says, where it is known, what each holds."""
    rest = [name for name in observed if name not in leaks]
    twins = {without_next(name): name for name in leaks}
    following = [twins.get(words(name)) for name in rest]
    roles = ("reward_key", "terminated_key", "truncated_key")
    found = {role: usual(list(leaks), role) for role in roles}
    found["next_observation_keys"] = [str(name) for name in following] if all(following) else []
    found = {role: of for role, of in found.items() if not getattr(options, role)}
    listed = ", ".join(
        f"'{name}' ({what})" if what else f"'{name}'" for name, what in leaks.items()
    )
    return InputError(
        f"The observation would hold what is not known before the action: {listed[:500]}. Name "
        f"its columns with {option('observation_keys')}, as in:\n"
        + command(path, options, {"observation_keys": rest or ["COLUMNS"]} | found)
    )


def find_roles(path: Path, names: Sequence[str], reader: Reader, request: Request) -> Roles:
    options, given = request.options, request.options.model_dump()
    chosen = {
        role: _choose(names, given[role] or (), role) for role in (*USUAL_NAMES, "category_keys")
    }
    forced = {feature.key for feature in chosen.pop("category_keys")}
    _add_boundaries(chosen, names, reader, request)
    taken = {f.key for role, of in chosen.items() if role != "observation_keys" for f in of}
    free = [name for name in names if name not in taken and name != FILE]
    observed = chosen["observation_keys"] or [
        Feature(name)
        for name in free
        if reader.kind(name) not in ("dates", "other") and not re.fullmatch(ROW_NUMBER, name)
    ]
    following = chosen["next_observation_keys"]
    if leaked := [f for f in observed if f in (*chosen["action_key"], *following)]:
        raise InputError(
            f"'{leaked[0].key}' is not known before the action, so it cannot be part of the "
            f"observation. Narrow {option('observation_keys')}."
        )
    seen, specs = [feature.key for feature in observed], ",".join(options.observation_keys or ())
    leaks = [n for n in named_leaks(seen, chosen=bool(specs)) if n.lower() not in specs.lower()]
    if leaks and not any(without_next(spec) is not None for spec in split_keys(specs)):
        raise leak_refusal(path, options, seen, dict.fromkeys(leaks, ""))
    keys = {role: [feature.key for feature in features] for role, features in chosen.items()}
    reader.settle_decimal_marks(seen + [k for r in keys if r != "episode_key" for k in keys[r]])

    actions, _ = _read(reader, chosen["action_key"], (), forced)
    masks = []
    if request.masked or not (request.has_env or options.action_kind == "continuous"):
        masks = [feature for feature in observed if feature.name == MASK_KEY]
        if not masks and (masks := find_mask(free, actions, reader)):
            listed = ", ".join(mask.key for mask in masks)
            request.warn(f"its action mask is {listed}, so policies choose only what that allows.")
    observed, following = _paired(observed, following, masks)
    if masks and len(actions) == 1:
        masks = in_action_order(masks, actions[0])
    next_masks = [n for mask in masks for n in names if without_next(n) == words(mask.key)]
    if following and len(next_masks) == len(masks):
        following += [Feature(name) for name in next_masks]
    if not observed:
        raise InputError("It has no column left to be the observation.")
    if not specs:
        request.warn(f"the observation is all the other columns: {_listed(seen, 50)}.")
    observations, next_observations = _read(reader, [*observed, *masks], following, forced)
    columns, flags = observations[: len(observed)], observations[len(observed) :]
    if masks and all(column.part == NUMBERS for column in columns):
        columns = [replace(column, part=WHOLE) for column in columns]  # as a masked env names it

    rewards = [reader.numbers(key) for key in keys["reward_key"]]
    if lists := [column.name for column in rewards if len(column.elements) > 1]:
        raise InputError(f"'{lists[0]}' does not hold one number in each row, as a reward does.")
    return Roles(
        observations=[*columns, *(replace(flag, is_mask=True) for flag in flags)],
        following=next_observations,
        actions=actions,
        rewards=rewards,
        terminated=[reader.flag(key) for key in keys["terminated_key"]],
        truncated=[reader.flag(key) for key in keys["truncated_key"]],
        time=[reader.time(keys["time_key"])] if keys["time_key"] else [],
        units=[reader.label(key, key in forced) for key in keys["episode_key"]],
    )


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join([*names[:most], "…"] if len(names) > most else names)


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
    if chosen["episode_key"]:
        return
    taken = {feature.key for features in chosen.values() for feature in features}
    free = [name for name in names if name not in taken]
    found = {"episode_key": [n for n in free if re.fullmatch(EPISODE_ID, n, re.IGNORECASE)][:1]}
    for role in ("terminated_key", "truncated_key"):
        flags = [n for n in usual(free, role) if _holds_flags(reader, n)]
        found[role] = [] if chosen[role] else flags
    for role, keys in found.items():
        if keys:
            chosen[role] = [Feature(key) for key in keys]
            request.warn(f"{option(role)} is taken to be {', '.join(keys)}.")


def _holds_flags(reader: Reader, name: str) -> bool:
    return bool(np.isnan(reader.first_rows([reader.flag(name)])).mean() <= 0.5)


def _paired(
    observed: Sequence[Feature], following: Sequence[Feature], masks: Sequence[Feature]
) -> tuple[list[Feature], list[Feature]]:
    """The observation without its masks, and the next one in the same order."""
    masked = {(mask.key, mask.ranges) for mask in masks}
    rest = [feature for feature in observed if (feature.key, feature.ranges) not in masked]
    named = {without_next(feature.key): feature for feature in following}
    if (
        following
        and len(named) == len(following)
        and all(words(feature.key) in named for feature in rest)
    ):
        return rest, [named[words(feature.key)] for feature in rest]
    if len(following) == len(observed) > len(rest):
        return rest, [f for f, o in zip(following, observed, strict=True) if o in rest]
    if following and len(following) != len(rest):
        raise InputError(
            f"next_observation_keys names {len(following)} columns, but the observation has "
            f"{len(observed)}."
        )
    return rest, list(following)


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
