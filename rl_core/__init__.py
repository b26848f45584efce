"""The learning. What is listed here is public: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import StudentConfig
    from .episode import Episode
    from .errors import DamagedError, DemoflowError, InputError, StageError
    from .learner import Batch, Learner
    from .network_policy import NetworkPolicy
    from .policy import Policy
    from .training_data import TrainingData

__all__ = [
    "Batch",
    "DamagedError",
    "DemoflowError",
    "Episode",
    "InputError",
    "Learner",
    "NetworkPolicy",
    "Policy",
    "StageError",
    "StudentConfig",
    "TrainingData",
]

_HOMES = {
    "Batch": ".learner",
    "DamagedError": ".errors",
    "DemoflowError": ".errors",
    "Episode": ".episode",
    "InputError": ".errors",
    "Learner": ".learner",
    "NetworkPolicy": ".network_policy",
    "Policy": ".policy",
    "StageError": ".errors",
    "StudentConfig": ".config",
    "TrainingData": ".training_data",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
