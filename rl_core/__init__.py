"""The learning. What is listed here is public: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base.episode import Episode
    from .base.errors import DamagedError, DemoflowError, InputError, StageError
    from .base.expert_config import ExpertConfig
    from .base.policy import Policy
    from .base.student_config import StudentConfig
    from .data.learner import Batch, Learner, OnlineLearner, Task
    from .data.replay import Transitions
    from .data.training_data import TrainingData
    from .envs.bit_flip import BitFlip
    from .nets.network_policy import NetworkPolicy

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
    "Batch": ".data.learner",
    "BitFlip": ".envs.bit_flip",
    "DamagedError": ".base.errors",
    "DemoflowError": ".base.errors",
    "Episode": ".base.episode",
    "ExpertConfig": ".base.expert_config",
    "InputError": ".base.errors",
    "Learner": ".data.learner",
    "NetworkPolicy": ".nets.network_policy",
    "OnlineLearner": ".data.learner",
    "Policy": ".base.policy",
    "StageError": ".base.errors",
    "StudentConfig": ".base.student_config",
    "Task": ".data.learner",
    "TrainingData": ".data.training_data",
    "Transitions": ".data.replay",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
