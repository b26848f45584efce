"""Intervals of estimated returns, and the tests that decide a promotion."""

import math
from collections.abc import Sequence

import numpy as np

from ...rl_core.base.comparison import difference, score_difference, sign_interval
from ...rl_core.base.errors import InputError
from ...rl_core.base.statistics import Interval
from ...rl_core.estimation.config import MAX_OOD_SHARE, Estimate
from ...rl_core.rollout.score_document import ScoreDocument
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import PairedTest

DEFAULT_MARGIN = 0.01  # of the champion's mean score


def estimated_difference(
    first: Sequence[Estimate], second: Sequence[Estimate], confidence: float
) -> tuple[float, Interval | None]:
    """Between two policies' seeds, all from the same logs. With no `second`, it is from 0.

    There is no interval if either has too many out-of-distribution steps.
    """
    ours = _draws(first)
    mean, interval = difference(ours, _draws(second) if second else 0 * ours[:1], confidence)
    if not interval or any(estimate["straying"] > MAX_OOD_SHARE for estimate in (*first, *second)):
        return mean, None
    (down, up), (their_down, their_up) = _bias(first), _bias(second)
    return mean, (interval[0] - down - their_up, interval[1] + up + their_down)


def _bias(estimates: Sequence[Estimate]) -> list[float]:
    return np.mean([e.get("bias", [0, 0]) for e in estimates] or [[0, 0]], axis=0).tolist()


def _draws(estimates: Sequence[Estimate]) -> np.ndarray:  # [seeds, members]
    """`difference` divides the variance by the number of columns. But a member is a draw of the
    whole estimate, so its deviation is scaled up to cancel that.
    """
    members = np.array([estimate["members"] for estimate in estimates])
    values = np.array([[estimate["value"]] for estimate in estimates])
    return values + (members - members.mean(1, keepdims=True)) * math.sqrt(members.shape[1])


def paired_test(
    candidate: ScoreDocument, champion: ScoreDocument, first_seed: int, config: PromotionConfig
) -> tuple[bool, str, PairedTest]:
    """Whether the candidate's scores beat the champion's on the same episodes, and why."""
    scores = np.array([candidate["scores"]]), np.array([champion["scores"]])
    measure, episodes = candidate["score_name"], candidate["episodes"]
    tasks = len(candidate.get("tasks", [""]))
    needed = math.floor(-math.log2(1 - config.confidence)) + 1  # wins, for an exact test to pass
    if episodes < needed and sign_interval(*scores, config.confidence):
        raise InputError(
            f"Each episode is only won, lost or tied, so {episodes} cannot show a gain with "
            f"{100 * config.confidence:g}% confidence. Raise promotion.episodes, or --episodes, "
            f"to at least {needed}."
        )
    gain, interval = score_difference(*scores, _two_sided(config), candidate.get("episode_tasks"))
    assert interval
    ours, theirs = candidate["mean_score"], champion["mean_score"]
    won, why = _decide(gain, interval[0], theirs, config)
    test: PairedTest = {
        "score_name": measure,
        "candidate_score": ours,
        "champion_score": theirs,
        "candidate_return": candidate["mean_return"],
        "champion_return": champion["mean_return"],
        "gain": gain,
        "least_gain": interval[0],
        "margin": margin_for(theirs, config),
        "confidence": config.confidence,
        "episodes": episodes // tasks,
        "seed": first_seed,
    }
    scored = f"It scored {ours:.4g} against {theirs:.4g} on {episodes} fresh episodes"
    scored += f" of {tasks} tasks" if tasks > 1 else ""
    return won, f"{scored}, by {measure}: {why}.", test


def estimated_test(
    candidate: Estimate, champion: Estimate, dataset: str, config: PromotionConfig
) -> tuple[bool, str]:
    """Likewise for two estimates from the same logs."""
    gain, interval = estimated_difference([candidate], [champion], _two_sided(config))
    if interval:
        won, why = _decide(gain, interval[0], champion["value"], config)
    else:
        ood = max(candidate["straying"], champion["straying"])
        won, why = False, f"cannot tell, as {ood:.0%} of one's steps are out of distribution"
    values = f"{candidate['value']:.4g} against {champion['value']:.4g}"
    reason = f"On '{dataset}', its return is estimated from the logs at {values}: {why}."
    return won, f"{reason} {candidate.get('left_out', '')}".strip()


def _decide(
    gain: float, least: float, champion: float, config: PromotionConfig
) -> tuple[bool, str]:
    margin = margin_for(champion, config)
    bound = f"at least {least:.4g} with {100 * config.confidence:g}% confidence"
    if gain <= 0:
        return False, "no gain"
    if least <= 0:
        return False, f"cannot tell, as the gain of {gain:.4g} is not significant ({bound})"
    won = gain >= margin
    side = "meets" if won else "is below"
    return won, f"a gain of {gain:.4g} ({bound}), which {side} the margin of {margin:.4g}"


def margin_for(champion: float, config: PromotionConfig) -> float:
    return DEFAULT_MARGIN * abs(champion) if config.margin is None else config.margin


def _two_sided(config: PromotionConfig) -> float:
    """The level whose interval starts at the one-sided bound."""
    return 2 * config.confidence - 1
