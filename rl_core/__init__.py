"""The learning. What is listed here is public: see docs/python.md."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The one list of public names. `X as X` tells type checkers that it is exported.
if TYPE_CHECKING:
    from .base.episode import Episode as Episode
    from .base.errors import DamagedError as DamagedError
    from .base.errors import DemoflowError as DemoflowError
    from .base.errors import InputError as InputError
    from .base.errors import StageError as StageError
    from .base.expert_config import ExpertConfig as ExpertConfig
    from .base.policy import Policy as Policy
    from .base.schema import Schema as Schema
    from .base.state import Stateful as Stateful
    from .base.student_config import StudentConfig as StudentConfig
    from .base.student_config import Window as Window
    from .data.learner import Batch as Batch
    from .data.learner import Learner as Learner
    from .data.learner import OnlineLearner as OnlineLearner
    from .data.learner import Task as Task
    from .data.replay import Replay as Replay
    from .data.replay import Transitions as Transitions
    from .data.training_data import TrainingData as TrainingData
    from .envs.bit_flip import BitFlip as BitFlip
    from .fitting import fit as fit
    from .nets.codec import ActionCodec as ActionCodec
    from .nets.encoders import Encoder as Encoder
    from .nets.mlp_policy import MLPPolicy as MLPPolicy
    from .nets.network_policy import NetworkPolicy as NetworkPolicy
    from .nets.networks import MLP as MLP
    from .nets.networks import TwinMLP as TwinMLP
    from .nets.networks import polyak_update as polyak_update
    from .nets.networks import target_copy as target_copy
    from .nets.optimizer import Optimizer as Optimizer
    from .students.supervised import Supervised as Supervised
    from .students.supervised import imitation_metrics as imitation_metrics
    from .students.supervised_config import SupervisedConfig as SupervisedConfig

_HOMES = {
    node.names[0].name: f".{node.module}"
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.level
}
__all__ = sorted(_HOMES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
