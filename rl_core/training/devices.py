"""Which device a setting means. The answer is part of the cache key, so it must be quick."""

import ctypes
from functools import cache

from ..base.errors import InputError


def resolve_device(device: str) -> str:
    if device == "cuda" and not _has_cuda():
        raise InputError(
            "device: 'cuda' was asked for, but torch finds no GPU. Use 'auto' or 'cpu'."
        )
    return "cuda" if device != "cpu" and _has_cuda() else "cpu"


def resolve_precision(precision: str, device: str) -> str:
    return precision if precision != "auto" else "bfloat16" if device == "cuda" else "float32"


@cache
def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # no driver, so there is no need to import torch
    import torch

    return torch.cuda.is_available()
