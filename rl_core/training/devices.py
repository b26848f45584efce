"""Which device a setting means. The answer is part of the cache key, so it must be quick."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from ..base.config import StageConfig
from ..base.errors import InputError

# Of an update's forward pass. `cartpole`'s DT has 10**8, and an H100 saves it only seconds.
FEWEST_PRODUCTS = 2**28


@dataclass(frozen=True)
class Hardware:
    cuda: bool = False
    bfloat16: bool = False  # GPUs before Ampere only emulate it


_assumed: ContextVar[Hardware | None] = ContextVar("hardware", default=None)


def hardware() -> Hardware:
    return _assumed.get() or _this_machine()


@contextmanager
def assuming(other: Hardware) -> Iterator[None]:
    """For stages that will run on another machine, such as a cluster's."""
    token = _assumed.set(other)
    try:
        yield
    finally:
        _assumed.reset(token)


def resolve_device(device: str, benefits_from_gpu: Callable[[], bool] = lambda: True) -> str:
    if device == "mps":
        return _apple_gpu()
    if device == "cuda" and not hardware().cuda:
        raise InputError(
            "device: 'cuda' was asked for, but torch finds no GPU. Use 'auto' or 'cpu'."
        )
    if device == "auto":
        return "cuda" if hardware().cuda and benefits_from_gpu() else "cpu"
    return device


def is_large(config: StageConfig) -> bool:
    """Whether its updates are quicker on a GPU, even without images."""
    products = config.products_per_update()
    return products is None or products >= FEWEST_PRODUCTS


def resolve_precision(precision: str, device: str) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if device == "cuda" and hardware().bfloat16 else "float32"


def _apple_gpu() -> str:
    import torch

    if not torch.backends.mps.is_available():
        raise InputError("device: 'mps' was asked for, but torch finds no Apple GPU. Use 'cpu'.")
    return "mps"


@cache
def _this_machine() -> Hardware:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Hardware()  # no driver, so there is no need to import torch
    import torch

    cuda = torch.cuda.is_available()
    return Hardware(cuda, cuda and torch.cuda.is_bf16_supported(including_emulation=False))
