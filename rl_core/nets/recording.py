"""One recording of a tape. This file alone reaches into torch's dispatcher, which is private."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Tensors = Mapping[str, Tensor]
UNSUITED_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
Kernel = Callable[[], Any]
aten = torch.ops.aten

# Up to these sizes a call costs more than its arithmetic, and NumPy's calls cost less than torch's.
FEW_VALUES, FEW_PRODUCTS = 2**11, 2**16
ZERO = np.zeros((), np.float32)
IN_NUMPY: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.rsub.Scalar: lambda a, b, out: np.subtract(b, a, out),
    aten.mul.Tensor: np.multiply,
    aten.mul.Scalar: np.multiply,
    aten.div.Tensor: np.divide,
    aten.div.Scalar: np.divide,
    aten.neg.default: np.negative,
    aten.exp.default: np.exp,
    aten.tanh.default: np.tanh,
    aten.minimum.default: np.minimum,
    aten.relu.default: lambda x, out: np.maximum(x, ZERO, out=out),
    aten.clamp_.Tensor: lambda x, low, high, out: np.minimum(np.maximum(x, low), high, out=out),
    aten.addmm.default: lambda bias, x, weight, out: np.add(x.dot(weight), bias, out),
    aten.ge.Scalar: np.greater_equal,
    aten.le.Scalar: np.less_equal,
    aten.eq.Tensor: np.equal,
    aten.gt.Tensor: np.greater,
    aten.lt.Tensor: np.less,
}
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
        _kernel_for(*o)
        for o in operations
        if o.op.overloadpacket not in FILLS or _address(o.result) in written
    ]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _kernel_for(op: Any, args: Any, kwargs: Any, result: Any) -> Kernel:
    if op in IN_NUMPY and not kwargs and _suits_numpy(op, args, result):
        return partial(IN_NUMPY[op], *map(_to_numpy, args), out=_to_numpy(result))
    if op._schema.is_mutable:
        return partial(op._op, *args, **kwargs)
    if not isinstance(result, Tensor):
        return partial(_copy_results, op._op, args, kwargs, result)
    if op is aten.tanh.default and result.dtype == args[0].dtype == torch.float32:
        return partial(_tanh, args[0], torch.tensor(-1.0), result)
    if op is aten.relu.default:  # whose own `out` form computes elsewhere, and copies
        return partial(torch.clamp_min, args[0], 0, out=result)
    # A loss that gives one number would use that buffer as its scratch space.
    if (result.dim() or "loss" not in op.name()) and (into := _with_out(op)):
        return partial(into[0], *args, **kwargs, **{into[1]: result})
    return partial(_copy_results, op._op, args, kwargs, [result])


def _suits_numpy(op: Any, args: Any, result: Tensor) -> bool:
    if op is aten.addmm.default and result.numel() * len(args[2]) > FEW_PRODUCTS:
        return False
    if op is aten.clamp_.Tensor and len(args) < 3:
        return False
    kinds = {getattr(value, "dtype", type(value)) for value in args}
    floats = kinds <= {torch.float32, float, int} and result.dtype in (torch.float32, torch.bool)
    return floats and result.numel() <= FEW_VALUES


def _to_numpy(value: Any) -> np.ndarray:
    return value.detach().numpy() if isinstance(value, Tensor) else np.array(value, np.float32)


def _tanh(x: Tensor, minus_one: Tensor, out: Tensor) -> None:
    """2 · sigmoid(2x) − 1 is twice as fast, and within 2e-7."""
    torch.add(minus_one, torch.add(x, x, out=out).sigmoid_(), alpha=2, out=out)


@cache
def _with_out(op: Any) -> tuple[Callable[..., Any], str] | None:
    """The overload that writes into a given tensor, and that argument's name."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        taken = other._schema.arguments
        if [(a.name, str(a.type)) for a in taken[:-1]] == wanted and taken and taken[-1].is_out:
            return other._op, taken[-1].name
    return None


def _copy_results(kernel: Callable[..., Any], args: Any, kwargs: Any, buffers: Any) -> None:
    results = kernel(*args, **kwargs)
    for buffer, result in zip(buffers, [results] if isinstance(results, Tensor) else results):  # noqa: B905
        if buffer is not None:
            buffer.copy_(result)
