"""Record a function's kernels once, then replay them into the same buffers.

A small network spends most of its time outside its kernels: in modules, autograd, views and
allocation. A replay has none of these. On a GPU, the recording is a CUDA graph.

Python does not run in a replay, so **every Python value is frozen** as it was when recorded. The
function must do the same for all inputs of one shape, and may change no state: a schedule or a
term on every fourth step belongs in a tensor of the batch. That is why only our own algorithms are
taped. A function that is seen to read a tensor's value is simply called.

A training calls `verify_tapes` before it keeps anything: at each validation and checkpoint, and at
its end. If a replay then differs from plain torch, `retry_without_tapes` rolls the training back.
"""

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ..base.errors import StageError
from ..base.monitor import warn
from .cuda_graph import CudaGraph, capture
from .products import blas_libraries
from .recording import Recording, Tensors, record

MAX_BYTES = 32 * 2**20  # of all results. Past this, the kernels' own time is all that matters
GRADIENT = "flat gradient"  # the name of that result, for a function that has one
P = ParamSpec("P")
T = TypeVar("T")

# The tapes of the training under way. None while it is redone without them.
_tapes = ContextVar["WeakSet[Tape] | None"]("tapes")


class TapeMismatch(StageError):
    """A replay gave other results than its function."""


class Tape:
    """Gives what `function` gives, in tensors that the next call overwrites."""

    def __init__(self, function: Callable[[Any], Tensors]) -> None:
        self.function, self._batch_type = function, dict
        self._recordings: dict[Any, Recording | CudaGraph | None] = {}

    def __call__(self, batch: Any) -> Tensors:
        """`batch` is a dict or a named tuple of tensors."""
        inputs = batch._asdict() if hasattr(batch, "_asdict") else batch
        shapes = tuple([tensor.shape for tensor in inputs.values()])
        if shapes not in self._recordings:
            if (tapes := _tapes.get(WeakSet())) is None:
                return self.function(batch)
            tapes.add(self)
            self._batch_type = type(batch)
            self._recordings[shapes] = _record(self._plain, inputs)
        recording = self._recordings[shapes]
        return recording.replay(inputs) if recording else self.function(batch)

    def verify(self) -> None:
        for shapes in [shapes for shapes, recording in self._recordings.items() if recording]:
            # The recording is dropped before torch runs, so that activations are held only once.
            last, perturbed = _replayed_again(self._recordings.pop(shapes))
            differing = self._differing(*last)
            # An L1 loss that has memorised its data sits on its kink, where rounding picks each
            # gradient's sign. A wrong tape is also wrong a little way off.
            if differing == {GRADIENT}:
                differing &= self._differing(*perturbed)
            if differing:
                raise TapeMismatch("A replayed update differs from plain torch's.")

    def _differing(self, inputs: Tensors, replayed: Tensors) -> set[str]:
        with _same_draws(inputs):
            plain = self._plain(inputs)
        return {name for name in plain if not _close(name, replayed[name], plain[name])}

    def _plain(self, inputs: Tensors) -> Tensors:
        return self.function(self._batch_type(**inputs))


def verify_tapes() -> None:
    """Call it under the autocast that the updates run in. It changes no result."""
    for tape in list(_tapes.get(None) or ()):
        tape.verify()


def retry_without_tapes(train: Callable[P, T]) -> Callable[P, T]:
    """After a mismatch, calls `train` again, which starts from its last checkpoint."""

    def attempt(tapes: WeakSet[Tape] | None, *arguments: P.args, **keywords: P.kwargs) -> T:
        _tapes.set(tapes)
        # A replay multiplies in NumPy if torch has one thread, so NumPy should have no more.
        with blas_libraries().limit(limits=1 if torch.get_num_threads() == 1 else None):
            return train(*arguments, **keywords)

    @wraps(train)
    def verified(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return copy_context().run(attempt, WeakSet(), *arguments, **keywords)
        except TapeMismatch as error:
            remedy = "So all since the last checkpoint is done again, in plain torch."
            warn(f"{error} {remedy}", repeat=False)
        return copy_context().run(attempt, None, *arguments, **keywords)

    return verified


def on_arrays(function: Callable[..., Tensor], device: torch.device) -> Callable[..., np.ndarray]:
    """For acting: a taped function of arrays, without gradients."""

    @torch.no_grad()
    def result(inputs: Tensors) -> Tensors:
        return {"result": function(*inputs.values())}

    def call(*arrays: np.ndarray) -> np.ndarray:
        inputs = {str(i): torch.from_numpy(array) for i, array in enumerate(arrays)}
        if on_cpu:
            return tape(inputs)["result"].numpy().copy()
        return tape({name: x.to(device) for name, x in inputs.items()})["result"].cpu().numpy()

    tape, on_cpu = Tape(result), torch.device(device).type == "cpu"
    return call


def _same_draws(inputs: Tensors) -> Any:
    return torch.random.fork_rng(devices={x.device for x in inputs.values() if x.is_cuda})


def _replayed_again(recording: Any) -> list[tuple[Tensors, Tensors]]:
    """Its last inputs with copies of their results, and the same for inputs near those."""
    last = {name: x.clone() for name, x in recording.inputs.items()}
    with _same_draws(last):
        perturbed = {  # away from 0, so that a number which is cast to an index stays that index
            name: x + (0.01 * torch.rand_like(x)).copysign(x) if x.is_floating_point() else x
            for name, x in last.items()
        }
    pairs = []
    for inputs in (last, perturbed):
        with _same_draws(inputs):
            results = recording.replay(inputs)
        pairs.append((inputs, {name: result.clone() for name, result in results.items()}))
    return pairs


def _close(name: str, replayed: Tensor, plain: Tensor) -> bool:
    # Rounding can put a sample across a ReLU's kink, which moves a gradient far more than a loss.
    tolerance = 0.05 if name == GRADIENT else 1e-4
    replayed, plain = (x.double().nan_to_num(1e30, 1e30, -1e30) for x in (replayed, plain))
    return bool((replayed - plain).norm() <= tolerance * plain.norm() + 1e-5)


def _record(
    function: Callable[[Tensors], Tensors], inputs: Tensors
) -> Recording | CudaGraph | None:
    """A dry run, so that the first call, and the first after a resume, is like any other."""
    if all(tensor.is_cuda for tensor in inputs.values()):
        return None if os.environ.get("DEMOFLOW_CUDA_GRAPHS") == "0" else capture(function, inputs)
    on_cpu = all(tensor.is_cpu for tensor in inputs.values())
    small = 8 * sum(tensor.nbytes for tensor in inputs.values()) < MAX_BYTES
    if not (on_cpu and small) or torch.is_autocast_enabled("cpu"):
        return None
    return record(function, inputs, MAX_BYTES)
