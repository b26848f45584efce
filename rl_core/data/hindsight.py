"""Hindsight experience replay (Andrychowicz et al., 2017).

Unlike the paper: goals are relabelled as a batch is sampled, and not as it is stored; and
termination is recomputed for the new goal too.
"""

import numpy as np

from ..envs.goals import Goals
from .hindsight_config import Hindsight
from .replay import Replay, Transitions


class HindsightReplay(Replay):
    """Gives a share of each sample new goals, with the reward and termination that these mean."""

    saved = ("added", "firsts", "lasts")

    def __init__(
        self, capacity: int, num_envs: int, gamma: float, config: Hindsight, goals: Goals
    ) -> None:
        super().__init__(capacity, num_envs, gamma)
        self.config, self.goals = config, goals
        self.firsts = np.arange(num_envs)  # the row at which each env's episode began
        # Each row's episode's last row, or -1 while that episode goes on.
        self.lasts = np.full(self.capacity, -1)

    def store(self, transitions: Transitions) -> None:
        rows = self.added + np.arange(self.num_envs)
        self.add(**transitions._asdict(), firsts=self.firsts)
        self.lasts[rows % self.capacity] = -1
        for env in np.flatnonzero(transitions.ended):
            first = int(self._oldest_held(self.firsts[env]))
            self.lasts[np.arange(first, self.added, self.num_envs) % self.capacity] = rows[env]
            self.firsts[env] = rows[env] + self.num_envs

    def gather(self, rows: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
        batch = super().gather(rows, generator)
        observations, _, rewards, next_observations, discounts = batch
        chosen = np.flatnonzero(generator.random(len(rows)) < self.config.fraction)
        if len(chosen):
            rows, desired = rows[chosen], self.goals.desired
            sources = self.goal_rows(rows, generator) % self.capacity
            new_goals = self.columns["next_observations"][sources, self.goals.achieved]
            after, old_rewards = next_observations[chosen], self.get("rewards", rows)
            after[:, desired] = self.goals.rewarded_goals(observations[chosen], after, old_rewards)
            new_rewards, terminated = self.goals.relabel(
                after, new_goals, old_rewards, self.get("terminated", rows)
            )
            observations[chosen, desired] = next_observations[chosen, desired] = new_goals
            rewards[chosen] = new_rewards + self.reward_offset
            discounts[chosen] = self.gamma * ~terminated
        return batch

    def goal_rows(self, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For each row, one of its episode whose next observation is to be its goal."""
        last, step = self.lasts[rows % self.capacity], self.num_envs
        last = np.where(last < 0, self.added - step + rows % step, last)
        if self.config.strategy == "final":
            return last
        future = self.config.strategy == "future"
        first = rows if future else self._oldest_held(self.get("firsts", rows))
        return first + step * generator.integers((last - first) // step + 1)

    def _oldest_held(self, rows: np.ndarray) -> np.ndarray:
        """These rows, or where one was overwritten, its env's oldest."""
        return np.maximum(rows, self.added - len(self) + rows % self.num_envs)
