"""Torch's operations on few values, as NumPy calls, which cost less than torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy._core.umath import clip  # type: ignore  # what np.clip calls, without its Python
from torch import Tensor

Kernel = Callable[[], Any]
aten = torch.ops.aten

FEW_VALUES = 2**11  # up to here, a call costs more than its arithmetic
MEAN = 1  # a loss's reduction
ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)

# Each function takes the result's buffer and the operation's arguments, and gives calls that are
# bound to them. Even one Python function between a replay and NumPy would double a call's time.


def _one(call: Callable[..., Any]) -> Callable[..., list[Kernel]]:
    return lambda out, *args: [partial(call, *args, out)]


def _reduce(how: Any, out: Any, x: Any, dims: Any = (), keep: bool = False) -> list[Kernel]:
    if dims == (0,) and x.ndim > 1 and len(x) == 2 and x.dtype == out.dtype:  # twin critics
        return [partial(how, x[0], x[1], out=out[0] if keep else out)]
    return [partial(how.reduce, x, dims or None, None, out, keep)]


def _mean(out: Any, x: Any) -> list[Kernel]:
    if not x.flags.c_contiguous:
        return []
    weights = np.full(x.size, 1 / x.size, np.float32)
    return [partial(np.ndarray.dot, x.reshape(1, -1), weights, out.reshape(1))]


def _clamp(out: Any, x: Any, low: Any = ZERO, high: Any = None) -> list[Kernel]:
    if high is None:
        return [partial(np.maximum, x, low, out=out)]
    if low is None:
        return [partial(np.minimum, x, high, out=out)]
    return [partial(clip, x, low, high, out)]


def _addcmul(out: Any, x: Any, a: Any, b: Any) -> list[Kernel]:
    return [partial(np.multiply, a, b, out), partial(np.add, x, out, out)]


def _where(out: Any, flags: Any, a: Any, b: Any) -> list[Kernel]:
    return [partial(np.copyto, out, b, "unsafe"), partial(np.copyto, out, a, "unsafe", flags)]


def _tanh_backward(out: Any, gradient: Any, y: Any) -> list[Kernel]:
    slope = [partial(np.square, y, out), partial(np.subtract, ONE, out, out)]
    return [*slope, partial(np.multiply, gradient, out, out)]


def _mse_loss(out: Any, a: Any, b: Any, reduction: int = MEAN) -> list[Kernel]:
    gap = np.empty(np.broadcast_shapes(a.shape, b.shape), np.float32)
    squares = [partial(np.subtract, a, b, gap), partial(np.square, gap, gap)]
    return squares + _mean(out, gap) if reduction == MEAN else []


def _mse_loss_backward(out: Any, gradient: Any, a: Any, b: Any, reduction: int) -> list[Kernel]:
    factors = gradient, np.array(2 / out.size if reduction == MEAN else 2, np.float32)
    return [partial(np.subtract, a, b, out), *(partial(np.multiply, out, x, out) for x in factors)]


ON_FLOATS: dict[Any, Callable[..., list[Kernel]]] = {
    aten.add.Tensor: _one(np.add),
    aten.sub.Tensor: _one(np.subtract),
    aten.rsub.Scalar: lambda out, a, b: [partial(np.subtract, b, a, out)],
    aten.mul.Scalar: _one(np.multiply),
    aten.div.Scalar: _one(np.divide),
    aten.addcmul.default: _addcmul,
    aten.pow.Tensor_Scalar: _one(np.power),
    aten.neg.default: _one(np.negative),
    aten.exp.default: _one(np.exp),
    aten.tanh.default: _one(np.tanh),
    aten.tanh_backward.default: _tanh_backward,
    aten.minimum.default: lambda out, a, b: _clamp(out, a, None, b),
    aten.relu.default: _clamp,
    aten.relu_.default: _clamp,
    aten.clamp.default: _clamp,
    aten.clamp_.Tensor: _clamp,
    aten.sum.default: partial(_reduce, np.add),
    aten.amin.default: partial(_reduce, np.minimum),
    aten.argmax.default: lambda out, x, dim=None, keep=False: [
        partial(x.argmax, dim, out, keepdims=keep)
    ],
    aten.mean.default: _mean,
    aten.mse_loss.default: _mse_loss,
    aten.mse_loss_backward.default: _mse_loss_backward,
    aten.cat.default: lambda out, parts, dim=0: [partial(np.concatenate, parts, dim, out)],
    aten.ge.Scalar: _one(np.greater_equal),
    aten.le.Scalar: _one(np.less_equal),
    aten.eq.Tensor: _one(np.equal),
    aten.gt.Tensor: _one(np.greater),
    aten.lt.Tensor: _one(np.less),
}
# These take flags and counts as well as floats.
ON_ANY: dict[Any, Callable[..., list[Kernel]]] = {
    aten.mul.Tensor: _one(np.multiply),
    aten.div.Tensor: _one(np.divide),
    aten.sum.dim_IntList: partial(_reduce, np.add),
    aten.logical_and_.default: _one(np.logical_and),
    aten.masked_fill_.Scalar: lambda out, x, flags, value: _where(out, flags, value, x)[1:],
    aten.where.self: _where,
}


def numpy_kernels(op: Any, args: Any, result: Tensor) -> list[Kernel]:
    """Empty where torch must do it."""
    if not (bind := ON_FLOATS.get(op) or ON_ANY.get(op)):
        return []
    kinds = {torch.float32, torch.bool, torch.int64} if op in ON_ANY else {torch.float32}
    tensors = tensors_in(args)
    few = all(0 < x.numel() <= FEW_VALUES for x in [*tensors, result])
    if not (few and all(x.dtype in kinds for x in tensors)):
        return []
    return bind(to_numpy(result), *to_numpy(args))


def tensors_in(tree: Any) -> list[Tensor]:
    """Torch's own `tree_leaves` would take half of a recording's time."""
    if isinstance(tree, (list, tuple, dict)):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [tree] if isinstance(tree, Tensor) else []


def to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(to_numpy, value))
    if isinstance(value, Tensor):
        return value.detach().numpy()
    return np.array(value, np.float32) if isinstance(value, float) else value
