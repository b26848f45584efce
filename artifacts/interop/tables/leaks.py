"""Find the columns of an observation that are not known before the action."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ....rl_core.base.episode import Episode
from .columns import Column, by_element
from .names import usual, without_next, words

SAMPLE_STEPS = 2000
# What follows from the action, as RL libraries name it.
OUTCOME = (
    r"(infos? )?((is|was|has) )?(success\w*|succeeded|solved|won|fail(ed|ure)|outcome|last)"
    r"|((discounted|mc|cum\w*|total|final|episode|ep|episodic) )*(rew|rewards?|returns?)"
    r"|(episode|ep|final) (len|length|score|success|outcome)|\w+ to go|rtgs?|\w+togo"
    r"|advantages?|(value|td) targets?|(action )?(log ?p|log ?probs?)|action probs?"
)
PAST = r"\b(prev\w*|last|lag\w*|old|past|before|tm?\d+|t \d+|delayed|hist\w*)\b"


def named_leaks(names: Sequence[str], chosen: bool) -> list[str]:
    """Among columns that a pattern has `chosen`, only the next values of the others count."""
    present = {words(name) for name in names}
    twins = {name for name in names if without_next(name) in present}
    if not chosen:
        for role in ("next_observation_keys", "terminated_key", "truncated_key"):
            twins |= set(usual(names, role))
        twins |= {n for n in names if re.fullmatch(OUTCOME, words(n)) or "next" in words(n).split()}
    return [name for name in names if name in twins]


def measured_leaks(columns: Sequence[Column], episodes: Iterable[Episode]) -> dict[str, str]:
    """A default observation's columns that hold the future, each with what it holds."""
    numeric = [column for column in columns if not (column.categories or column.is_mask)]
    if not numeric:
        return {}
    pieces, steps = [], 0
    for episode in episodes:
        count, seen = min(len(episode) - 1, SAMPLE_STEPS), episode.observations
        values = seen[numeric[0].part] if isinstance(seen, dict) else seen  # [T, len(names)]
        rewards = np.zeros(count) if episode.rewards is None else episode.rewards[:count]
        pieces.append((values[:count], values[1 : count + 1], rewards))
        if (steps := steps + count + 1) > SAMPLE_STEPS:
            break
    if not pieces:
        return {}
    now, later, reward = map(np.concatenate, zip(*pieces, strict=True))
    names = [column.name for column in by_element(numeric)]
    leaks = {}
    for i, name in enumerate(names):
        if _is_return_to_go(now[:, i], later[:, i], reward):
            leaks[name] = "the return to go"
        moves = np.flatnonzero(later[:, i] != now[:, i])
        # Flags match by chance. Beside `last_x`, it is x that is of the present.
        if len(np.unique(later[moves, i])) < 4 or re.search(PAST, words(name)):
            continue
        alike = np.isclose(now[moves[:8]], later[moves[:8], i, None], 1e-5, 0).mean(axis=0) > 0.5
        for j in np.flatnonzero(alike):
            matches = np.isclose(now[moves, j], later[moves, i], 1e-5, 0)
            if names[j] != name and matches.mean() > 0.7:
                leaks[names[j]] = f"the next row's '{name}'"
    return leaks


def _is_return_to_go(now: np.ndarray, later: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether now = rewards + gamma * later. With a constant reward, any counter would pass."""
    if not (len(rewards) >= 8 and np.ptp(rewards) and later.any()):
        return False
    gamma = (now - rewards) @ later / (later @ later)
    return bool(0.4 < gamma < 1.01 and np.std(now - rewards - gamma * later) < 0.02 * rewards.std())
