"""One recording of a tape. It reaches into torch's dispatcher, which is private."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .kernels import kernels_for
from .numpy_kernels import FEW_VALUES, Kernel, aten, tensors_in

Tensors = Mapping[str, Tensor]
UNSUITED_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
copy_all = torch._foreach_copy_  # pyright: ignore[reportPrivateImportUsage]
inference_mode = torch._C._InferenceMode  # whose public wrapper costs as much as three kernels
UNBIASED = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}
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
    recording.outputs = {name: tensor.detach() for name, tensor in outputs.items()}
    operations = _fusing_relus(_without_constants(recording.operations), recording.outputs)
    operations = _sharing_buffers(operations, recording.outputs)
    recording.kernels = [kernel for each in operations for kernel in kernels_for(*each)]
    recording.operations.clear()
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

    @np.errstate(all="ignore")
    def replay(self, inputs: Tensors) -> Tensors:
        with inference_mode(True):
            copy_all([self.inputs[name] for name in inputs], list(inputs.values()))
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


def _without_constants(operations: Sequence[Operation]) -> list[Operation]:
    """A buffer that was filled with a constant, and that nothing writes to, is left as it is."""
    written = _addresses([o.result for o in operations if o.op._schema.is_mutable])
    return [
        o for o in operations if o.op.overloadpacket not in FILLS or _address(o.result) in written
    ]


def _fusing_relus(operations: Sequence[Operation], outputs: Tensors) -> list[Operation]:
    """One pass adds a layer's bias and takes its ReLU, where nothing else reads the sum."""
    uses, fused = Counter(a for o in (*operations, outputs) for a in _addresses(o)), [*operations]
    for i, (layer, relu) in enumerate(pairwise(operations)):
        if layer.op in UNBIASED and relu.op in (aten.relu.default, aten.relu_.default):
            (bias, *factors), x = layer.args, layer.result
            unread = relu.op is aten.relu_.default or uses[_address(x)] == 2
            # Past the last whole vector of a row, this kernel would turn NaN into 0.
            suits = x.numel() > FEW_VALUES and x.shape[-1] % 32 == 0 and bias.stride()[-1:] == (1,)
            if unread and suits and not layer.kwargs and x.is_set_to(relu.args[0]):
                fused[i] = Operation(UNBIASED[layer.op], tuple(factors), {}, x)
                fused[i + 1] = Operation(aten._add_relu.Tensor, (x, bias), {}, relu.result)
    return fused


def _sharing_buffers(operations: Sequence[Operation], outputs: Tensors) -> Iterator[Operation]:
    """Each result takes the buffer of one that is needed no more, as that is still in the cache."""
    last_use = {address: i for i, o in enumerate(operations) for address in _addresses(o)}
    kept, buffers, free = _addresses(outputs), {}, defaultdict(list)

    def moved(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [moved(each) for each in x]
        if isinstance(x, dict):
            return {name: moved(each) for name, each in x.items()}
        if not isinstance(x, Tensor) or (buffer := buffers.get(_address(x))) is None:
            return x
        return x.new_empty(0).set_(buffer, x.storage_offset(), x.shape, x.stride())

    for i, operation in enumerate(operations):
        fixed = kept + _addresses((operation.args, operation.kwargs))  # a result may be an input
        for result in tensors_in(operation.result):
            if result.numel() > FEW_VALUES and _address(result) not in fixed:
                own = result.untyped_storage()
                buffers[_address(result)] = (free[own.nbytes()] or [own]).pop()
        for address in _addresses(operation):
            if last_use[address] == i and address in buffers:
                free[buffers[address].nbytes()].append(buffers[address])
        yield Operation(*moved(operation))


def _addresses(tree: Any) -> list[int]:
    return list(dict.fromkeys(map(_address, tensors_in(tree))))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
