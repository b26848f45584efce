"""Compares a fine-tuned policy with its start: while it trains, and before it is kept."""

import math
from collections.abc import Sequence

import numpy as np

from ..base.state import Stateful
from ..base.statistics import t_interval

WINDOW = 20  # episodes
TOLERATED_FALL = 0.1  # of the start's mean, beside what chance explains
STANDARD_ERRORS = 1.5
MOST_CAUTION = 64.0


class CollapseGuard(Stateful):
    """`caution` divides the noise and multiplies the penalty. A fall doubles it, and it fades."""

    saved = ("recent", "caution", "falls")

    def __init__(self, start: Sequence[float]) -> None:
        self.mean, self.deviation, self.count = np.mean(start), np.std(start), len(start)
        self.recent: list[float] = []
        self.caution, self.falls = 2.0, 0

    def has_fallen(self, results: Sequence[float]) -> bool:
        """Takes a round's results. After a fall, it starts counting again."""
        if not results:
            return False
        self.recent = [*self.recent, *results][-max(WINDOW, len(results)) :]
        error = self.deviation * math.sqrt(1 / self.count + 1 / len(self.recent))
        lowest = self.mean - TOLERATED_FALL * abs(self.mean) - STANDARD_ERRORS * error
        if fell := bool(np.mean(self.recent) < lowest):
            self.recent, self.falls = [], self.falls + 1
        self.caution = min(MOST_CAUTION, 2 * self.caution) if fell else max(1, self.caution / 1.1)
        return fell


def is_better(
    gains: Sequence[float],  # in what it learned from, on each of the episodes that both ran
    score_gains: Sequence[float],  # likewise in `evaluation.score`, which may be the same
    last_look: bool,
) -> bool | None:
    """None if more episodes are needed. Earlier looks ask for more certainty than the last."""
    low, high = t_interval(gains, 0.8 if last_look else 0.98) or (0, 0)
    if not last_look:
        return False if high < 0 else (low > 0 and float(np.mean(score_gains)) >= 0) or None
    _, highest_score = t_interval(score_gains, 0.9) or (0, 0)
    return low > 0 and highest_score >= 0
