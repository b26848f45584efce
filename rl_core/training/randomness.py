"""What makes a training repeat: the default generators, and torch's settings."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import numpy as np
import torch

from ..base.state import State


class DefaultGenerators:
    """torch's, and for a user's learner NumPy's and Python's. They are seeded on entry, and the
    caller's states come back on exit."""

    def __init__(self, seed: int, device: str = "cpu") -> None:
        self.seed = seed
        self._gpu = None if device == "cpu" else torch.get_device_module(device)

    def __enter__(self) -> Self:
        self._outer = self.state_dict()
        torch.default_generator.manual_seed(self.seed)  # `torch.manual_seed` seeds every GPU too
        if self._gpu:
            self._gpu.manual_seed(self.seed)
        np.random.seed(self.seed % 2**32)
        random.seed(self.seed)
        return self

    def __exit__(self, *_: object) -> None:
        self.load_state_dict(self._outer)

    def state_dict(self) -> State:
        version, words, gauss = random.getstate()
        return {
            "cpu": torch.get_rng_state(),
            "cuda": self._gpu and self._gpu.get_rng_state(),
            "numpy": np.random.get_state(legacy=False),
            "python": (version, np.array(words), gauss),
        }

    def load_state_dict(self, state: State) -> None:
        torch.set_rng_state(state["cpu"])
        np.random.set_state(state["numpy"])
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        if self._gpu and state["cuda"] is not None:
            self._gpu.set_rng_state(state["cuda"])


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Their number changes rounding, so a result repeats only with the same."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def torch_defaults(device: str) -> Iterator[None]:
    """Torch's modes as a new process has them, whatever the caller has set."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in {"cpu", device}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, as it slows every call
            stack.enter_context(torch.device("cpu"))
        yield
