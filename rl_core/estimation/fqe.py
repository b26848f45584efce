"""Fitted Q evaluation (Le et al., 2019): a policy's return, from steps that others logged.

Q_h(s, a) is the return of h steps that begin with a in s and then follow the policy. Each backup
regresses Q_h on r + Q_(h-1)(s', policy(s')), and the estimate is Q_horizon at the first states.

Unlike the paper: nothing is discounted, so that the estimate stands beside the logs' own returns;
each regression starts from the last one's network, and ends by solving for its output layer, as
the errors of gradient steps would add up over the backups; and several critics, each with its own
weights on the episodes (Rubin's Bayesian bootstrap), give an interval.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.monitor import Monitor
from ..base.policy import Policy
from ..base.statistics import t_critical
from ..nets.optimizer import Optimizer
from ..training.randomness import DefaultGenerators
from .config import Estimate, EstimateConfig
from .logs import Logs, read_logs

BATCH_SIZE, LR, RIDGE = 256, 3e-3, 1e-5
FIRST_UPDATES = 500  # the first regression starts from nothing
NEIGHBOURS, PROBES = 20, 2000


def backup(
    rewards: Tensor,  # [..., B]
    terminated: Tensor,  # [..., B] bool; False at a time limit
    next_values: Tensor,  # [..., B]
    reach: tuple[float, float],  # the least and the most that the steps after could earn
) -> Tensor:
    return rewards + next_values.clamp(*reach) * ~terminated


def least_squares(features: Tensor, targets: Tensor) -> Tensor:  # [K, B, F], [K, B] -> [K, F, 1]
    gram = (features.mT @ features).double() / features.shape[1]
    moments = (features.mT @ targets[..., None]).double() / features.shape[1]
    return torch.linalg.solve(gram + RIDGE * torch.eye(gram.shape[1]), moments).float()


class Critics(nn.Module):
    """K independent networks, run as one batched product."""

    def __init__(self, inputs: int, hidden: Sequence[int], members: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for a, b in pairwise([inputs, *hidden, 1]):
            self.weights.append(torch.empty(members, a, b).uniform_(-1, 1) / math.sqrt(a))
            self.biases.append(torch.empty(members, 1, b).uniform_(-1, 1) / math.sqrt(a))
        self.optimizer = Optimizer(self.parameters(), LR, taped=True)
        # Q is the network's output times `spread`, plus `mean`, plus a linear correction.
        self.mean, self.spread = torch.zeros(members, 1), torch.zeros(members, 1)
        self.readout = torch.zeros(members, hidden[-1], 1)
        self.centre = torch.zeros(members, 1, hidden[-1])

    def features(self, x: Tensor) -> Tensor:  # [K, B, inputs] -> [K, B, hidden[-1]]
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[:-1]:
            x = F.silu(torch.baddbmm(bias, x, weight))
        return x

    @torch.no_grad()
    def values(self, x: Tensor) -> Tensor:  # [K, B, inputs] -> [K, B]
        return self.mean + self.spread * ((self.features(x) - self.centre) @ self.readout)[..., 0]

    def fit(self, x: Tensor, targets: Tensor) -> None:  # [K, B, inputs], [K, B]
        self.mean, self.spread = targets.mean(1, keepdim=True), targets.std(1, keepdim=True)
        targets = (targets - self.mean) / self.spread.clamp(min=1e-6)
        for inputs, wanted in zip(
            x.split(BATCH_SIZE, 1), targets.split(BATCH_SIZE, 1), strict=True
        ):
            self.optimizer.minimize(
                self._loss, {"x": inputs.contiguous(), "y": wanted.contiguous()}
            )
        with torch.no_grad():
            features = self.features(x)
            self.centre = features.mean(1, keepdim=True)
            self.readout = least_squares(features - self.centre, targets)

    def _loss(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = (self.features(batch["x"]) * self.weights[-1].mT).sum(2) + self.biases[-1][..., 0]
        return {"loss": (outputs - batch["y"]).square().mean()}


def fitted_values(logs: Logs, weights: Tensor, config: EstimateConfig, monitor: Monitor) -> Tensor:
    """Each member's Q_horizon [K, starts], under its `weights` [K, S] on the stretches."""
    unit = float(logs.rewards.abs().max()) or 1.0
    rewards = (logs.rewards / unit).float()
    inputs = torch.cat([logs.states, logs.actions], dim=1)
    next_inputs = torch.cat([logs.next_states, logs.next_chosen], dim=1)
    shares = (weights[:, logs.stretch] * logs.usable).cumsum(1)
    critics = Critics(inputs.shape[1], config.hidden, len(weights))
    worst, best = float(rewards.min()), float(rewards.max())
    if logs.terminated.any():  # after which nothing is earned
        worst, best = min(worst, 0), max(best, 0)

    for done in range(logs.horizon):
        count = BATCH_SIZE * (config.updates if done else FIRST_UPDATES)
        draws = torch.rand(len(weights), count, dtype=torch.float64) * shares[:, -1:]
        rows = torch.searchsorted(shares, draws, right=True)  # [K, count]
        future = critics.values(next_inputs[rows])
        targets = backup(rewards[rows], logs.terminated[rows], future, (done * worst, done * best))
        critics.fit(inputs[rows], targets)
        monitor.progress(done + 1, logs.horizon)

    firsts = torch.cat([logs.states, logs.chosen], dim=1)[logs.starts].expand(len(weights), -1, -1)
    return critics.values(firsts).clamp(logs.horizon * worst, logs.horizon * best).double() * unit


