"""A replay of stacked images that holds each frame once: an eighth of the memory, for 4 frames."""

import numpy as np

from .replay import Replay, Ring, Transitions


class FrameReplay(Replay):
    """A row holds the one frame that its step added. Episodes' first stacks are kept apart."""

    saved = ("added", "starts", "newest", "start_rows", "ages")

    def __init__(self, capacity: int, num_envs: int, gamma: float, n_step: int, stack: int) -> None:
        super().__init__(capacity + stack * num_envs, num_envs, gamma, n_step)
        self.stack = stack
        # It takes memory only as it fills.
        self.starts = Ring(self.capacity // 4 + (stack + 2) * num_envs)
        self.newest: np.ndarray | None = None  # each env's last stack
        self.start_rows, self.ages = np.zeros((2, num_envs), np.int64)

    def store(self, transitions: Transitions) -> None:
        columns = transitions._asdict()
        before, after = (
            columns.pop(name).reshape(self.num_envs, self.stack, -1)
            for name in ("observations", "next_observations")
        )
        # Not by `ended`, which a lost life may set while the frames go on.
        began = np.flatnonzero((before != self.newest).any((1, 2)))
        if len(began):
            self.start_rows[began] = self.starts.added + np.arange(len(began))
            self.ages[began] = 0
            self.starts.add(stacks=before[began], rows=np.full(len(began), self.added))
        self.add(**columns, frames=after[:, -1], start_rows=self.start_rows, ages=self.ages)
        self.newest, self.ages = after, self.ages + 1

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Not the oldest rows, which have lost their earlier frames or their first stacks."""
        starts, lost = self.starts, self.added - self.capacity
        if starts.added > starts.capacity:
            lost = max(lost, int(starts.columns["rows"][starts.added % starts.capacity]))
        return generator.integers(max(0, lost + self.stack * self.num_envs), self.added, count)

    def get(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name not in ("observations", "next_observations"):
            return super().get(name, rows)
        back = np.arange(self.stack)[::-1] + (name == "observations")  # in steps, oldest first
        frames = self.get("frames", rows[:, None] - back * self.num_envs)  # [B, stack, pixels]
        age = self.get("ages", rows)[:, None] - back  # below 0, the frame is in the first stack
        row, slot = np.nonzero(age < 0)
        start = self.get("start_rows", rows[row]) % self.starts.capacity
        frames[row, slot] = self.starts.columns["stacks"][start, age[row, slot]]
        return frames.reshape(len(rows), -1)
