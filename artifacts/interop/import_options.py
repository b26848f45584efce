"""How to read another tool's data: `[demos.options]`. Imports nothing heavy."""

from typing import Annotated

from pydantic import Field, field_validator

from ...rl_core.base.config import Config, Count


class ImportOptions(Config):
    observation_keys: Annotated[tuple[str, ...], Field(min_length=1, max_length=1000)] | None = None
    """The keys that make up the observation, of a diffusion-policy store or a Dict observation.
    One key gives that array alone. Default: all but the action's and the reward's."""
    action_key: str | None = None
    """The key of a diffusion-policy store that holds the actions. Default: `action`."""
    reward_key: str | None = None
    """The key of a diffusion-policy store that holds the rewards. Default: there are none."""
    fill_missing_chunks: bool = False
    """Read a diffusion-policy store's missing chunks as its fill value, in place of refusing it."""
    max_episode_steps: Count | None = None
    """The step limit that the data was recorded under. It tells time-outs from terminations where
    the file has one flag for both, and cuts a D4RL file without `timeouts` (default for that: the
    env's limit)."""
    steps: Count | None = None
    """Take whole episodes from each source until there are this many steps: drawn across the
    buffers of DQN Replay, and otherwise the first ones. Default: all."""

    @field_validator("observation_keys")
    @classmethod
    def _keys_differ(cls, keys: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if keys and len(set(keys)) < len(keys):
            raise ValueError("names a key twice")
        return keys
