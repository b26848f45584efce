"""Which device a setting means. The answer is part of the cache key, so it must be quick."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from ..base.errors import InputError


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


def resolve_device(device: str) -> str:
    if device == "cuda" and not hardware().cuda:
        raise InputError(
            "device: 'cuda' was asked for, but torch finds no GPU. Use 'auto' or 'cpu'."
        )
    return "cuda" if device != "cpu" and hardware().cuda else "cpu"


def resolve_precision(precision: str, device: str) -> str:
    if precision != "auto":
        return precision
    return "bfloat16" if device == "cuda" and hardware().bfloat16 else "float32"


@cache
def _this_machine() -> Hardware:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Hardware()  # no driver, so there is no need to import torch
    import torch

    cuda = torch.cuda.is_available()
    return Hardware(cuda, cuda and torch.cuda.is_bf16_supported(including_emulation=False))
