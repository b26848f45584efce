"""Observations or actions as a network's input, and back."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete

from ..base.packing import Packer
from ..base.scales import CLIP, mean_and_scale
from ..base.spaces import Tree

MAX_COORDINATES = 10  # a k-d tree is slow in more


class Features:
    """Numbers standardised, then each category one-hot, both by the logged values."""

    def __init__(self, space: Space, logged: Tree, targets: np.ndarray) -> None:
        """`targets` [N, T] are what the values should explain."""
        self.packer = Packer(space)
        rows, parts = self.packer.pack(logged).astype(np.float64), self.packer.parts
        kinds = [isinstance(part.space, Discrete | MultiDiscrete) for part in parts]
        is_category = np.repeat(kinds, [part.size for part in parts])
        self.numbers, self.categories = np.flatnonzero(~is_category), np.flatnonzero(is_category)
        self.values = [np.unique(column) for column in rows.T]
        self.mean, self.scale = (x[self.numbers] for x in mean_and_scale(rows, targets))
        self.size = len(self.numbers) + sum(len(self.values[i]) for i in self.categories)
        self.spacing = [np.median(np.diff(v)) if len(v) > 1 else np.inf for v in self.values]
        shape = self.size, MAX_COORDINATES
        self.projection = np.random.default_rng(0).normal(0, MAX_COORDINATES**-0.5, shape)

    def encode(self, values: Tree) -> np.ndarray:  # [B, size]
        rows = self.packer.pack(values)
        numbers = ((rows[:, self.numbers] - self.mean) / self.scale).clip(-CLIP, CLIP)
        one_hot = [rows[:, [i]] == self.values[i] for i in self.categories]
        return np.concatenate([numbers, *one_hot], axis=1, dtype=np.float32)

    def decode(self, features: np.ndarray) -> Tree:  # from [B, size]
        rows, start = np.empty((len(features), self.packer.size)), len(self.numbers)
        numbers = features[:, :start] * self.scale + self.mean
        for i, column in zip(self.numbers, numbers.T, strict=True):
            rows[:, i] = _like_logged(column, self.values[i], self.spacing[i])
        for i in self.categories:
            stop = start + len(self.values[i])
            rows[:, i], start = self.values[i][features[:, start:stop].argmax(1)], stop
        return self.packer.unpack(rows, typed=True)

    def coordinates(self, features: np.ndarray) -> np.ndarray:  # [..., size] -> [..., at most 10]
        """For finding neighbours. A random projection roughly keeps distances."""
        return features if self.size <= MAX_COORDINATES else features @ self.projection


def _like_logged(numbers: np.ndarray, logged: np.ndarray, spacing: float) -> np.ndarray:
    """Within the logged range, and on a logged value if one is close, so that counts stay whole."""
    numbers = numbers.clip(logged[0], logged[-1])
    after = logged.searchsorted(numbers).clip(max=len(logged) - 1)
    below, above = logged[(after - 1).clip(min=0)], logged[after]
    nearest = np.where(numbers - below < above - numbers, below, above)
    return np.where(abs(nearest - numbers) < spacing, nearest, numbers)
