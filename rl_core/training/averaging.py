"""A moving average of a policy's weights, which often scores higher than the last ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..base.state import Stateful


class WeightAverage(Stateful):
    """With a rate of 0 it does nothing."""

    saved = ("average", "count")

    def __init__(self, network: nn.Module, rate: float) -> None:
        self.rate, self.count = rate, 0
        self.weights = [p for p in network.parameters() if p.requires_grad and rate]
        self.average = torch.cat([p.detach().flatten() for p in self.weights] or [torch.zeros(0)])
        self._pieces = self.average.split([p.numel() for p in self.weights]) if rate else ()

    def update(self) -> None:
        self.count += 1
        if not self.rate:
            return
        rate = max(self.rate, 9 / (8 + self.count))  # so that the first weights are soon forgotten
        for piece, weights in zip(self._pieces, self.weights, strict=True):
            piece.view_as(weights).lerp_(weights.detach(), rate)

    def swap(self) -> None:
        for piece, weights in zip(self._pieces, self.weights, strict=True):
            trained = weights.detach().clone()
            weights.detach().copy_(piece.view_as(weights))
            piece.view_as(weights).copy_(trained)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
