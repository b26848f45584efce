"""The learning. What is listed here is public: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base.episode import Episode
    from .base.errors import DamagedError, DemoflowError, InputError, StageError
    from .base.expert_config import ExpertConfig
    from .base.policy import Policy
    from .base.schema import Schema
    from .base.state import Stateful
    from .base.student_config import StudentConfig, Window
    from .data.learner import Batch, Learner, OnlineLearner, Task
    from .data.replay import Replay, Transitions
    from .data.training_data import TrainingData
    from .envs.bit_flip import BitFlip
    from .fitting import fit
    from .nets.codec import ActionCodec
    from .nets.encoders import Encoder
    from .nets.mlp_policy import MLPPolicy
    from .nets.network_policy import NetworkPolicy
    from .nets.networks import MLP, TwinMLP, polyak_update, target_copy
    from .nets.optimizer import Optimizer
    from .students.supervised import Supervised, imitation_metrics
    from .students.supervised_config import SupervisedConfig

__all__ = [
    "MLP",
    "ActionCodec",
    "Batch",
    "BitFlip",
    "DamagedError",
    "DemoflowError",
    "Encoder",
    "Episode",
    "ExpertConfig",
    "InputError",
    "Learner",
    "MLPPolicy",
    "NetworkPolicy",
    "OnlineLearner",
    "Optimizer",
    "Policy",
    "Replay",
    "Schema",
    "StageError",
    "Stateful",
    "StudentConfig",
    "Supervised",
    "SupervisedConfig",
    "Task",
    "TrainingData",
    "Transitions",
    "TwinMLP",
    "Window",
    "fit",
    "imitation_metrics",
    "polyak_update",
    "target_copy",
]

_HOMES = {
    "ActionCodec": ".nets.codec",
    "Batch": ".data.learner",
    "BitFlip": ".envs.bit_flip",
    "DamagedError": ".base.errors",
    "DemoflowError": ".base.errors",
    "Encoder": ".nets.encoders",
    "Episode": ".base.episode",
    "ExpertConfig": ".base.expert_config",
    "InputError": ".base.errors",
    "Learner": ".data.learner",
    "MLP": ".nets.networks",
    "MLPPolicy": ".nets.mlp_policy",
    "NetworkPolicy": ".nets.network_policy",
    "OnlineLearner": ".data.learner",
    "Optimizer": ".nets.optimizer",
    "Policy": ".base.policy",
    "Replay": ".data.replay",
    "Schema": ".base.schema",
    "StageError": ".base.errors",
    "Stateful": ".base.state",
    "StudentConfig": ".base.student_config",
    "Supervised": ".students.supervised",
    "SupervisedConfig": ".students.supervised_config",
    "Task": ".data.learner",
    "TrainingData": ".data.training_data",
    "Transitions": ".data.replay",
    "TwinMLP": ".nets.networks",
    "Window": ".base.student_config",
    "fit": ".fitting",
    "imitation_metrics": ".students.supervised",
    "polyak_update": ".nets.networks",
    "target_copy": ".nets.networks",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
