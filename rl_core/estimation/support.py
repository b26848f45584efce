"""Which steps are out of the logs' distribution, so that a model of the logs can only guess."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F

from ..nets.networks import MLP
from ..nets.optimizer import Optimizer, lr_multiplier
from ..nets.tape import verify_tapes
from .config import UPDATES_PER_ROUND
from .logs import CONTINUES, Logs

MAX_UPDATES, BATCH_SIZE, LR = 1000, 256, 1e-2
PROBES = 4000
RARE = 0.01  # the share of the logs' own steps that each test may flag
MIN_RATIO = 0.05  # of an action's density in a state, to its density over all states


class Support:
    """A step is out if its state or action is far from all logged ones, or if the two are not
    seen together. A classifier tells that, trained on logged pairs against shuffled ones.
    """

    def __init__(self, logs: Logs, rounds: int) -> None:
        self.logs, self.known = logs, logs.segment % 2 == 0
        updates = min(rounds * UPDATES_PER_ROUND, MAX_UPDATES)
        self.classifier = MLP(logs.observed.size + logs.acted.size, (64, 64), 1)
        optimizer = Optimizer(self.classifier.parameters(), LR, taped=True)
        states, actions = (torch.from_numpy(x[self.known]) for x in (logs.states, logs.actions))
        for update, rows in enumerate(torch.randint(len(states), (updates, BATCH_SIZE))):
            optimizer.lr = LR * lr_multiplier(update, updates, warmup=50, cosine=True)
            optimizer.minimize(self._loss, {"states": states[rows], "actions": actions[rows]})
        verify_tapes()
        unseen = self._log_ratio(logs.states[~self.known], logs.actions[~self.known])
        self.least_log_ratio = min(np.log(MIN_RATIO), np.quantile(unseen, RARE))

    def ood_share(self, states: np.ndarray, actions: np.ndarray, last_states: np.ndarray) -> float:
        """The share of a policy's steps that are out. Where much of the reward comes at the end, it
        may be the share of its last states that are unlike the logs' last states.
        """
        logs, everywhere = self.logs, np.ones(len(self.known), bool)
        out = self._log_ratio(states, actions) < self.least_log_ratio
        observed, acted = logs.observed.coordinates, logs.acted.coordinates
        out |= self._far(observed(states), observed(logs.states), everywhere)
        out |= self._far(acted(actions), acted(logs.actions), everywhere)
        ends_out = self._far(observed(last_states), observed(logs.states), logs.kinds != CONTINUES)
        ranges = np.ptp(logs.reward_bounds, axis=1)
        at_the_end = (
            ends_out.mean() * ranges[1] / ranges.sum() if len(ends_out) and ranges[1] else 0
        )
        return float(max(out.mean(), at_the_end))

    def _far(self, points: np.ndarray, logged: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Further from half of the logs than nearly all of the other half are."""
        known, unseen = logged[among & self.known], logged[among & ~self.known]
        if not len(known) or not len(unseen):
            return np.zeros(len(points), bool)
        tree = KDTree(np.unique(known, axis=0))
        usual = np.quantile(tree.query(unseen[:: 1 + len(unseen) // PROBES])[0], 1 - RARE)
        return np.isinf(tree.query(points, distance_upper_bound=max(1.5 * usual, 0.2))[0])

    @torch.no_grad()
    def _log_ratio(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.classifier(torch.from_numpy(np.concatenate([states, actions], 1)))[:, 0].numpy()

    def _loss(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logged, shuffled = (
            self.classifier(torch.cat([batch["states"], actions], dim=1))
            for actions in (batch["actions"], batch["actions"].roll(1, dims=0))
        )
        return {"loss": (F.softplus(-logged) + F.softplus(shuffled)).mean()}
