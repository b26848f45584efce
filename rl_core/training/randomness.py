"""What makes a training repeat: the default generators, and torch's threads."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch

from ..base.state import State


class DefaultGenerators:
    """torch's, and for a user's learner NumPy's and Python's. They are seeded on entry, and the
    caller's states come back on exit."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __enter__(self) -> Self:
        self._outer = self.state_dict()
        torch.manual_seed(self.seed)
        np.random.seed(self.seed % 2**32)
        random.seed(self.seed)
        return self

    def __exit__(self, *_: object) -> None:
        self.load_state_dict(self._outer)

    def state_dict(self) -> State:
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        version, words, gauss = random.getstate()
        return {
            "cpu": torch.get_rng_state(),
            "cuda": cuda,
            "numpy": np.random.get_state(legacy=False),
            "python": (version, np.array(words), gauss),
        }

    def load_state_dict(self, state: State) -> None:
        torch.set_rng_state(state["cpu"])
        np.random.set_state(state["numpy"])
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        if state["cuda"] is not None:
            torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Their number changes rounding, so a result repeats only with the same."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
