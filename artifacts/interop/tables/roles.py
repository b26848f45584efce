"""Which of a table's columns play which role."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....rl_core.base.errors import InputError
from ....rl_core.base.spaces import MASK_KEY
from ...datasets.legend import Entry, Legend
from ..import_options import ImportOptions, option, split_keys
from ..reading.features import WHOLE, Feature, choose
from ..reading.source import Request
from .cells import Cells, Reader
from .files import FILE
from .leaks import named_leaks
from .masks import find_mask, in_action_order, mask_cells
from .names import EPISODE_ID, USUAL_NAMES, command, usual, without_next, words

NUMBERS = "numbers"  # the part of a Dict that holds all that is no category
ROW_NUMBER = r"__index_level_\d+__|Unnamed: \d+"  # as pandas saves it


@dataclass(frozen=True)
class Roles:
    legend: Legend
    observations: list[Cells]  # the masks come last
    masks: list[Cells]
    following: list[Cells]  # the next observation's, if the table has them; may lack the masks
    actions: list[Cells]
    rewards: list[Cells]
    terminated: list[Cells]
    truncated: list[Cells]
    time: list[Cells]  # one, or none
    units: list[Cells]  # only their text is used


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
    } | ({} if options.observation_keys else {"next_observation_keys": "next_observations"})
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
    columns = ", ".join(f"{name} ({reader.kind(name)})" for name in names[:100])
    return InputError(
        f"Say which columns hold what, with {option('action_key')} at least. It has: {columns}"
        f"{', …' * (len(names) > 100)}. Start from this, and check each role:\n"
        + command(path, ImportOptions(), found)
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
    found["next_observation_keys"] = [name for name in following if name] * all(following)
    found = {role: of for role, of in found.items() if not getattr(options, role)}
    listed = ", ".join(f"'{name}'{f' ({what})' * bool(what)}" for name, what in leaks.items())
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

    done, actions = _read(reader, chosen["action_key"], (), forced)
    masks = [feature for feature in observed if feature.name == MASK_KEY]
    if request.masked or not (request.has_env or options.action_kind == "continuous"):
        acted = [(entry, cells) for entry, (cells,) in zip(done, actions, strict=True)]
        if not masks and (masks := find_mask(free, acted, reader)):
            listed = ", ".join(mask.key for mask in masks)
            request.warn(f"its action mask is {listed}, so policies choose only what that allows.")
    else:
        masks = []
    observed, following = _paired(observed, following, masks)
    if masks and len(done) == 1:
        masks = in_action_order(masks, done[0])
    next_masks = [n for mask in masks for n in names if without_next(n) == words(mask.key)]
    if following and len(next_masks) == len(masks):
        following += [Feature(name) for name in next_masks]
    if not observed:
        raise InputError("It has no column left to be the observation.")
    if not specs:
        listed = ", ".join(seen[:50]) + ", …" * (len(seen) > 50)
        request.warn(f"the observation is all the other columns: {listed}.")
    entries, observations = _read(reader, [*observed, *masks], following, forced)
    if masks and {entry["part"] for entry in entries} == {NUMBERS, MASK_KEY}:
        for entry in entries[: len(observed)]:  # as a masked env names it
            entry["part"] = WHOLE

    rewards = [reader.numbers(key) for key in keys["reward_key"]]
    if lists := [cells.name for cells in rewards if cells.length > 1]:
        raise InputError(f"'{lists[0]}' does not hold one number in each row, as a reward does.")
    return Roles(
        Legend(observations=entries, actions=done),
        observations=[columns[0] for columns in observations],
        masks=[columns[0] for columns in observations[len(observed) :]],
        following=[columns[1] for columns in observations[: len(following)]],
        actions=[columns[0] for columns in actions],
        rewards=rewards,
        terminated=[reader.flag(key) for key in keys["terminated_key"]],
        truncated=[reader.flag(key) for key in keys["truncated_key"]],
        time=[reader.time(keys["time_key"])] if keys["time_key"] else [],
        units=[reader.label(key, key in forced) for key in keys["episode_key"]],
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
) -> tuple[list[Entry], list[list[Cells]]]:
    """For each feature its entry, and how to read it and any twin of it in the next observation."""
    entries, cells = [], []
    for i, feature in enumerate(features):
        alike = [feature.key, *(twin.key for twin in twins[i : i + 1])]
        entry = Entry(name=feature.key, part=feature.name or NUMBERS)
        if feature.name == MASK_KEY:
            columns = [mask_cells(reader, key) for key in alike]
        elif feature.key in forced or reader.kind(feature.key) == "text":
            entry["part"] = (feature.name or feature.key) + "_" * (feature.key == NUMBERS)
            entry["categories"], columns = reader.categories(alike, feature.key in forced)
        else:
            columns = [reader.numbers(key) for key in alike]
        if columns[-1].length != (length := columns[0].length):
            raise InputError(f"'{alike[-1]}' does not have the length of '{alike[0]}'.")
        if length or feature.ranges:
            (taken,) = feature.slices((length,)) if feature.ranges else [slice(None)]
            entry["span"] = list(taken.indices(length)[:2])
        entries.append(entry)
        cells.append(columns)
    parts = [entry["part"] for entry in entries]
    if shared := [e for e in entries if "categories" in e and parts.count(e["part"]) > 1]:
        raise InputError(f"'{shared[0]['name']}' is a category, so it needs a name of its own.")
    return entries, cells
