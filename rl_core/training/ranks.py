"""The ranks that train one student together. Without a process group, there is just the one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import distributed

from ..data.learner import Metrics
from ..nets.optimizer import sums_over_ranks

T = TypeVar("T")


class Ranks:
    """Rank 0 validates, logs and saves. Optimizer adds up the ranks' gradients."""

    def __init__(self, alone: bool = False) -> None:
        together = not alone and distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if together else 0
        self.count = distributed.get_world_size() if together else 1
        self.is_main = self.rank == 0
        self.rows = slice(self.rank, None, self.count)  # this rank's share of a batch

    @contextmanager
    def summing_gradients(self) -> Iterator[None]:
        token = sums_over_ranks.set(self.count > 1)
        try:
            yield
        finally:
            sums_over_ranks.reset(token)

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.count > 1:
            distributed.broadcast_object_list(values, src=0)
        return values[0]

    def sum(self, metrics: Metrics) -> Metrics:
        if self.count == 1:
            return metrics
        values = torch.stack([torch.as_tensor(v).detach().float() for v in metrics.values()])
        distributed.all_reduce(values)
        return dict(zip(metrics, values, strict=True))

    def reseed(self, seed: int, update: int) -> None:
        """Gives each rank its own dropout, with no state that rank 0's checkpoint would lack."""
        if self.count > 1:
            torch.manual_seed(np.random.default_rng([seed, update, self.rank]).integers(2**32))