def straying(logs: Logs) -> float:
    """The share of logged states in which the policy acts unlike the logs do in the nearest states.

    Unlike is further than 95% of the logged actions are from those of their own neighbours.
    """
    probes = torch.linspace(0, len(logs.states) - 1, min(PROBES, len(logs.states))).long()
    gaps = []
    for rows in probes.split(100):
        distances = torch.cdist(logs.states[rows], logs.states)
        distances[logs.stretch[rows, None] == logs.stretch] = math.inf  # or it would find itself
        count = min(NEIGHBOURS, int(distances.isfinite().sum(1).min()))
        near = logs.actions[distances.topk(count, largest=False).indices]  # [B, count, A]
        both = torch.stack([logs.actions[rows], logs.chosen[rows]])  # [2, B, A]
        gaps.append((both[:, :, None] - near).abs().amax(3).amin(2))
    logged, chosen = torch.cat(gaps, dim=1)
    # Within a twentieth of the range is always near, and another choice never is.
    return float((chosen > logged.quantile(0.95).clamp(0.1, 1)).float().mean())


def estimate_return(
    policy: Policy,
    table: EpisodeTable,
    config: EstimateConfig | None = None,
    monitor: Monitor | None = None,
) -> Estimate:
    """Every policy gets the same random numbers, so that two estimates can be paired."""
    if table.rewards is None:
        raise InputError("An estimate needs rewards, which these demos do not record.")
    config = config or EstimateConfig()
    logs = read_logs(table, policy, config)
    with DefaultGenerators(0):
        stretches = int(logs.stretch[-1]) + 1
        weights = torch.empty(config.members, stretches, dtype=torch.float64).exponential_()
        values = fitted_values(logs, weights, config, monitor or Monitor())
    begun = logs.stretch[logs.starts]
    earned = weights.new_zeros(stretches).index_add(0, logs.stretch, logs.rewards)[begun]
    shares = weights[:, begun] / weights[:, begun].sum(1, keepdim=True)
    members, value = (values * shares).sum(1), float(values.mean())
    # A member is a draw of the whole estimate, so their spread is not divided by their number.
    half = t_critical(config.members - 1, 0.95) * float(members.std())
    return {
        "value": value,
        "low": value - half,
        "high": value + half,
        "members": members.tolist(),
        "straying": straying(logs),
        "logged": float(earned.mean()),
        "logged_members": (shares @ earned).tolist(),
        "horizon": logs.horizon,
    }
