"""Learn from the steps where a person took over, and not from the mistakes that led to them.

As in Sirius (Liu et al., 2023), corrections make half of each batch, and the policy's last steps
before each takeover count as mistakes. Unlike there, mistakes get no weight at all, a correction is
drawn at most 20 times as often as another step, and a student that imitates also leaves out the
policy's own steps in episodes that did not succeed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..base.episode import INTERVENTION, EpisodeTable
from ..base.monitor import warn
from ..base.student_config import StudentConfig

MISTAKE_STEPS, MISTAKE_SECONDS = 15, 1.0  # a person's reaction time: the longer of the two
MAX_WEIGHT = 20  # so that a few corrections do not fill half of every batch


@dataclass(frozen=True)
class Corrections:
    taken_over: np.ndarray  # [steps] bool
    mistakes: np.ndarray  # [steps] bool

    def weights(self, steps: np.ndarray) -> np.ndarray | None:  # [N] -> [N]
        """How often to draw each, so that corrections are half. None if they need no help."""
        corrected = self.taken_over[steps]
        count, others = corrected.sum(), (~corrected).sum()
        if not 0 < count < others:
            return None
        return np.where(corrected, min(others / count, MAX_WEIGHT), 1.0)

    def learned(self, windows: np.ndarray, chunks: bool) -> np.ndarray:  # [..., K] steps -> bool
        """A chunk ends at its first mistake, as its later actions follow from that."""
        wrong = self.mistakes[windows]
        return ~(np.logical_or.accumulate(wrong, axis=-1) if chunks else wrong)


def find_corrections(
    tables: Sequence[EpisodeTable], config: StudentConfig, rate: float | None
) -> Corrections | None:
    """Of the tables end to end. None if they record no interventions, or the student opts out."""
    if not (config.corrections and any(INTERVENTION in table.extras for table in tables)):
        return None
    before = config.mistake_steps
    if before is None:
        before = max(MISTAKE_STEPS, round(MISTAKE_SECONDS * (rate or 0)))
    taken_over = [_taken_over(table) for table in tables]
    mistakes = [
        _before_takeovers(taken, table.step_offsets, before)
        # A student that learns from rewards needs the failures, to know what to avoid.
        | (~taken & _in_failed_rollouts(table) & config.imitates)
        for table, taken in zip(tables, taken_over, strict=True)
    ]
    found = Corrections(np.concatenate(taken_over), np.concatenate(mistakes))
    if found.mistakes.any():
        warn(
            f"Of {len(found.mistakes):,} steps, {found.taken_over.sum():,} are corrections. Left "
            f"out {found.mistakes.sum():,} as the policy's mistakes: they came within {before} "
            f"steps before a takeover{', or did not end in success' if config.imitates else ''}."
        )
    return found


def _taken_over(table: EpisodeTable) -> np.ndarray:  # [steps] bool
    steps = table.step_offsets[-1]
    marks = table.extras.get(INTERVENTION, np.zeros(steps))
    return np.count_nonzero(np.reshape(marks, (steps, -1)), axis=1) > 0


def _before_takeovers(taken_over: np.ndarray, offsets: np.ndarray, steps: int) -> np.ndarray:
    before = np.zeros_like(taken_over)
    for first, stop in pairwise(offsets):
        for start in first + 1 + np.flatnonzero(np.diff(taken_over[first:stop].astype(int)) > 0):
            before[max(first, start - steps) : start] = True
    return before & ~taken_over


def _in_failed_rollouts(table: EpisodeTable) -> np.ndarray:  # [steps] bool
    """An episode with the column is a policy's rollout; one without is a demonstration.

    Among rollouts with outcomes, one that has none was cut off, as by an emergency stop.
    """
    episodes = zip(table.has_intervention or (), table.successes or (), strict=False)
    outcomes = {episode: success for episode, (marked, success) in enumerate(episodes) if marked}
    failed = np.zeros(len(table.endings), bool)
    if any(success is not None for success in outcomes.values()):
        failed[[episode for episode, success in outcomes.items() if not success]] = True
    return failed.repeat(np.diff(table.step_offsets))
