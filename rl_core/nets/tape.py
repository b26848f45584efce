"""Record a function's kernels once, then replay them into the same buffers.

A small network spends most of its time outside its kernels: in modules, autograd, views and
allocation. A replay has none of these. On a GPU, the recording is a CUDA graph.

Python does not run in a replay, so **every Python value is frozen** as it was when recorded. The
function must do the same for all inputs of one shape, and may change no state: a schedule or a
term on every fourth step belongs in a tensor of the batch. That is why the tape is off unless an
algorithm asks for it. A function that is seen to read a tensor's value is simply called.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .cuda_graph import capture

MAX_BYTES = 32 * 2**20  # of all results. Past this, the kernels' own time is all that matters
CHECK_EVERY = 200  # calls
Tensors = Mapping[str, Tensor]


class Replayable(Protocol):
    def replay(self, inputs: Tensors) -> Tensors: ...


class Tape:
    """Gives what `function` gives, in tensors that the next call overwrites."""

    def __init__(self, function: Callable[[Any], Tensors]) -> None:
        self.function, self.calls = function, 0
        self._recordings: dict[Any, Replayable | None] = {}

    def __call__(self, batch: Any) -> Tensors:
        """`batch` is a dict or a named tuple of tensors."""
        inputs = _named(batch)
        shapes = tuple([tensor.shape for tensor in inputs.values()])
        if shapes not in self._recordings:
            self._recordings[shapes] = _record(self.function, batch)
        self.calls += 1
        recording = self._recordings[shapes]
        if recording and self.calls % CHECK_EVERY == 0 and not self._agrees(recording, batch):
            recording = self._recordings[shapes] = None
        return recording.replay(inputs) if recording else self.function(batch)

    def _agrees(self, recording: Replayable, batch: Any) -> bool:
        results, gpus = [], {x.device for x in _named(batch).values() if x.is_cuda}
        for run in (lambda: self.function(batch), lambda: recording.replay(_named(batch))):
            with torch.random.fork_rng(devices=gpus):
                results.append(run().values())
        return all(map(partial(torch.allclose, rtol=1e-4, atol=1e-6), *results))


def on_arrays(function: Callable[..., Tensor], device: torch.device) -> Callable[..., np.ndarray]:
    """For acting: a taped function of arrays, without gradients."""

    @torch.no_grad()
    def result(inputs: Tensors) -> Tensors:
        return {"result": function(*inputs.values())}

    def call(*arrays: np.ndarray) -> np.ndarray:
        inputs = {str(i): torch.from_numpy(array).to(device) for i, array in enumerate(arrays)}
        return tape(inputs)["result"].numpy(force=True).copy()

    tape = Tape(result)
    return call


def _named(batch: Any) -> Tensors:
    return batch._asdict() if isinstance(batch, tuple) else batch  # type: ignore[attr-defined]


def _record(function: Callable[[Any], Tensors], batch: Any) -> Replayable | None:
    """A dry run, so that the first call, and the first after a resume, is like any other."""
    inputs = _named(batch)

    def of_copies(copies: Tensors) -> Tensors:
        return function(type(batch)(**copies))

    if all(tensor.is_cuda for tensor in inputs.values()):
        return capture(of_copies, inputs)
    on_cpu = all(tensor.is_cpu for tensor in inputs.values())
    small = 8 * sum(tensor.nbytes for tensor in inputs.values()) < MAX_BYTES
    if not (on_cpu and small) or torch.is_autocast_enabled("cpu"):
        return None
    try:
        from .recording import record

        return record(of_copies, inputs, MAX_BYTES)
    except (ImportError, AttributeError):  # it uses private parts of torch, which may change
        return None
