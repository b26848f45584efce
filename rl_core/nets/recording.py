"""One recording of a tape. It reaches into torch's dispatcher, which is private."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .kernels import Kernel, aten, kernels_for

Tensors = Mapping[str, Tensor]
UNSUITED_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
FILLS = {aten.ones_like, aten.zeros_like, aten.zeros, aten.new_zeros, aten.scalar_tensor}


class Operation(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    result: Any  # what `op(*args, **kwargs)` gave


def record(
    function: Callable[[Tensors], Tensors], inputs: Tensors, max_bytes: int
) -> "Recording | None":
    recording = Recording(inputs, max_bytes)
    try:
        with torch.random.fork_rng(devices=[]), recording:
            outputs = function(recording.inputs)
    except _Unsuited:
        return None
    recording.kernels = _kernels_for(recording.operations)
    recording.outputs = {name: tensor.detach() for name, tensor in outputs.items()}
    return recording


class _Unsuited(Exception):
    pass


class Recording(TorchDispatchMode):
    def __init__(self, inputs: Tensors, max_bytes: int) -> None:
        super().__init__()
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self.outputs: Tensors = {}
        self.operations: list[Operation] = []
        self.kernels: list[Kernel] = []
        self.bytes, self.max_bytes = 0, max_bytes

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
        if not isinstance(results, list | tuple) or _has_no_fixed_shape(op, args):
            raise _Unsuited  # a value leaves the tensors, as by `item`, or a shape is not fixed
        if not op._schema.is_mutable:
            self.bytes += sum(part.nbytes for part in results if part is not None)
        if self.bytes > self.max_bytes:
            raise _Unsuited
        self.operations.append(Operation(op, args, kwargs, result))
        return result


def _has_no_fixed_shape(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:  # only flags make its shape depend on values
        return any(index is not None and index.dtype != torch.int64 for index in args[1])
    return bool(UNSUITED_TAGS.intersection(op.tags))


def _with_tensors(op: Any, args: Any) -> Any:
    """A Python number in a tensor's place would be converted again at each call."""
    if len(args) > 1 and type(args[1]) is float and getattr(args[0], "dtype", 0) == torch.float32:
        is_tensor = str(op._schema.arguments[1].type) == "Tensor"
        return (args[0], torch.tensor(args[1]), *args[2:]) if is_tensor else args
    return args


def _kernels_for(operations: Sequence[Operation]) -> list[Kernel]:
    """A buffer that was filled with a constant, and that nothing writes to, is left as it is."""
    mutations = [o.result for o in operations if o.op._schema.is_mutable]
    written = {_address(tensor) for tensor in tree_leaves(mutations)}
    return [
        kernel
        for o in operations
        if o.op.overloadpacket not in FILLS or _address(o.result) in written
        for kernel in kernels_for(*o)
    ]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
