"""What makes a training repeat: torch's default generator, and its threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch

from ..base.state import State


class TorchGenerator:
    """Seeds the default generator on entry, and gives the caller's state back on exit."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __enter__(self) -> Self:
        self._outer = self.state_dict()
        torch.manual_seed(self.seed)
        return self

    def __exit__(self, *_: object) -> None:
        self.load_state_dict(self._outer)

    def state_dict(self) -> State:
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return {"cpu": torch.get_rng_state(), "cuda": cuda}

    def load_state_dict(self, state: State) -> None:
        torch.set_rng_state(state["cpu"])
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
