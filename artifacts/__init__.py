"""Store datasets and policies, and open them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .datasets.reader import Dataset, open_dataset
    from .datasets.writer import DatasetWriter
    from .loading import load_policy
    from .saving import save_policy

__all__ = ["Dataset", "DatasetWriter", "load_policy", "open_dataset", "save_policy"]

_HOMES = {
    "Dataset": ".datasets.reader",
    "open_dataset": ".datasets.reader",
    "DatasetWriter": ".datasets.writer",
    "load_policy": ".loading",
    "save_policy": ".saving",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without Zarr or torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
