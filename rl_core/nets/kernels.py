"""The quickest calls that repeat a recorded operation into its own buffer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .products import mkl_is_slow, numpy_is_wide, onednn_linear, suits_onednn

Kernel = Callable[[], Any]
aten = torch.ops.aten

# Up to these sizes a call costs more than its arithmetic, and NumPy's calls cost less than torch's.
FEW_VALUES, FEW_PRODUCTS = 2**11, 2**16
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
ZERO = np.zeros((), np.float32)


def _clamp(x: Any, low: Any, high: Any = np.inf, *, out: np.ndarray) -> None:
    np.minimum(x if low is None else np.maximum(x, low), high, out=out)


def _reduce(how: np.ufunc, x: Any, dims: Any = (), keep: bool = False, *, out: np.ndarray) -> Any:
    return how.reduce(x, dims or None, out=out, keepdims=keep)


IN_NUMPY: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.rsub.Scalar: lambda a, b, out: np.subtract(b, a, out),
    aten.mul.Tensor: np.multiply,
    aten.mul.Scalar: np.multiply,
    aten.div.Tensor: np.divide,
    aten.div.Scalar: np.divide,
    aten.addcmul.default: lambda x, a, b, out: np.add(x, a * b, out),
    aten.pow.Tensor_Scalar: np.power,
    aten.neg.default: np.negative,
    aten.exp.default: np.exp,
    aten.tanh.default: np.tanh,
    aten.minimum.default: np.minimum,
    aten.relu.default: lambda x, out: np.maximum(x, ZERO, out=out),
    aten.clamp.default: _clamp,
    aten.clamp_.Tensor: _clamp,
    aten.sum.default: partial(_reduce, np.add),
    aten.sum.dim_IntList: partial(_reduce, np.add),
    aten.amin.default: partial(_reduce, np.minimum),
    aten.argmax.default: lambda x, dim=None, keep=False, *, out: x.argmax(dim, out, keepdims=keep),
    aten.mean.default: lambda x, out: np.divide(np.add.reduce(x, None), x.size, out),
    aten.cat.default: np.concatenate,
    aten.tanh_backward.default: lambda gradient, y, out: np.multiply(gradient, 1 - y * y, out),
    aten.ge.Scalar: np.greater_equal,
    aten.le.Scalar: np.less_equal,
    aten.eq.Tensor: np.equal,
    aten.gt.Tensor: np.greater,
    aten.lt.Tensor: np.less,
}
# These take flags as well as floats.
WITH_FLAGS: dict[Any, Callable[..., Any]] = {
    aten.logical_and_.default: np.logical_and,
    aten.masked_fill_.Scalar: lambda x, flags, value, out: np.copyto(out, value, where=flags),
    aten.where.self: lambda flags, a, b, out: np.copyto(out, np.where(flags, a, b)),
}


def kernels_for(op: Any, args: Any, kwargs: Any, result: Any) -> list[Kernel]:
    if op in PRODUCTS and not kwargs and (kernels := _product(*args[::-1], out=result)):
        return kernels
    if op is aten.sum.dim_IntList and not kwargs and (kernels := _sum(*args[:2], out=result)):
        return kernels
    if op is aten.randn_like.default:
        return [result.normal_]
    if op is aten.cat.out and result.dtype == torch.float32:  # the flat gradient, of many pieces
        return [partial(np.concatenate, *_to_numpy(args), out=_to_numpy(result))]
    return [_kernel(op, args, kwargs, result)]


def _product(b: Tensor, a: Tensor, bias: Tensor | None = None, *, out: Tensor) -> list[Kernel]:
    """For `a @ b + bias`, of two matrices or two batches of them. Empty where torch is quickest."""
    if out.dtype != torch.float32 or not out.is_contiguous() or not out.numel():
        return []
    if out.dim() == 3 and len(out) > 2:  # more than twin critics: a call for each costs too much
        return []
    members = list(zip(a, b, out, strict=True)) if out.dim() == 3 else [(a, b, out)]
    x, weight = members[0][0], members[0][1].T
    in_numpy = mkl_is_slow() and torch.get_num_threads() == 1  # as NumPy has only one thread
    if suits_onednn(x, weight) and not (in_numpy and numpy_is_wide()):
        kernels = [partial(_onednn_into, x, y.T, z) for x, y, z in members]
    elif in_numpy or x.numel() * len(weight) <= FEW_PRODUCTS:
        kernels = [partial(np.ndarray.dot, *_to_numpy(member)) for member in members]
    else:
        return []
    return kernels + ([] if bias is None else [_kernel(aten.add.Tensor, (out, bias), {}, out)])


def _sum(x: Tensor, dims: list[int] | None, out: Tensor) -> list[Kernel]:
    """Of a matrix's rows or columns, as a product with ones."""
    if x.dim() not in (2, 3) or x.numel() <= FEW_VALUES or not x.is_contiguous():
        return []
    if dims not in ([x.dim() - 2], [x.dim() - 1]):
        return []
    x = x.mT if dims == [x.dim() - 1] else x
    ones = x.new_ones(*x.shape[:-2], 1, x.shape[-2])
    return _product(x, ones, out=out.view(*x.shape[:-2], 1, -1))


def _onednn_into(x: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(onednn_linear(x, weight))


def _kernel(op: Any, args: Any, kwargs: Any, result: Any) -> Kernel:
    if not kwargs and _suits_numpy(op, args, result):
        return partial((IN_NUMPY | WITH_FLAGS)[op], *_to_numpy(args), out=_to_numpy(result))
    if op._schema.is_mutable:
        return partial(op._op, *args, **kwargs)
    if not isinstance(result, Tensor):
        return partial(_copy_results, op._op, args, kwargs, result)
    if op is aten.tanh.default and result.dtype == args[0].dtype == torch.float32:
        return _tanh(args[0], result)
    if op is aten.relu.default:  # whose own `out` form computes elsewhere, and copies
        return partial(torch.clamp_min, args[0], 0, out=result)
    # A loss that gives one number would use that buffer as its scratch space.
    if (result.dim() or "loss" not in op.name()) and (into := _with_out(op)):
        return partial(into[0], *args, **kwargs, **{into[1]: result})
    return partial(_copy_results, op._op, args, kwargs, [result])


def _suits_numpy(op: Any, args: Any, result: Tensor) -> bool:
    if op not in IN_NUMPY and op not in WITH_FLAGS:
        return False
    kinds = {torch.float32, torch.bool} if op in WITH_FLAGS else {torch.float32}
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    few = all(0 < x.numel() <= FEW_VALUES for x in [*tensors, result])
    return few and all(x.dtype in kinds for x in tensors)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_to_numpy, value))
    if isinstance(value, Tensor):
        return value.detach().numpy()
    return np.array(value, np.float32) if isinstance(value, float) else value


def _tanh(x: Tensor, out: Tensor) -> Kernel:
    """Both are several times as quick as torch's. 2 · sigmoid(2x) − 1 is within 2e-7."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return partial(np.tanh, *_to_numpy((x, out)))
    minus_one = torch.tensor(-1.0)
    return lambda: torch.add(minus_one, torch.add(x, x, out=out).sigmoid_(), alpha=2, out=out)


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
