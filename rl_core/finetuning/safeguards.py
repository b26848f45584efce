"""Compares a fine-tuned policy with its start: while it trains, and before it is kept."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..base.state import Stateful
from ..base.statistics import t_interval

WINDOW, WINDOW_ROUNDS = 20, 4  # so many episodes count as recent, or fewer if they are long
TOLERANCE = 0.1  # of the start's mean
FALL = 1.5  # standard errors below that
MOST_CAUTION = 64.0


class CollapseGuard(Stateful):
    """`caution` divides the noise, and the residual after each round.

    A fall doubles it, and it fades while the policy keeps up with its start.
    """

    saved = ("episodes", "recent", "caution", "falls")

    def __init__(self, start: Callable[[int], Sequence[float]], most_episodes: int) -> None:
        """`start` gives the start's results on so many episodes."""
        self.start, self.most_episodes = start, most_episodes
        self.episodes, self.recent = min(WINDOW, most_episodes), list[float]()
        self.caution, self.falls = 2.0, 0

    def watch(self, results: Sequence[float]) -> None:
        """Takes a round's results. After a fall, it starts counting again."""
        if not results:
            return
        window = min(max(WINDOW, len(results)), WINDOW_ROUNDS * len(results))
        self.recent = [*self.recent, *results][-window:]
        if self._is_below(FALL):  # or the start was lucky, which more of its episodes would show
            self.episodes = min(self.episodes + WINDOW, self.most_episodes)
        if self._is_below(FALL):
            self.recent, self.falls = [], self.falls + 1
            self.caution = min(MOST_CAUTION, 2 * self.caution)
        elif not self._is_below(0.5):
            self.caution = max(1.0, self.caution / 1.2)

    def _is_below(self, standard_errors: float) -> bool:
        start = self.start(self.episodes)
        error = np.std(start) * math.sqrt(1 / len(start) + 1 / len(self.recent))
        tolerated = TOLERANCE * abs(np.mean(start)) + standard_errors * error
        return bool(np.mean(self.recent) < np.mean(start) - tolerated)


def is_better(
    gains: Sequence[float],  # in what it learned from, on each of the episodes that both ran
    score_gains: Sequence[float],  # likewise in `evaluation.score`, which may be the same
    last_look: bool,
) -> bool | None:
    """None if more episodes are needed. Earlier looks ask for more certainty than the last."""
    low, high = t_interval(gains, 0.8 if last_look else 0.98) or (0, 0)
    lowest_score, highest_score = t_interval(score_gains, 0.9) or (0, 0)
    if last_look:
        return low > 0 and highest_score >= 0
    # A few episodes can miss rare failures that cost much score, so it must be clearly no worse.
    return False if high < 0 else (low > 0 and lowest_score >= 0) or None
