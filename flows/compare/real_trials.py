"""Compare versions by their real trials, and decide a promotion on them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from ...artifacts.store.files import hash_json
from ...artifacts.store.trials import (
    Rate,
    Trials,
    TriedVersion,
    rates_by_task,
    summarise,
    trials_of,
)
from ...artifacts.tracking.trials import ab_outcomes
from ...rl_core.base.trial_statistics import ABResult, ab_test, ab_words, fisher_p_value
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import TrialTest
from ..terminal.tables import listed
from .significance import margin_for

MAX_VERSIONS_FOR_ALL_PAIRS = 5


@dataclass(frozen=True)
class TrialPair:
    """Two versions' trials. They are compared within the tasks that both were tried on."""

    first: TriedVersion
    second: TriedVersion
    trials: Sequence[Trials]  # in their order; other versions' are ignored

    @cached_property
    def sides(self) -> tuple[list[Trials], list[Trials]]:
        return trials_of(self.first, self.trials), trials_of(self.second, self.trials)

    @cached_property
    def shared(self) -> dict[str | None, tuple[Rate, Rate]]:
        ours, theirs = map(rates_by_task, self.sides)
        return {task: (ours[task], theirs[task]) for task in ours if task in theirs}

    @property
    def rates(self) -> tuple[float, float]:
        """With the tasks weighed equally."""
        ours, theirs = zip(*self.shared.values(), strict=True)
        return fmean(r["success_rate"] for r in ours), fmean(r["success_rate"] for r in theirs)

    @property
    def gain(self) -> float:
        return self.rates[0] - self.rates[1]

    @property
    def p_value(self) -> float:
        return fisher_p_value([_counts(*rates) for rates in self.shared.values()])

    @property
    def digest(self) -> str:
        return hash_json(self.sides)[:16]

    @property
    def is_all_blind(self) -> bool:
        """Whether only the A/B test between the two has tried both on one task."""
        both = self.first["policy"], self.second["policy"]
        others = [each for each in self.trials if each.get("against") not in both]
        return not replace(self, trials=others).shared

    def blind_test(self, confidence: float) -> ABResult:
        return ab_test(ab_outcomes(self.first, self.second, self.trials), confidence)


def compare_trials(trials: Sequence[Trials], error_rate: float) -> dict[str, Any] | None:
    """A part of what `compare --json` prints."""
    if not trials:
        return None
    versions = list({each["policy"]: each for each in trials}.values())
    summaries = {v["policy"]: summarise(trials_of(v, trials)) for v in versions}
    versions.sort(key=lambda version: -summaries[version["policy"]]["success_rate"])
    pairs = [TrialPair(*pair, trials) for pair in itertools.combinations(versions, 2)]
    level = error_rate / max(1, len(pairs))  # Bonferroni
    if len(versions) > MAX_VERSIONS_FOR_ALL_PAIRS:
        pairs = pairs[: len(versions) - 1]  # the best against each other
    tests = [_test(pair, level, 1 - error_rate) for pair in pairs]
    entries = [summaries[version["policy"]] for version in versions]
    return {"entries": entries, "level": level, "pairs": tests}


def _test(pair: TrialPair, level: float, confidence: float) -> dict[str, Any]:
    blind = pair.blind_test(confidence)
    is_blind = bool(pair.shared and (blind.verdict or pair.is_all_blind))
    gain = blind.difference if is_blind else pair.gain if pair.shared else None
    if gain and gain < 0:  # the totals can mislead, if one was tried more on the easy tasks
        return _test(TrialPair(pair.second, pair.first, pair.trials), level, confidence)
    test = {"first": pair.first["model"], "second": pair.second["model"]}
    test |= {"difference": gain, "method": None, "interval": None, "p_value": None}
    if is_blind:
        verdict = {"first": "better", None: "cannot tell"}.get(blind.verdict, blind.verdict)
        return test | {"method": "blind A/B", "interval": blind.interval, "verdict": verdict}
    if not pair.shared:
        return test | {"verdict": "no task in common"}
    p_value = min(1.0, 2 * pair.p_value)
    verdict = "better" if p_value < level else "cannot tell"
    return test | {"method": "Fisher", "p_value": p_value, "verdict": verdict}


def trial_test(
    pair: TrialPair, earlier: TrialTest | None, config: PromotionConfig
) -> tuple[bool, str, TrialTest]:
    """Whether the first, the candidate, beats the champion, and why. They must share a task.

    Users add trials and ask again. So the k-th Fisher test of a pair is at the error rate divided
    by k (k + 1), and all of them together keep to it.
    """
    looks, blind = earlier["looks"] if earlier else 0, pair.blind_test(config.confidence)
    if blind.verdict or pair.is_all_blind:
        method, gain, p_value, won = "blind A/B", blind.difference, None, blind.verdict == "first"
        reason = f"In a blind A/B test: {ab_words(blind, 'the candidate', 'the champion')}."
    else:
        if not (earlier and earlier["method"] == "Fisher" and earlier["trials"] == pair.digest):
            looks += 1
        level = (1 - config.confidence) / (looks * (looks + 1))
        method, gain, p_value = "Fisher", pair.gain, pair.p_value
        won = gain > 0 and p_value < level
        reason = _fisher_words(pair, won, level, looks)
    if won and gain < (margin := margin_for(pair.rates[1], config)):
        won, reason = False, f"{reason} The gain is below the margin of {margin:.4g}."
    if worse := _worse_tasks(pair, config):
        won, reason = False, f"{reason} It is significantly worse on {listed(worse)}."
    if waived := [task for task in config.waive_tasks if task in pair.shared]:
        reason += f" You allowed it to be worse on {listed(waived)}."
    tasks = {each["task"] for each in itertools.chain(*pair.sides)} - pair.shared.keys()
    if names := sorted(task or "trials with no task" for task in tasks):
        reason += f" Left out, as only one of the two has trials there: {listed(names)}."
    test = TrialTest(method=method, gain=gain, p_value=p_value, looks=looks, trials=pair.digest)
    return won, reason, test


def _fisher_words(pair: TrialPair, won: bool, level: float, looks: int) -> str:
    totals = map(sum, zip(*(_counts(*rates) for rates in pair.shared.values()), strict=True))
    counts = "It succeeded in {:,} of {:,} real trials, and the champion in {:,} of {:,}"
    counts = counts.format(*totals)
    if pair.gain <= 0:
        return f"{counts}: no gain."
    gain = f"a gain of {pair.gain:.2f}" + (" within tasks" if len(pair.shared) > 1 else "")
    outcome = gain if won else f"cannot tell, as {gain} is not significant"
    needed = f"test {looks} of this pair needs under {level:.2g}"
    return f"{counts}: {outcome} (Fisher's exact p is {pair.p_value:.2g}, and {needed})."


def _worse_tasks(pair: TrialPair, config: PromotionConfig) -> list[str]:
    level = (1 - config.confidence) / len(pair.shared)
    return [
        f"{task} ({ours['success_rate']:.2f} against {theirs['success_rate']:.2f})"
        for task, (ours, theirs) in pair.shared.items()
        if task is not None
        and task not in config.waive_tasks
        and ours["success_rate"] < (1 - config.task_margin) * theirs["success_rate"]
        and fisher_p_value([_counts(theirs, ours)]) < level
    ]


def _counts(first: Rate, second: Rate) -> tuple[int, int, int, int]:
    return first["successes"], first["episodes"], second["successes"], second["episodes"]
