"""A task: an env, and the instructions that tell a policy what to do in it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..envs.config import EnvConfig


@dataclass(frozen=True)
class Task:
    name: str  # empty for the one env of an experiment without `[tasks]`
    env: EnvConfig
    instructions: tuple[str, ...] = ()


def instruction_for(seed: int, instructions: Sequence[str]) -> str | None:
    """An episode's sentence follows from its reset seed, so consecutive seeds take them in turn."""
    return instructions[seed % len(instructions)] if instructions else None
