"""Load what a reference names: `.dqn:DQN` in this package."""

import importlib
from typing import Any


def load_reference(reference: str) -> Any:
    module, _, name = reference.rpartition(":")
    return getattr(importlib.import_module(module, __package__), name)
