"""A policy's results on the first validation episodes, which the tasks share out."""

import math
import sys
from collections.abc import Sequence
from itertools import product

from ..base import seeds
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.instructing import instructed
from ..rollout.rollouts import evaluate

MOST_ENVS = 16  # side by side

Envs = Sequence[tuple[EnvPool, Sequence[str]]]  # each task's, with its instructions


class Validation:
    def __init__(self, policy: NetworkPolicy, envs: Envs, score: str) -> None:
        self.policy, self.envs, self.score = policy, envs, score
        self.returns, self.scores = list[float](), list[float]()
        self.lengths, self.successes = list[int](), list[bool]()
        self.reports_success = False

    def extend(self, episodes: int) -> None:
        """To at least so many in all. The tasks take turns, so any two policies' are paired."""
        each = slice(len(self.scores) // len(self.envs), math.ceil(episodes / len(self.envs)))
        if not (reset_seeds := seeds.VALIDATION[each]):
            return
        by_task = [
            evaluate(
                pool,
                instructed(pool, self.policy, sentences),
                reset_seeds,
                MOST_ENVS,
                score=self.score,
            )
            for pool, sentences in self.envs
        ]
        for i, task in product(range(len(reset_seeds)), by_task):
            self.returns.append(task.returns[i])
            self.scores.append(task.scores[i])
            self.lengths.append(task.lengths[i])
            self.successes.append(bool(task.successes) and task.successes[i])
            self.reports_success |= bool(task.successes)

    def results(self, success: bool, longest: int = sys.maxsize) -> list[float]:
        """Each episode's return; or whether it succeeded, within so many steps."""
        if not success:
            return self.returns
        return [
            float(s and n <= longest) for s, n in zip(self.successes, self.lengths, strict=True)
        ]
