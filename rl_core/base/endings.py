"""Tell time-outs from terminations in logs that have one flag for both, or none for time-outs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from .episode import Episode

MIN_UNFLAGGED_LIMIT = 10  # a shorter period is more likely the process's own


@dataclass(frozen=True)
class Flagged:
    """What is kept of an episode that ended at the flag, so that a source can be streamed."""

    length: int
    last_reward: float
    earlier_rewards: tuple[float, float]  # the lowest and the highest

    @classmethod
    def of(cls, episode: Episode) -> "Flagged":
        rewards = np.zeros(len(episode)) if episode.rewards is None else episode.rewards
        earlier = np.asarray(rewards[:-1], np.float64)
        span = earlier.min(initial=np.inf), earlier.max(initial=-np.inf)
        return cls(len(episode), float(rewards[-1]), span)


def find_time_limit(episodes: Sequence[Flagged], env_limit: int | None) -> int | None:
    """The length at which the flag marks a time-out, if there is one."""
    counts = Counter(episode.length for episode in episodes)
    longest = max(counts, default=0)
    if longest == env_limit:
        return longest
    if longest > 1 and pile_up(counts, longest) and not _has_final_reward(episodes, longest):
        return longest
    return None


def with_time_limit(episode: Episode, limit: int | None) -> Episode:
    timed_out = episode.terminated and len(episode) == limit
    return replace(episode, ending="truncated") if timed_out else episode


def pile_up(counts: Counter[int], longest: int) -> bool:
    """Whether more episodes have the longest length than the lengths just below it explain."""
    others = [counts[length] for length in sorted(counts, reverse=True)[1:3]]
    if len(others) == 2 and min(others) >= max(2, counts[longest] / 2):
        return False  # the task itself has only a few lengths
    window = min(max(2, longest // 4), longest - min(counts) or longest)
    rate = (1 + sum(n for length, n in counts.items() if 0 < longest - length <= window)) / window
    # The root of a Poisson count has a deviation of 0.5. One episode is the longest in any case.
    return math.sqrt(counts[longest] - 1) - math.sqrt(rate) > 0.8


def _has_final_reward(episodes: Sequence[Flagged], longest: int) -> bool:
    """A time-out's last step is like any other. One with a reward of its own ends the task."""
    low = min(episode.earlier_rewards[0] for episode in episodes)
    high = max(episode.earlier_rewards[1] for episode in episodes)
    last = np.array([episode.last_reward for episode in episodes if episode.length == longest])
    apart = np.abs(last - (low + high) / 2) > high - low
    # Where lengths vary, a few episodes reach their goal just at the limit.
    return bool(apart.any() if len(last) == len(episodes) else apart.mean() > 0.5)


def marks_a_goal(terminals: np.ndarray, timeouts: np.ndarray, steps: int) -> bool:
    """Whether most of these rows follow another, as where AntMaze stays at its goal."""
    repeats = np.isin(terminals - 1, np.setdiff1d(terminals, timeouts)).sum()
    return bool(len(terminals) < 2 * repeats and len(terminals) < steps)  # not a bandit's log


def find_unflagged_limit(observations: np.ndarray, ends: Sequence[int]) -> int | None:
    """The number of steps after which the observations [N, size] jump each time, as at a reset.

    `ends` are the episodes' ends by the flags, cumulative and exclusive.
    """
    if len(observations) <= MIN_UNFLAGGED_LIMIT:
        return None
    changes = np.diff(observations, axis=0)
    moves = np.linalg.norm(changes / (changes.std(0) + 1e-12), axis=1)
    runs = [moves[start : stop - 1] for start, stop in pairwise([0, *ends])]
    moves, steps = np.concatenate(runs), np.concatenate([np.arange(len(r)) + 1 for r in runs])
    if not len(moves):
        return None
    # -log of the share of moves that are as large. Without resets its mean is 1, at any step.
    surprise = -np.log(1 - np.searchsorted(np.sort(moves), moves) / len(moves))
    counts, sums = np.bincount(steps), np.bincount(steps, surprise)
    best, found = math.log(1000 * len(counts)), None  # by chance in under 1 of 1,000 logs
    for limit in range(MIN_UNFLAGGED_LIMIT, len(counts)):
        count = counts[limit::limit].sum()
        mean = sums[limit::limit].sum() / count
        # Chernoff's bound on a mean of exponentials. Resets are among the very largest moves.
        if mean > 0.75 * math.log(limit) + 0.5 and (z := count * (mean - 1 - np.log(mean))) > best:
            best, found = z, limit
    return found
