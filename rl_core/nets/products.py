"""Matrix products at the full width of AMD's Zen 5, where torch's own, MKL's, use half of it.

oneDNN, which torch also ships, and NumPy's OpenBLAS are twice as quick there. The choice follows
from the CPU and the shapes, and never from a timing, so that a run repeats on its machine.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.nn import functional as F

MANY_PRODUCTS = 2**21  # below this, a call to oneDNN costs more than it gains
ZEN_5 = 26  # its CPU family
VECTOR = 16  # floats. Along a shorter last dimension, torch's softmax is ten times as slow


@cache
def mkl_is_slow() -> bool:
    info = Path("/proc/cpuinfo")
    amd = info.exists() and re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", info.read_text())
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(amd and int(amd[1]) >= ZEN_5 and has_both and wide)


@cache
def blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def numpy_is_wide() -> bool:
    """Whether its OpenBLAS uses AVX-512. It does wherever it can, unless it is told otherwise."""
    return bool(blas_libraries().select(architecture="SkylakeX"))


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """For `x @ weight.T`."""
    floats = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return floats and x.numel() * len(weight) >= MANY_PRODUCTS and mkl_is_slow()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.T.is_contiguous():  # with gaps in it, oneDNN falls back to a very slow loop
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class Linear(nn.Linear):
    """For layers that train on large batches, which no tape replays."""

    def forward(self, input: Tensor) -> Tensor:
        plain = not (self.training and torch.is_grad_enabled()) or torch.is_autocast_enabled("cpu")
        if plain or not suits_onednn(input, self.weight):
            return super().forward(input)
        rows = _OneDnnLinear.apply(input.flatten(0, -2), self.weight, self.bias)
        return rows.unflatten(0, input.shape[:-1])


def attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """For [B, heads, L, width]. A query sees the keys that are `visible`, or else no later one."""
    few = key.is_cpu and key.dtype == torch.float32 and key.shape[2] < VECTOR
    if not (few or _suits_numpy(query, key)):
        return F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None)
    if visible is None:
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    product = torch.matmul if few else _NumpyProduct.apply
    hidden = torch.where(visible, 0, -torch.inf).float()
    scores = hidden.add(product(query, key.mT), alpha=query.shape[3] ** -0.5)
    weights = scores.movedim(3, 0).softmax(0).movedim(0, 3) if few else scores.softmax(3)
    return product(weights, value)


def _suits_numpy(query: Tensor, key: Tensor) -> bool:
    """Past 256 keys, torch's own kernel gains more by never holding all the scores."""
    if not (query.requires_grad and query.is_cpu and query.dtype == torch.float32):
        return False
    taped = torch._C._len_torch_dispatch_stack()  # a tape would not see NumPy's calls
    sized = key.shape[2] <= 256 and query[0, 0].numel() * key.shape[2] >= 2**16
    return sized and not taped and torch.get_num_threads() == 1 and mkl_is_slow()


class _NumpyProduct(torch.autograd.Function):
    """Of two batches of matrices, which oneDNN does not take."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        out = a.new_empty(*a.shape[:-1], b.shape[-1])
        with np.errstate(all="ignore"):
            np.matmul(a.detach().numpy(), b.detach().numpy(), out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), (gradient,) = ctx.saved_tensors, gradients
        product = _NumpyProduct.apply
        as_b_lies = product(a.mT, gradient) if b.stride(-1) == 1 else product(gradient.mT, a).mT
        return product(gradient, b.mT), as_b_lies


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), needed = ctx.saved_tensors, gradients, ctx.needs_input_grad
        return (
            _product(gradient, weight) if needed[0] else None,
            _product(gradient.T, x) if needed[1] else None,
            gradient.sum(0) if needed[2] else None,
        )


def _product(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN copies a transposed left side, so that should be the smaller one."""
    if a.is_contiguous() or a.numel() <= b.numel():
        return _OneDnnLinear.apply(a, b.T, None)
    return _OneDnnLinear.apply(b.T, a, None).T
