"""Decides which of a policy's weights are best, and whether they have reached the target."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ..base import seeds
from ..base.state import Stateful
from ..base.statistics import standard_error
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..play.rollouts import evaluate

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


class Validator(Stateful):
    """Every validation plays the same episodes in the same order, so comparisons are paired.

    It plays `episodes`, then doubles that, up to `confirm_episodes`, for as long as the weights
    could still reach the target or beat weights that were tested on more.
    """

    saved = ("best_weights", "best_returns")

    def __init__(
        self,
        pool: EnvPool,
        policy: NetworkPolicy,
        target: float | None,
        episodes: int,
        confirm_episodes: int = 0,
        margin: float = 0.0,
    ) -> None:
        self.pool, self.policy, self.target, self.margin = pool, policy, target, margin
        self.episodes, self.confirm_episodes = episodes, max(episodes, confirm_episodes)
        self.best_weights: Weights = {}
        self.best_returns: list[float] = []

    @property
    def best_return(self) -> float:
        return float(np.mean(self.best_returns))

    def validate(self) -> tuple[float, bool]:
        """The mean return of the present weights, and whether they confirm the target."""
        returns = self._play([], self.episodes)
        while len(returns) < self.confirm_episodes and (
            self._in_reach(returns)
            or (len(returns) < len(self.best_returns) and self._leads(returns))
        ):
            returns = self._play(returns, min(2 * len(returns), self.confirm_episodes))
        mean = float(np.mean(returns))
        confirmed = (
            self.target is not None
            and len(returns) == self.confirm_episodes
            and mean - self.margin * standard_error(returns) >= self.target
        )
        if confirmed or self._leads(returns):
            self.best_weights, self.best_returns = copy_weights(self.policy), returns
        return mean, confirmed

    def keep_best(self) -> None:
        """Leave the best weights in the policy, scored on the whole set.

        The best of many short validations is partly luck, so the last weights compete again.
        """
        last = copy_weights(self.policy)
        self.policy.load_state_dict(self.best_weights)
        tested = len(self.best_returns)
        self.best_returns = self._play(self.best_returns, self.confirm_episodes)
        same = all(torch.equal(last[name], self.best_weights[name]) for name in last)
        if tested < self.confirm_episodes and not same:
            self.policy.load_state_dict(last)
            returns = self._play([], self.confirm_episodes)
            if self._leads(returns):
                self.best_weights, self.best_returns = last, returns
            self.policy.load_state_dict(self.best_weights)

    def _play(self, returns: list[float], total: int) -> list[float]:
        with eval_mode(self.policy):
            more = evaluate(self.pool, self.policy, seeds.VALIDATION[len(returns) : total])
        return returns + more.returns

    def _in_reach(self, returns: list[float]) -> bool:
        hopeful = np.mean(returns) + standard_error(returns)
        return self.target is not None and bool(hopeful >= self.target)

    def _leads(self, returns: list[float]) -> bool:
        shared = min(len(returns), len(self.best_returns))
        return sum(returns[:shared]) >= sum(self.best_returns[:shared])
