"""An ensemble of networks that predict a step's change of state, reward and termination."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.monitor import Monitor
from ..nets.optimizer import Optimizer, lr_multiplier
from ..nets.tape import verify_tapes
from .config import UPDATES_PER_ROUND
from .logs import CONTINUES, IS_CUT, TERMINATES, Logs

BATCH_SIZE, LR, LASSO = 128, 1e-2, 0.1
LAGS = 8
VALIDATION_SIZE, VALIDATE_EVERY = 4096, 50
MIN_VARIANCE = 0.01  # or the output that is easiest to predict would take all the gradient


class Prediction(NamedTuple):
    change: np.ndarray  # [..., F] of the state, if the episode continues
    rewards: np.ndarray  # [..., 3] for each kind of step
    termination: np.ndarray  # [...] its probability
    hidden: np.ndarray  # [..., H] the last hidden layer


def history(
    time: np.ndarray,  # [...] from 0 to 1
    last_actions: Sequence[np.ndarray],  # LAGS of [..., A], newest first; 0 before the start
    mean_action: np.ndarray,  # [..., A] so far
    last_change: np.ndarray,  # [..., F]
) -> np.ndarray:
    """What an observation often leaves out: the clock, delayed actions, a velocity."""
    time, known = time[..., None], time[..., None] > 0
    parts = [2 * time.clip(max=1) - 1, ~known, *last_actions, mean_action, known * last_change]
    return np.concatenate(parts, axis=-1, dtype=np.float32)


class Ensemble(nn.Module):
    """K independent networks, run as one batched product. Inputs are [state, action, history]."""

    def __init__(self, logs: Logs, hidden: Sequence[int], members: int) -> None:
        super().__init__()
        now = np.concatenate([logs.states, logs.actions], axis=1)
        change, kinds = logs.next_states - logs.states, logs.kinds
        step, totals = logs.step[:, None], logs.actions.cumsum(0, dtype=np.float64) - logs.actions
        past = history(
            logs.step / logs.sizes.max(),
            [np.roll(logs.actions, lag, axis=0) * (step >= lag) for lag in range(1, LAGS + 1)],
            (totals - totals[np.arange(len(totals)) - logs.step]) / step.clip(min=1),
            np.roll(change, 1, axis=0),
        )
        self.inputs = np.concatenate([now, past], axis=1)
        self.history_from, self.width = now.shape[1], hidden[-1]

        # The networks learn what a linear fit leaves of the change, in units of its spread.
        continues = kinds == CONTINUES
        x = np.column_stack([now, np.ones(len(now))])[continues]
        gram = x.T @ x + 0.01 * np.eye(x.shape[1])
        self.linear = np.linalg.solve(gram, x.T @ change[continues]).astype(np.float32)
        left = (change - self._linear(now)) * continues[:, None]
        self.change_scale = np.sqrt(np.square(left).sum(0) / max(1, len(x))) + 1e-4
        by_kind = [
            logs.rewards[kinds == kind] if kind in kinds else np.zeros(1) for kind in range(3)
        ]
        self.reward_mean, self.reward_scale = np.array([(r.mean(), r.std()) for r in by_kind]).T
        reward = (logs.rewards - self.reward_mean[kinds]) / (self.reward_scale[kinds] + 1e-30)
        self.termination_rate = (kinds == TERMINATES).sum() / max(1, (kinds != IS_CUT).sum())
        columns = {"change": left / self.change_scale, "reward": reward, "kind": np.eye(3)[kinds]}
        self.data = {k: torch.from_numpy(v).float() for k, v in columns.items()}
        self.data["inputs"] = torch.from_numpy(self.inputs)

        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for a, b in pairwise([self.inputs.shape[1], *hidden, change.shape[1] + 4]):
            self.weights.append(torch.empty(members, a, b).uniform_(-1, 1) / math.sqrt(a))
            self.biases.append(torch.empty(members, 1, b).uniform_(-1, 1) / math.sqrt(a))
        with torch.no_grad():
            self.weights[0][:, self.history_from :] = 0
            self.biases[-1][..., -1] = torch.tensor(self.termination_rate).logit(1e-9)

    def forward(self, x: Tensor, members: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Outputs, and the last hidden layer, from [members, B, inputs]."""
        layers = [(w[members], b[members]) for w, b in zip(self.weights, self.biases, strict=True)]
        for weight, bias in layers[:-1]:
            x = F.silu(torch.baddbmm(bias, x, weight))
        return torch.baddbmm(layers[-1][1], x, layers[-1][0]), x

    @torch.no_grad()
    def predict(self, inputs: np.ndarray, members: slice = slice(None)) -> Prediction:
        outputs, hidden = self(torch.from_numpy(inputs), members)
        change, rewards = outputs[..., :-4].numpy(), outputs[..., -4:-1].numpy()
        return Prediction(
            change=self._linear(inputs[..., : self.history_from]) + change * self.change_scale,
            rewards=self.reward_mean + rewards * self.reward_scale,
            termination=outputs[..., -1].sigmoid().numpy() * (self.termination_rate > 0),
            hidden=hidden.numpy(),
        )

    @torch.no_grad()
    def history_axes(self) -> np.ndarray:  # [K, history, 2]
        """The two directions of the history that each member uses most, scaled by that use."""
        now, past = self.weights[0].tensor_split([self.history_from], dim=1)
        u, s, _ = torch.linalg.svd(past, full_matrices=False)
        return (u[..., :2] * s[:, None, :2] / now.norm(dim=2).amax(1)[:, None, None]).numpy()

    def fit(self, training: np.ndarray, rounds: int, monitor: Monitor) -> None:
        """Member k learns from the rows `training[k]`, and keeps its best weights on the rest."""
        optimizer = Optimizer(self.parameters(), LR, taped=True)
        updates = rounds * UPDATES_PER_ROUND
        held_out = self._batch(_draw(~training, VALIDATION_SIZE))
        least = torch.full((len(training),), math.inf)
        best = {name: weights.clone() for name, weights in self.state_dict().items()}
        for done in range(0, updates, VALIDATE_EVERY):
            for rows in _draw(training, VALIDATE_EVERY * BATCH_SIZE).split(BATCH_SIZE, dim=1):
                optimizer.lr = LR * lr_multiplier(optimizer.steps, updates, warmup=50, cosine=True)
                optimizer.minimize(self._objective, self._batch(rows))
            with torch.no_grad():
                losses = self._losses(held_out)
            for name, weights in self.state_dict().items():
                best[name][losses < least] = weights[losses < least]
            least = torch.fmin(least, losses)
            monitor.progress(done + VALIDATE_EVERY, updates)
        verify_tapes()
        self.load_state_dict(best)

    def _losses(self, batch: Mapping[str, Tensor]) -> Tensor:  # [K]
        """Negative log-likelihoods, with each output's variance fitted to the batch."""
        outputs, kind = self(batch["inputs"])[0], batch["kind"]  # [K, B, F + 4], [K, B, 3]
        change = ((outputs[..., :-4] - batch["change"]).square() * kind[..., :1]).mean(1)
        reward = ((outputs[..., -4:-1] * kind).sum(2) - batch["reward"]).square().mean(1)
        termination = F.binary_cross_entropy_with_logits(
            outputs[..., -1], kind[..., TERMINATES], 1 - kind[..., IS_CUT], reduction="none"
        ).mean(1)
        rarity = max(self.termination_rate, 1e-3) ** -0.5
        change, reward = (change + MIN_VARIANCE).log().mean(1), (reward + MIN_VARIANCE).log()
        return change + reward + 2 * rarity * termination

    def _objective(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # A group lasso, so that the history is used only where the state does not suffice.
        lasso = (self.weights[0][:, self.history_from :].square().sum(2) + 1e-8).sqrt().sum()
        return {"loss": self._losses(batch).sum() + LASSO * lasso}

    def _batch(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: column[rows] for name, column in self.data.items()}

    def _linear(self, now: np.ndarray) -> np.ndarray:
        return now @ self.linear[:-1] + self.linear[-1]


def _draw(allowed: np.ndarray, count: int) -> Tensor:  # [K, N] bool -> [K, count] rows
    candidates = (torch.from_numpy(np.flatnonzero(own)) for own in allowed)
    return torch.stack([rows[torch.randint(len(rows), (count,))] for rows in candidates])
