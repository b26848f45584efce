"""Tests of two success rates, from trials on a real robot."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .statistics import Interval

EQUIVALENCE_MARGIN = 0.15  # of the difference in success rates
STAKES = (np.arange(20) + 0.5) / 20  # the shares of its wealth that each bettor stakes on a pair


class Outcome(NamedTuple):
    arm: int  # 0 for the first model, 1 for the second
    success: bool
    task: str | None = None


class ABResult(NamedTuple):
    verdict: Literal["first", "second", "equivalent"] | None  # None: more trials are needed
    difference: float  # the first's success rate minus the second's
    interval: Interval
    pairs: int  # that these rest on


def ab_test(outcomes: Iterable[Outcome], confidence: float = 0.95) -> ABResult:
    """Which model succeeds more often. It stays valid when it is looked at after every trial.

    Each trial is paired with the other model's next trial of the same task. The interval is a
    betting confidence sequence for the pairs' mean difference (Waudby-Smith and Ramdas, 2024), with
    a fixed mixture of stakes. The test ends at the first pair where that excludes 0.
    """
    differences = np.array(_paired_differences(outcomes), int)
    if not len(differences):
        return ABResult(None, 0.0, (-1.0, 1.0), 0)
    history = (differences[:, None] == [-1, 0, 1]).cumsum(0)  # [pairs, 3]: losses, ties, wins
    decided = _is_above(history, 0, confidence) | _is_above(history[:, ::-1], 0, confidence)
    pairs = int(decided.argmax()) + 1 if decided.any() else len(history)
    counts = history[pairs - 1]
    difference = float(counts[2] - counts[0]) / pairs
    low, high = _lower_bound(counts, confidence), -_lower_bound(counts[::-1], confidence)
    verdict = "equivalent" if max(-low, high) < EQUIVALENCE_MARGIN else None
    if decided.any():
        verdict = "first" if difference > 0 else "second"
    return ABResult(verdict, difference, (low, high), pairs)


def ab_words(result: ABResult, first: str, second: str) -> str:
    """Such as "A succeeds more often than B, by 0.40 (0.02 to 0.71) over 20 pairs of trials"."""
    gap, (low, high) = result.difference, result.interval
    if result.verdict == "second":
        first, second, gap, low, high = second, first, -gap, -high, -low
    figures = f"{gap:z.2f} ({low:z.2f} to {high:z.2f}) over {result.pairs:,} pairs of trials"
    if result.verdict is None:
        return f"Cannot tell yet: the success rate of {first} minus that of {second} is {figures}"
    if result.verdict == "equivalent":
        return f"{first} and {second} succeed within {EQUIVALENCE_MARGIN} of each other: {figures}"
    return f"{first} succeeds more often than {second}, by {figures}"


def _paired_differences(outcomes: Iterable[Outcome]) -> list[int]:
    waiting, differences = defaultdict(lambda: (deque[bool](), deque[bool]())), []
    for arm, success, task in outcomes:
        first, second = queues = waiting[task]
        queues[arm].append(success)
        if first and second:
            differences.append(int(first.popleft()) - int(second.popleft()))
    return differences


def _is_above(counts: np.ndarray, mean: float, confidence: float) -> np.ndarray:  # [..., 3] → [...]
    """Whether bets on a mean difference above `mean` have won more than chance allows (Ville)."""
    growth = np.log1p(np.outer(np.array([-1, 0, 1]) - mean, STAKES) / (1 + mean))  # [3, stakes]
    log_wealth = np.logaddexp.reduce(counts @ growth, axis=-1) - np.log(len(STAKES))
    return log_wealth >= np.log(2 / (1 - confidence))


def _lower_bound(counts: np.ndarray, confidence: float) -> float:
    low, high = -1.0, 1.0
    for _ in range(14):  # bisection, as the wealth falls when the mean rises
        middle = (low + high) / 2
        low, high = (middle, high) if _is_above(counts, middle, confidence) else (low, middle)
    return low


def fisher_p_value(strata: Sequence[tuple[int, int, int, int]]) -> float:
    """Fisher's one-sided exact test that the first model succeeds more often, stratified by task.

    A stratum is the first's successes and trials, and then the second's.
    """
    from scipy.signal import convolve
    from scipy.stats import hypergeom

    chances = np.ones(1)  # of each total of the first's successes, if the two are alike
    for ours, our_trials, theirs, their_trials in strata:
        drawn = hypergeom(our_trials + their_trials, ours + theirs, our_trials)
        chances = convolve(chances, np.exp(drawn.logpmf(np.arange(our_trials + 1))))  # type: ignore
    return float(np.clip(chances[sum(stratum[0] for stratum in strata) :].sum(), 0, 1))
