"""How to read another tool's data: `[demos.options]`. Imports nothing heavy."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ...rl_core.base.config import Config, Count, Positive, Size, Texts

Keys = str | tuple[str, ...] | None


def split_keys(text: str) -> list[str]:
    """At the commas that are not inside a slice."""
    return [key.strip() for key in re.split(r",(?![^\[]*\])", text)]


def option(name: str) -> str:
    """How a message names an option, for the command and for an experiment."""
    return f"--{name.replace('_', '-')} (demos.options.{name})"


class ImportOptions(Config):
    observation_keys: Annotated[Texts, Field(min_length=1)] | None = None
    """The features or columns that make up the observation. Each is a name or a `*` pattern, which
    may be renamed and sliced, as in `pixels=img` and `agent_pos=state[0:2]`. One gives that array
    alone. Default: all but the action's and the reward's. In a table, `action_mask=NAME` says which
    column is the mask, and a struct's name gives its fields as parts."""
    action_key: Keys = None
    """Those that hold the action; several are joined. Default: the format's own."""
    reward_key: Keys = None
    """Those that hold the reward; several are summed. Default: the format's own, or none."""
    task: Annotated[str, Field(min_length=1)] | None = None
    """One sentence for all the episodes, in place of any that the source has."""
    rate: Positive | None = None
    """The steps a second, for a source that does not record them. One with another is refused."""
    robot: Annotated[str, Field(min_length=1)] | None = None
    """The robot's type, in place of any that the source has."""
    next_observation_keys: Annotated[Texts, Field(min_length=1)] | None = None
    """A table's columns that hold the observation after the step, in the same order."""
    episode_key: Keys = None
    """A table's columns that tell its episodes or units apart. Their rows may be interleaved.
    Default: a column named like `episode_id`; or else each file, unless the clock runs on."""
    time_key: Keys = None
    """A table's column of numbers or dates that puts rows in order; a date and a time of day may
    be two. Default: the file's order."""
    terminated_key: Keys = None
    """A table's flag for a step that ends the task. It may be set at time-outs too. Default, with
    no `episode_key`: a column named like `done`."""
    truncated_key: Keys = None
    """A table's flag for a step after which the episode was cut off."""
    max_gap: Positive | None = None
    """Start a new episode where a table's time moves on by more than this; for dates, in seconds.
    Default: told from the usual step."""
    missing: Literal["refuse", "drop", "previous"] = "refuse"
    """For a table's missing values. `drop` leaves the row out and cuts the episode there.
    `previous` holds the last value of an observation or action, and drops what that cannot fill."""
    category_keys: Texts = ()
    """A table's columns to take as categories, though they hold numbers."""
    date_format: str | None = None
    """How a table writes its dates, such as `%d/%m/%Y %H:%M`. Default: told from them."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Default: told from its numbers."""
    filter_key: str | None = None
    """Take only the demos that this mask of a robomimic file lists, such as `train`."""
    skip_missing: bool = False
    """Go on without the cameras and episodes that a robot dataset lists and lacks, a LeRobot
    set's damaged episodes, and the rewards or columns that only some of the sources have."""
    action_kind: Literal["discrete", "continuous"] | None = None
    """What the actions are, where neither the env nor the file says. Default: a guess."""
    clip_actions: bool = False
    """Clip the actions into the env's bounds, in place of refusing those outside."""
    resize: tuple[Size, Size] | None = None
    """Resize all images to this height and width."""
    fill_missing_chunks: bool = False
    """Read a diffusion-policy store's missing chunks as its fill value, in place of refusing it."""
    max_episode_steps: Count | None = None
    """The step limit that the data was recorded under. It tells time-outs from terminations where
    the file has one flag for both, and cuts a table's series or a D4RL file without `timeouts`.
    Default: the env's limit, or the length at which many episodes stop."""
    steps: Count | None = None
    """Take whole episodes from each source until there are this many steps: drawn across the
    buffers of DQN Replay, and otherwise the first ones. Default: all."""

    @field_validator("resize", mode="before")
    @classmethod
    def _height_and_width(cls, size: object) -> object:
        sides = re.split(r"[,x×]", str(size)) if isinstance(size, str | int) else size
        return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides

    @field_validator("observation_keys", "next_observation_keys")
    @classmethod
    def _keys_differ(cls, keys: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if keys and len(set(keys)) < len(keys):
            raise ValueError("names a key twice")
        return keys
