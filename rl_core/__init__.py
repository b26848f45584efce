"""The learning. What is listed here is public: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bit_flip import BitFlip
    from .config import ExpertConfig, StudentConfig
    from .episode import Episode
    from .errors import DamagedError, DemoflowError, InputError, StageError
    from .learner import Batch, Learner, OnlineLearner, Task
    from .network_policy import NetworkPolicy
    from .policy import Policy
    from .replay import Transitions
    from .training_data import TrainingData

__all__ = [
    "Batch",
    "BitFlip",
    "DamagedError",
    "DemoflowError",
    "Episode",
    "ExpertConfig",
    "InputError",
    "Learner",
    "NetworkPolicy",
    "OnlineLearner",
    "Policy",
    "StageError",
    "StudentConfig",
    "Task",
    "TrainingData",
    "Transitions",
]

_HOMES = {
    "Batch": ".learner",
    "BitFlip": ".bit_flip",
    "DamagedError": ".errors",
    "DemoflowError": ".errors",
    "Episode": ".episode",
    "ExpertConfig": ".config",
    "InputError": ".errors",
    "Learner": ".learner",
    "NetworkPolicy": ".network_policy",
    "OnlineLearner": ".learner",
    "Policy": ".policy",
    "StageError": ".errors",
    "StudentConfig": ".config",
    "Task": ".learner",
    "TrainingData": ".training_data",
    "Transitions": ".replay",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
