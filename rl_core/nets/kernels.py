"""The quickest calls that repeat a recorded operation into its own buffer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .numpy_kernels import Kernel, aten, numpy_kernels, to_numpy
from .products import mkl_is_slow, numpy_is_wide, onednn_linear, suits_onednn

FEW_PRODUCTS = 2**16  # up to here, NumPy's cheaper calls count for more than the arithmetic
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


def kernels_for(op: Any, args: Any, kwargs: Any, result: Any) -> list[Kernel]:
    if op in PRODUCTS and not kwargs and (kernels := _product(*args[::-1], out=result)):
        return kernels
    if op is aten.sum.dim_IntList and not kwargs and (kernels := _sum(*args[:2], out=result)):
        return kernels
    if op is aten.randn_like.default:
        return [result.normal_]
    if op is aten.cat.out and result.dtype == torch.float32:  # the flat gradient, of many pieces
        return [partial(np.concatenate, *to_numpy(args), out=to_numpy(result))]
    return (not kwargs and numpy_kernels(op, args, result)) or [_kernel(op, args, kwargs, result)]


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
        kernels = _numpy_product(*to_numpy((a, b, out)))
    else:
        return []
    return kernels + ([] if bias is None else kernels_for(aten.add.Tensor, (out, bias), {}, out))


def _numpy_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> list[Kernel]:
    """OpenBLAS's AVX-512 kernels are a fifth quicker on strips that stay in the first cache."""
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if numpy_is_wide() and inner in (64, 128) and 2**13 <= rows * inner <= 2**14:
        if b.strides[-1] == b.itemsize and columns % 32 == 0:
            b, out = (x.reshape(*x.shape[:-1], -1, 32).swapaxes(-2, -3) for x in (b, out))
            return [partial(np.matmul, a[..., None, :, :], b, out)]
        if a.flags.c_contiguous and rows % 8 == 0 and inner == columns == 128:
            a, out = (x.reshape(*x.shape[:-2], -1, 8, x.shape[-1]) for x in (a, out))
            return [partial(np.matmul, a, b[..., None, :, :], out)]
    members = zip(a, b, out, strict=True) if out.ndim == 3 else [(a, b, out)]
    return [partial(np.ndarray.dot, *member) for member in members]


def _sum(x: Tensor, dims: list[int] | None, out: Tensor) -> list[Kernel]:
    """Of a matrix's rows or columns, as a product with ones."""
    if x.dim() not in (2, 3) or not x.numel() or not x.is_contiguous():
        return []
    if dims not in ([x.dim() - 2], [x.dim() - 1]):
        return []
    x = x.mT if dims == [x.dim() - 1] else x
    ones = x.new_ones(*x.shape[:-2], 1, x.shape[-2])
    return _product(x, ones, out=out.view(*x.shape[:-2], 1, -1))


def _onednn_into(x: Tensor, weight: Tensor, out: Tensor) -> None:
    out.copy_(onednn_linear(x, weight))


def _kernel(op: Any, args: Any, kwargs: Any, result: Any) -> Kernel:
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


def _tanh(x: Tensor, out: Tensor) -> Kernel:
    """Both are several times as quick as torch's. 2 · sigmoid(2x) − 1 is within 2e-7."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return partial(np.tanh, *to_numpy((x, out)))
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
