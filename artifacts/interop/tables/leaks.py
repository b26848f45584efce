"""Find the columns of an observation that are not known before the action."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ..import_options import ImportOptions, option, split_keys
from .columns import Column, by_element
from .names import suggested_command, usual, without_next, words

SAMPLE_STEPS = 2000
# What follows from the action, as RL libraries name it.
OUTCOME = (
    r"(infos? )?((is|was|has) )?(success\w*|succeeded|solved|won|fail(ed|ure)|outcome|last)"
    r"|((discounted|mc|cum\w*|total|final|episode|ep|episodic) )*(rew|rewards?|returns?)"
    r"|(episode|ep|final) (len|length|score|success|outcome)|\w+ to go|rtgs?|\w+togo"
    r"|advantages?|(value|td) targets?|(action )?(log ?p|log ?probs?)|action probs?"
)
PAST = r"\b(prev\w*|last|lag\w*|old|past|before|tm?\d+|t \d+|delayed|hist\w*)\b"


def leak_refusal(
    path: Path, options: ImportOptions, observed: Sequence[str], leaks: Sequence[str]
) -> InputError:
    listed = ", ".join(f"'{name}'" for name in leaks[:20])
    return InputError(
        "The observation would hold next values, outcomes or returns to go, which are not known "
        f"before the action: {listed}. Name its columns with {option('observation_keys')}, as in:\n"
        + suggested_command(path, options, [name for name in observed if name not in leaks], leaks)
    )


def named_leaks(names: Sequence[str], specs: Sequence[str]) -> list[str]:
    """Among columns that `specs` chose, only the next values of the others count, unless named."""
    named = ",".join(specs)
    if any(without_next(key) is not None for key in split_keys(named)):
        return []
    present = {words(name) for name in names}
    leaks = {name for name in names if without_next(name) in present}
    if not specs:
        for role in ("next_observation_keys", "terminated_key", "truncated_key"):
            leaks |= set(usual(names, role))
        leaks |= {n for n in names if re.fullmatch(OUTCOME, words(n)) or "next" in words(n).split()}
    return [name for name in names if name in leaks and name.lower() not in named.lower()]


def measured_leaks(columns: Sequence[Column], episodes: Sequence[Episode]) -> list[str]:
    """A default observation's columns that hold another's next value, or the return to go."""
    numeric = [column for column in columns if not (column.categories or column.is_mask)]
    if not (numeric and episodes):
        return []
    pieces = []
    for episode in episodes:
        count, observed = min(len(episode) - 1, SAMPLE_STEPS), episode.observations
        values = observed[numeric[0].part] if isinstance(observed, dict) else observed
        rewards = np.zeros(count) if episode.rewards is None else episode.rewards[:count]
        pieces.append((values[:count], values[1 : count + 1], rewards))
    now, later, reward = map(np.concatenate, zip(*pieces, strict=True))
    names = [column.name for column in by_element(numeric)]
    leaks = set()
    for i, name in enumerate(names):
        if _is_return_to_go(now[:, i], later[:, i], reward):
            leaks.add(name)
        moves = np.flatnonzero(later[:, i] != now[:, i])
        # Flags match by chance. Beside `last_x`, it is x that is of the present.
        if len(np.unique(later[moves, i])) < 4 or re.search(PAST, words(name)):
            continue
        alike = np.isclose(now[moves[:8]], later[moves[:8], i, None], 1e-5, 0).mean(axis=0) > 0.5
        for j in np.flatnonzero(alike):
            matches = np.isclose(now[moves, j], later[moves, i], 1e-5, 0)
            if names[j] != name and matches.mean() > 0.7:
                leaks.add(names[j])
    return sorted(leaks)


def _is_return_to_go(now: np.ndarray, later: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether now = rewards + gamma * later. With a constant reward, any counter would pass."""
    if not (len(rewards) >= 8 and np.ptp(rewards) and later.any()):
        return False
    gamma = (now - rewards) @ later / (later @ later)
    return bool(0.4 < gamma < 1.01 and np.std(now - rewards - gamma * later) < 0.02 * rewards.std())
