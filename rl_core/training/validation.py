"""Decides which of a policy's weights are best, and whether they have reached the target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..base import seeds
from ..base.state import Stateful
from ..base.statistics import standard_error
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.instructing import instructed
from ..rollout.rollouts import evaluate
from ..rollout.tasks import Task

Weights = dict[str, Tensor]


def copy_weights(network: nn.Module) -> Weights:
    return {name: tensor.detach().cpu().clone() for name, tensor in network.state_dict().items()}


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """No dropout and no gradients."""
    was_training = network.training
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.train(was_training)


class Results(NamedTuple):
    """The first so many validation episodes, under one set of weights."""

    returns: list[float]
    scores: list[float]

    def metrics(self) -> dict[str, float]:
        mean_return, mean_score = float(np.mean(self.returns)), float(np.mean(self.scores))
        return {"validation_return": mean_return, "validation_score": mean_score}


class Target(NamedTuple):
    value: float
    of: Literal["returns", "scores"] = "returns"


class Validator(Stateful):
    """Every validation runs the same episodes in the same order, so comparisons are paired.

    It runs `episodes`, then doubles that, up to `confirm_episodes`, for as long as the weights
    could still reach the target or beat weights that were tested on more. The best weights are
    those with the highest `score`. With tasks, an episode's result is its seed's mean over them.
    """

    saved = ("best_weights", "best_returns", "best_scores")

    def __init__(
        self,
        envs: EnvPool | Sequence[Task],
        policy: NetworkPolicy,
        target: Target | None,
        episodes: int,
        confirm_episodes: int = 0,
        margin: float = 0.0,
        score: str = "return",
    ) -> None:
        self.envs, self.policy, self.target, self.margin = envs, policy, target, margin
        self.episodes, self.confirm_episodes = episodes, max(episodes, confirm_episodes)
        self.score = score
        self.best_weights: Weights = {}
        self.best_returns: list[float] = []
        self.best_scores: list[float] = []

    def validate(self) -> tuple[dict[str, float], bool]:
        """The present weights' metrics, and whether they confirm the target."""
        results = self._extend(Results([], []), self.episodes)
        while (count := len(results.scores)) < self.confirm_episodes:
            challenges_best = count < len(self.best_scores) and self._leads(results)
            if not (challenges_best or self._clears(results, margin=-1)):
                break
            results = self._extend(results, min(2 * count, self.confirm_episodes))
        confirmed = count == self.confirm_episodes and self._clears(results, self.margin)
        if confirmed or self._leads(results):
            self._note_best(copy_weights(self.policy), results)
        return results.metrics(), confirmed

    def keep_best(self) -> dict[str, float]:
        """Leave the best weights in the policy, and give their metrics on the whole set.

        The best of many short validations is biased upwards, so the last weights compete again.
        """
        last, best = copy_weights(self.policy), Results(self.best_returns, self.best_scores)
        self.policy.load_state_dict(self.best_weights)
        self._note_best(self.best_weights, self._extend(best, self.confirm_episodes))
        same = all(torch.equal(last[name], self.best_weights[name]) for name in last)
        if len(best.scores) < self.confirm_episodes and not same:
            self.policy.load_state_dict(last)
            results = self._extend(Results([], []), self.confirm_episodes)
            if self._leads(results):
                self._note_best(last, results)
            self.policy.load_state_dict(self.best_weights)
        return Results(self.best_returns, self.best_scores).metrics()

    def _extend(self, results: Results, episodes: int) -> Results:
        if not (reset_seeds := seeds.VALIDATION[len(results.scores) : episodes]):
            return results
        with eval_mode(self.policy):
            more = self._run(reset_seeds)
        return Results(results.returns + more.returns, results.scores + more.scores)

    def _run(self, reset_seeds: Sequence[int]) -> Results:
        if isinstance(self.envs, EnvPool):
            outcomes = evaluate(self.envs, self.policy, reset_seeds, score=self.score)
            return Results(outcomes.returns, outcomes.scores)
        by_task = []
        for task in self.envs:
            with EnvPool(task.env) as pool:  # one task's envs at a time, for memory's sake
                policy = instructed(pool, self.policy, task.instructions)
                outcomes = evaluate(pool, policy, reset_seeds, score=self.score)
            by_task.append([outcomes.returns, outcomes.scores])
        return Results(*np.mean(by_task, axis=0).tolist())

    def _note_best(self, weights: Weights, results: Results) -> None:
        self.best_weights, (self.best_returns, self.best_scores) = weights, results

    def _clears(self, results: Results, margin: float) -> bool:
        """Whether the mean, less so many standard errors, reaches the target."""
        if self.target is None:
            return False
        values = getattr(results, self.target.of)
        return bool(np.mean(values) - margin * standard_error(values) >= self.target.value)

    def _leads(self, results: Results) -> bool:
        shared = min(len(results.scores), len(self.best_scores))
        return sum(results.scores[:shared]) >= sum(self.best_scores[:shared])
