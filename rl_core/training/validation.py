"""Decides which of a policy's weights are best, and whether they have reached the target."""

from collections.abc import Iterator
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
from ..rollout.rollouts import evaluate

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


class Played(NamedTuple):
    """The first so many validation episodes, under one set of weights."""

    returns: list[float]
    scores: list[float]


class Target(NamedTuple):
    value: float
    of: Literal["returns", "scores"] = "returns"


class Validator(Stateful):
    """Every validation plays the same episodes in the same order, so comparisons are paired.

    It plays `episodes`, then doubles that, up to `confirm_episodes`, for as long as the weights
    could still reach the target or beat weights that were tested on more. The best weights are
    those with the highest `score`.
    """

    saved = ("best_weights", "best_returns", "best_scores")

    def __init__(
        self,
        pool: EnvPool,
        policy: NetworkPolicy,
        target: Target | None,
        episodes: int,
        confirm_episodes: int = 0,
        margin: float = 0.0,
        score: str = "return",
    ) -> None:
        self.pool, self.policy, self.target, self.margin = pool, policy, target, margin
        self.episodes, self.confirm_episodes = episodes, max(episodes, confirm_episodes)
        self.score = score
        self.best_weights: Weights = {}
        self.best_returns: list[float] = []
        self.best_scores: list[float] = []

    def validate(self, played: Played | None = None) -> tuple[dict[str, float], bool]:
        """The present weights' metrics, and whether they confirm the target.

        `played` is their first episodes, if those were played elsewhere.
        """
        played = self._play(played or Played([], []), self.episodes)
        while (count := len(played.scores)) < self.confirm_episodes and (
            self._clears(played, margin=-1)
            or (count < len(self.best_scores) and self._leads(played))
        ):
            played = self._play(played, min(2 * count, self.confirm_episodes))
        confirmed = count == self.confirm_episodes and self._clears(played, self.margin)
        if confirmed or self._leads(played):
            self._note_best(copy_weights(self.policy), played)
        return self._metrics(played), confirmed

    def keep_best(self) -> dict[str, float]:
        """Leave the best weights in the policy, and give their metrics on the whole set.

        The best of many short validations is partly luck, so the last weights compete again.
        """
        last, best = copy_weights(self.policy), Played(self.best_returns, self.best_scores)
        self.policy.load_state_dict(self.best_weights)
        self._note_best(self.best_weights, self._play(best, self.confirm_episodes))
        same = all(torch.equal(last[name], self.best_weights[name]) for name in last)
        if len(best.scores) < self.confirm_episodes and not same:
            self.policy.load_state_dict(last)
            if self._leads(played := self._play(Played([], []), self.confirm_episodes)):
                self._note_best(last, played)
            self.policy.load_state_dict(self.best_weights)
        return self._metrics(Played(self.best_returns, self.best_scores))

    def _play(self, played: Played, total: int) -> Played:
        if not (starts := seeds.VALIDATION[len(played.scores) : total]):
            return played
        with eval_mode(self.policy):
            more = evaluate(self.pool, self.policy, starts, score=self.score)
        return Played(played.returns + more.returns, played.scores + more.scores)

    def _note_best(self, weights: Weights, played: Played) -> None:
        self.best_weights, (self.best_returns, self.best_scores) = weights, played

    def _metrics(self, played: Played) -> dict[str, float]:
        score = {} if self.score == "return" else {"validation_score": np.mean(played.scores)}
        means = {"validation_return": np.mean(played.returns)} | score
        return {name: float(mean) for name, mean in means.items()}

    def _clears(self, played: Played, margin: float) -> bool:
        """Whether the mean, less so many standard errors, reaches the target."""
        if self.target is None:
            return False
        values = played.returns if self.target.of == "returns" else played.scores
        return bool(np.mean(values) - margin * standard_error(values) >= self.target.value)

    def _leads(self, played: Played) -> bool:
        shared = min(len(played.scores), len(self.best_scores))
        return sum(played.scores[:shared]) >= sum(self.best_scores[:shared])
