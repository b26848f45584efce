"""A running mean and standard deviation."""

import numpy as np

from ..base.state import Stateful


class Moments(Stateful):
    saved = ("count", "mean", "variance")

    def __init__(self) -> None:
        self.count = 0
        self.mean = np.zeros(())
        self.variance = np.ones(())

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance)

    def add(self, values: np.ndarray) -> "Moments":  # [B, ...]
        mean, variance = values.mean(0, dtype=np.float64), values.var(0, dtype=np.float64)
        self.count += len(values)
        new, shift = len(values) / self.count, mean - self.mean
        self.mean = np.asarray(self.mean + new * shift)
        self.variance = np.asarray((1 - new) * (self.variance + new * shift**2) + new * variance)
        return self
