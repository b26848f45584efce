"""A simulator that is learned from the logs.

A step is a network's prediction, plus what that missed on a logged step nearby. So noise of any
shape is kept, and where states repeat, as on a grid, the model is the logs' own counts. Each member
takes its network from a random half of the episodes and its residuals from the other half
(cross-fitting), so the members differ by about as much as estimates from other logs would.
"""

import numpy as np
from scipy.spatial import KDTree

from ..base.monitor import Monitor
from ..nets.tape import retry_without_tapes
from ..training.randomness import DefaultGenerators
from .config import EstimateConfig
from .logs import CONTINUES, IS_CUT, TERMINATES, Logs
from .networks import Ensemble
from .support import Support

NEIGHBOURS = 12
PENALTIES = 10.0 ** np.arange(-4, 6)


def ridge(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:  # [B, F], [B] -> [F], error
    """The weights at the penalty whose leave-one-out error is the least."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    shrink = s**2 / (s**2 + PENALTIES[:, None])  # [P, rank]
    leverage = shrink @ u.T**2 + 1 / len(y)  # [P, B]; both are centred
    errors = np.square((y - (shrink * (y @ u)) @ u.T) / (1 - leverage).clip(min=1e-9)).mean(1)
    return (s / (s**2 + PENALTIES[errors.argmin()]) * (y @ u)) @ vt, float(errors.min())


class Residuals:
    """What one member's network missed on its held-out steps of one kind.

    A last step's reward may be for the whole episode, which its state does not show. So it is also
    regressed on a `summary`: the step's hidden layer, and that layer's sum over the episode.
    """

    def __init__(
        self, points: np.ndarray, changes: np.ndarray, rewards: np.ndarray, summary: np.ndarray
    ) -> None:
        self.tree, self.changes = KDTree(points), changes
        self.centre, self.weights = summary.mean(0), np.zeros(summary.shape[1])
        if summary.size and len(rewards) >= 10:
            x, y, half = summary - self.centre, rewards - rewards.mean(), summary.shape[1] // 2
            (last, error), (both, error_with_sums) = ridge(x[:, :half], y), ridge(x, y)
            self.weights = both if error_with_sums < 0.8 * error else np.pad(last, (0, half))
        self.rewards = rewards - (summary - self.centre) @ self.weights

    def near(
        self, points: np.ndarray, summary: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One neighbour's change, and the mean of the neighbours' rewards."""
        count = min(NEIGHBOURS, self.tree.n)
        rows = np.reshape(self.tree.query(points, count, eps=3)[1], (len(points), count))
        drawn = rows[np.arange(len(rows)), (draws * count).astype(int)]
        rewards = self.rewards[rows].mean(1) + (summary - self.centre) @ self.weights
        return self.changes[drawn], rewards


@retry_without_tapes
def _fit(
    logs: Logs, training: np.ndarray, config: EstimateConfig, monitor: Monitor
) -> tuple[Ensemble, Support]:
    with DefaultGenerators(0):
        networks = Ensemble(logs, config.hidden, config.members)
        networks.fit(training, config.updates, monitor)
        return networks, Support(logs, config.updates)


class Model:
    """Its arrays are [K members, E episodes, ...]."""

    def __init__(self, logs: Logs, config: EstimateConfig, monitor: Monitor) -> None:
        self.logs, generator = logs, np.random.default_rng(0)
        # Every other segment of a random order, in which those that start an episode are together.
        is_start = np.isin(np.arange(len(logs.sizes)), logs.starts)
        ranks = (is_start + generator.random((config.members, len(is_start)))).argsort().argsort()
        self.held_out = ranks % 2 == 0  # [K, S]
        self.networks, self.support = _fit(logs, ~self.held_out[:, logs.segment], config, monitor)

        self.history_axes, inputs = self.networks.history_axes(), self.networks.inputs
        past = inputs[:, self.networks.history_from :]
        self.residuals: dict[tuple[int, int], Residuals] = {}
        for k, segments in enumerate(self.held_out):
            rows, sizes = np.flatnonzero(segments[logs.segment]), logs.sizes[segments]
            predicted = self.networks.predict(inputs[None, rows], slice(k, k + 1))
            change, rewards, _, hidden = (column[0] for column in predicted)
            sums = np.add.reduceat(hidden, sizes.cumsum() - sizes).repeat(sizes, axis=0)
            used = past[rows] @ self.history_axes[k]
            points = self._points(logs.states[rows], logs.actions[rows], used, generator)
            for kind in np.unique(logs.kinds[rows]):
                ours = logs.kinds[rows] == kind
                at = rows[ours]
                self.residuals[k, kind] = Residuals(
                    points[ours],
                    logs.next_states[at] - logs.states[at] - change[ours],
                    logs.rewards[at] - rewards[ours, kind],
                    self._summary(kind, hidden[ours], sums[ours]),
                )

    def step(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        history: np.ndarray,
        sums: np.ndarray,  # of the hidden layer so far, which this adds to
        is_cut: np.ndarray,  # bool
        running: np.ndarray,  # bool
        generator: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The next states, the rewards, and the kinds of step."""
        predicted = self.networks.predict(np.concatenate([states, actions, history], axis=2))
        sums += predicted.hidden
        terminates = generator.random(running.shape) < predicted.termination
        kinds = np.select([is_cut, terminates], [IS_CUT, TERMINATES], CONTINUES)
        next_states = states + predicted.change
        rewards = np.take_along_axis(predicted.rewards, kinds[..., None], axis=2)[..., 0]
        points = self._points(states, actions, history @ self.history_axes, generator)
        draws = generator.random(running.shape)
        for (k, kind), residuals in self.residuals.items():
            if (ours := running[k] & (kinds[k] == kind)).any():
                summary = self._summary(kind, predicted.hidden[k, ours], sums[k, ours])
                change, reward = residuals.near(points[k, ours], summary, draws[k, ours])
                next_states[k, ours] += change
                rewards[k, ours] += reward
        return next_states, rewards, kinds

    def _summary(self, kind: int, last: np.ndarray, sums: np.ndarray) -> np.ndarray:
        if kind == CONTINUES:
            return np.zeros((len(last), 0))
        return np.concatenate([last, sums / self.logs.sizes.mean() ** 0.5], 1, dtype=np.float64)

    def _points(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        history: np.ndarray,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Where neighbours are sought. The last coordinate breaks ties at random."""
        ties = generator.uniform(0, 0.02, (*states.shape[:-1], 1))
        parts = self.logs.observed.coordinates(states), self.logs.acted.coordinates(actions)
        return np.concatenate([*parts, history, ties], axis=-1)
