"""Record a function's kernels once, then replay them into the same buffers.

A small network spends most of its time outside its kernels: in modules, autograd, views and
allocation. A replay has none of these, as a CUDA graph has none on a GPU. So the function must do
the same for all inputs of one shape, and may change no state. One that is seen to read a tensor's
value, or a Python value that changes, is simply called. Set MAX_BYTES to 0 to debug it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .kernels import Kernel, Operation, kernels_for

MAX_BYTES = 32 * 2**20  # of all results. Past this, the kernels' own time is all that matters
CHECK_EVERY = 200  # calls
UNSUITED_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
Tensors = Mapping[str, Tensor]


class Tape:
    """Gives what `function` gives, in tensors that the next call overwrites."""

    def __init__(self, function: Callable[[Any], Tensors]) -> None:
        self.function, self.calls = function, 0
        self._recordings: dict[Any, Recording | None] = {}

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

    def _agrees(self, recording: "Recording", batch: Any) -> bool:
        results = []
        for run in (lambda: self.function(batch), lambda: recording.replay(_named(batch))):
            with torch.random.fork_rng(devices=[]):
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


class _Unsuited(Exception):
    pass


class Recording(TorchDispatchMode):
    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self.outputs: Tensors = {}
        self.operations: list[Operation] = []
        self.kernels: list[Kernel] = []
        self.bytes = 0

    def replay(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for name, tensor in inputs.items():
                self.inputs[name].copy_(tensor)
            for kernel in self.kernels:
                kernel()
        return self.outputs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _with_tensors(op, args), kwargs or {}
        result = op(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else result
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return result  # it goes on showing its buffer
        if not isinstance(results, list | tuple) or UNSUITED_TAGS.intersection(op.tags):
            raise _Unsuited  # a value leaves the tensors, as by `item`, or a shape is not fixed
        if not op._schema.is_mutable:
            self.bytes += sum(part.nbytes for part in results if part is not None)
        if self.bytes > MAX_BYTES:
            raise _Unsuited
        self.operations.append(Operation(op, args, kwargs, result))
        return result


def _record(function: Callable[[Any], Tensors], batch: Any) -> Recording | None:
    """A dry run, so that the first call, and the first after a resume, is like any other."""
    inputs = _named(batch)
    on_cpu = all(tensor.is_cpu for tensor in inputs.values())
    small = 8 * sum(tensor.nbytes for tensor in inputs.values()) < MAX_BYTES
    if not (on_cpu and small) or torch.is_autocast_enabled("cpu"):
        return None
    recording = Recording(inputs)
    try:
        with torch.random.fork_rng(devices=[]), recording:
            outputs = function(type(batch)(**recording.inputs))
    except _Unsuited:
        return None
    recording.kernels = kernels_for(recording.operations)
    recording.outputs = {name: tensor.detach() for name, tensor in outputs.items()}
    return recording


def _with_tensors(op: Any, args: Any) -> Any:
    """A Python number in a tensor's place would be converted again at each call."""
    if len(args) > 1 and type(args[1]) is float and getattr(args[0], "dtype", 0) == torch.float32:
        is_tensor = str(op._schema.arguments[1].type) == "Tensor"
        return (args[0], torch.tensor(args[1]), *args[2:]) if is_tensor else args
    return args
