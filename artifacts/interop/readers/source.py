"""What a reader is given and what it gives back.

A reader is a function that returns a Source. It checks what only its own format promises, and
leaves values and spaces to the writer. Its messages leave out the path, which is added for it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space

from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import DamagedError, InputError, suggest
from ..import_options import ImportOptions

Part = TypeVar("Part")


@dataclass(frozen=True)
class Request:
    options: ImportOptions
    env_step_limit: int | None
    seed: int
    files: ExitStack  # closes what the reader opens, once the import is over
    warn: Callable[[str], None]

    @property
    def step_limit(self) -> int | None:
        return self.options.max_episode_steps or self.env_step_limit


@dataclass(frozen=True)
class Source:
    format: str
    episodes: Callable[[], Iterator[Episode]]  # each call starts again
    steps: int | None  # for the progress bar
    observation_space: Space | None = None
    action_space: Space | None = None
    # All the actions, if they are much cheaper to read than the episodes.
    actions: Callable[[], Iterable[np.ndarray]] | None = None
    frame_stack: int = 1  # image observations are known to be stacks of the last so many frames
    facts: dict[str, Any] = field(default_factory=dict)  # for the provenance


def damage(episode: int, step: int | None, what: str) -> DamagedError:
    return DamagedError(f"Episode {episode}{'' if step is None else f', step {step}'}: {what}.")


def ending_by_limit(episode: int, steps: int, limit: int | None) -> Ending:
    """For formats with one flag for both kinds of ending. Only the step limit tells them apart."""
    if limit is None:
        return "unknown"
    if steps > limit:
        raise InputError(f"Episode {episode} has {steps:,} steps, so the limit was not {limit:,}.")
    return "truncated" if steps == limit else "terminated"


def choose(parts: Mapping[str, Part], keys: Iterable[str], option: str) -> dict[str, Part]:
    for key in keys:
        if key not in parts:
            listed = f"It has: {', '.join(sorted(parts))}." if len(parts) <= 30 else ""
            raise InputError(f"{option}: it has no key '{key}'. {listed or suggest(key, parts)}")
    return {key: parts[key] for key in keys}


def choose_observation(observation: Any, options: ImportOptions) -> Any:
    """Apply `observation_keys` to a mapping of arrays or of spaces."""
    if not (keys := list(options.observation_keys or ())):
        return observation
    if not isinstance(observation, Mapping):
        raise InputError("observation_keys: its observations are not a Dict.")
    chosen = choose(observation, keys, "observation_keys")
    return chosen if len(keys) > 1 else chosen[keys[0]]
