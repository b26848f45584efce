"""Which of a table's columns play which role."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ....rl_core.base.errors import InputError
from ...datasets.legend import Entry, Legend
from ..import_options import ImportOptions, option
from ..reading.features import Feature, choose
from .cells import Cells, Reader
from .files import FILE

NUMBERS = "numbers"  # the part of a Dict that holds all that is no category
# For the command that we suggest, and never for reading a table unasked.
USUAL_NAMES = {
    "action_key": r"(act|acts|actions?)([\W_]*\d+)?",
    "reward_key": r"rew|rews|rewards?",
    "episode_key": r"(episode|eps?|traj|trajectory|unit|run)([\W_]?(id|index))?",
    "time_key": r"(t|step|time|timestamp|date|datetime)( ?[(\[].*)?",
    "terminated_key": r"dones?|terminals?|terminateds?",
    "truncated_key": r"timeouts?|truncateds?",
    "next_observation_keys": r"(next|new)[\W_]?(obs|observations?|state).*",
    "observation_keys": r"(obs|observations?|state).*",
}


@dataclass(frozen=True)
class Roles:
    legend: Legend
    observations: list[Cells]
    following: list[Cells]  # the next observation's, if the table has them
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
    usual = {
        "observation_keys": "observations",
        "action_key": "actions",
        "reward_key": "rewards",
        "terminated_key": "terminals",
        "truncated_key": "timeouts",
    } | ({} if options.observation_keys else {"next_observation_keys": "next_observations"})
    given = options.model_dump(exclude_defaults=True)
    return options.model_copy(
        update={key: (name,) for key, name in usual.items() if name in names and key not in given}
    )


def starting_command(path: Path, names: Sequence[str], reader: Reader) -> InputError:
    found = {
        role: [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
        for role, pattern in USUAL_NAMES.items()
    }
    for role in ("episode_key", "time_key"):
        found[role] = found[role][:1]
    rest = [name for name in names if not any(name in taken for taken in found.values())]
    rest = [
        name for name in rest[:100] if name != FILE and reader.kind(name) in ("numbers", "text")
    ]
    found["observation_keys"] = found["observation_keys"] or rest or ["COLUMNS"]
    found["action_key"] = found["action_key"] or ["COLUMN"]
    flags = [f"--{role.replace('_', '-')}={','.join(of)}" for role, of in found.items() if of]
    flags = [part for flag in flags for part in flag.split("=", 1)]
    columns = ", ".join(f"{name} ({reader.kind(name)})" for name in names[:100])
    return InputError(
        f"Say which columns hold what, with {option('action_key')} at least. It has: {columns}"
        f"{', …' * (len(names) > 100)}. Start from this, and check each role:\n"
        + shlex.join(["demoflow", "data", "import", str(path), "DEST", *flags])
    )


def find_roles(
    names: Sequence[str], reader: Reader, options: ImportOptions, warn: Callable[[str], None]
) -> Roles:
    given = options.model_dump()
    chosen = {
        role: choose(names, given[role] or (), role) for role in (*USUAL_NAMES, "category_keys")
    }
    forced = {feature.key for feature in chosen.pop("category_keys")}
    if not chosen["observation_keys"]:
        taken = {feature.key for features in chosen.values() for feature in features} | {FILE}
        rest = [n for n in names if n not in taken and reader.kind(n) not in ("dates", "other")]
        if not rest:
            raise InputError("It has no column left to be the observation.")
        chosen["observation_keys"] = [Feature(name) for name in rest]
        warn(f"the observation is all the other columns: {', '.join(rest)}.")
    keys = {role: [feature.key for feature in features] for role, features in chosen.items()}
    observed, following = chosen["observation_keys"], chosen["next_observation_keys"]
    if leaked := [f for f in observed if f in (*chosen["action_key"], *following)]:
        raise InputError(
            f"'{leaked[0].key}' is not known before the action, so it cannot be part of the "
            f"observation. Narrow {option('observation_keys')}."
        )
    if following and len(following) != len(observed):
        raise InputError(
            f"next_observation_keys names {len(following)} columns, but the observation has "
            f"{len(observed)}."
        )
    reader.settle_decimal_mark(
        [key for role in keys if role != "episode_key" for key in keys[role]]
    )

    def read(
        features: Sequence[Feature], twins: Sequence[Feature]
    ) -> tuple[list[Entry], list[list[Cells]]]:
        entries, cells = [], []
        for i, feature in enumerate(features):
            alike = [feature.key, *(twin.key for twin in twins[i : i + 1])]
            entry = Entry(name=feature.key, part=feature.name or NUMBERS)
            if feature.key in forced or reader.kind(feature.key) == "text":
                entry["part"] = (feature.name or feature.key) + "_" * (feature.key == NUMBERS)
                entry["categories"], columns = reader.categories(alike)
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

    (seen, observations), (done, actions) = (
        read(observed, following),
        read(chosen["action_key"], ()),
    )
    rewards = [reader.numbers(key) for key in keys["reward_key"]]
    if lists := [cells.name for cells in rewards if cells.length > 1]:
        raise InputError(f"'{lists[0]}' does not hold one number in each row, as a reward does.")
    return Roles(
        Legend(observations=seen, actions=done),
        observations=[columns[0] for columns in observations],
        following=[columns[1] for columns in observations if following],
        actions=[columns[0] for columns in actions],
        rewards=rewards,
        terminated=[reader.flag(key) for key in keys["terminated_key"]],
        truncated=[reader.flag(key) for key in keys["truncated_key"]],
        time=[reader.time(keys["time_key"])] if keys["time_key"] else [],
        units=[Cells(key, reader.text(key), "") for key in keys["episode_key"]],
    )
