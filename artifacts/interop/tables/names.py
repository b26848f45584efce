"""What columns' names say of them, and the command that messages suggest from that."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..import_options import ImportOptions

EPISODE_ID = r"(episode|eps?|traj|trajectory)([\W_]?(id|idx|index|no|num|number))?"
_NEXT = r"next|new|future|tp1|t ?\+ ?1|prime"
USUAL_NAMES = {
    "action_key": r"(act|acts|actions?)([\W_]*\d+)?",
    "reward_key": r"rew|rews|rewards?",
    "episode_key": rf"{EPISODE_ID}|(unit|run)([\W_]?(id|index))?",
    "time_key": r"(t|step|time|timestamp|date|datetime)( ?[(\[].*)?",
    "terminated_key": r"(is_)?(dones?|terminals?|terminateds?|terminations?)",
    "truncated_key": r"(.*\.)?(time_?outs?|truncateds?|truncations?)",
    "next_observation_keys": rf"({_NEXT})[\W_]?(obs|state).*|(obs|state).*[\W_]({_NEXT})(\W.*)?",
    "observation_keys": r"(obs|observations?|state).*",
}


def usual(names: Sequence[str], role: str) -> list[str]:
    found = [name for name in names if re.fullmatch(USUAL_NAMES[role], name, re.IGNORECASE)]
    return found[:1] if role in ("episode_key", "time_key") else found


def words(name: str) -> str:
    """`nextObs[0]` is `next obs 0`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|^(?i:next)(?=[a-z])", r"\g<0> ", name)
    return " ".join(re.findall(r"(?:[^\W_]|\+)+", spaced.replace("'", " prime ").lower()))


def without_next(name: str) -> str | None:
    """The words of the column whose next value this is named as, if it is."""
    rest, found = re.subn(rf"\b({_NEXT})\b", "", words(name))
    return " ".join(rest.split()) if found else None


def suggested_command(
    path: Path, options: ImportOptions, observed: Sequence[str], others: Sequence[str]
) -> str:
    """With this observation. Roles that `options` leave open go to `others` by their names."""
    roles = {role: usual(others, role) for role in USUAL_NAMES}
    twins = {without_next(name): name for name in others}
    following = [twins.get(words(name), "") for name in observed]
    roles["next_observation_keys"] = following if all(following) else []
    roles["action_key"] = roles["action_key"] or ["COLUMN"]
    given = options.model_dump(exclude_defaults=True) | {"observation_keys": observed or "COLUMNS"}
    command = ["demoflow", "data", "import", str(path), "DEST"]
    for name, value in (roles | given).items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            command.append(flag)
        elif value:
            command += [flag, ",".join(value) if isinstance(value, list | tuple) else str(value)]
    return shlex.join(command)
