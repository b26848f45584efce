"""What `data edit` and `datasets.NAME.from` do to their sources. Imports nothing heavy.

An episode is named by its index in the sources, a range such as `0-9`, or its id.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints, field_validator

from ...rl_core.base.config import Config, Texts, Whole

ID = r"[0-9a-f]{16}"
INDEX = r"[0-9]{1,12}"


def _items(value: Any) -> list[str]:
    """Of a list, a number, or a text with commas or spaces."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return re.sub(r"\s*([-:])\s*", r"\1", text.lower().replace("–", "-")).replace(",", " ").split()


def _ascends(span: str) -> bool:
    first, _, last = span.partition("-")
    return not (first and last) or int(first) <= int(last)


def episode_names(value: Any) -> tuple[str, ...]:
    for name in (names := _items(value)):
        if not (re.fullmatch(f"{ID}|{INDEX}(-{INDEX})?", name) and _ascends(name)):
            raise ValueError(
                f"'{name[:40]}' is not an index such as 3, a range such as 0-9, or an episode's id"
            )
    return tuple(dict.fromkeys(names))


def _segments(value: Any) -> tuple[str, ...]:
    for segment in (segments := _items(value)):
        fits = re.fullmatch(f"({ID}|{INDEX}):({INDEX})?-({INDEX})?", segment)
        if not (fits and _ascends(segment.partition(":")[2])):
            raise ValueError(
                f"'{segment[:60]}' is not an episode and its steps, such as 3:10-199 or 3:200-"
            )
    return tuple(dict.fromkeys(segments))


EpisodeNames = Annotated[tuple[str, ...], BeforeValidator(episode_names)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Edits(Config):
    drop: EpisodeNames = ()
    """Leave out these episodes: indices, ranges or ids, as in `[3, "10-19", "9f2c41d07be3a655"]`.
    Indices count through the sources in their order. An id still means the same episode, or is
    refused, when a source changes."""
    keep: EpisodeNames | None = None
    """Take only these episodes. Default: all."""
    successful: bool = False
    """Keep only the episodes that succeed."""
    keep_tasks: Texts = ()
    """Take only the episodes that have one of these sentences."""
    drop_duplicates: bool = False
    """Leave out the episodes that `data check` finds to repeat another."""
    drop_worst: Whole = 0
    """Leave out this many more episodes: those that `data check` ranks lowest."""
    segments: Annotated[tuple[str, ...], BeforeValidator(_segments)] = ()
    """Take only these steps of an episode, as in `"3:10-199"`. Several segments of one episode
    split it: `["3:0-199", "3:200-"]`. The other episodes stay whole."""
    trim_start: Whole = 0
    """Cut this many steps from the start of each episode."""
    trim_end: Whole = 0
    """Cut this many steps from the end of each episode."""
    trim_idle: bool = False
    """Cut the idle starts and ends that `data check` finds."""
    task: Words | None = None
    """Give all the episodes this sentence."""
    task_of: Mapping[str, Words] = {}
    """Give some episodes a sentence, as in `{ "0-9" = "Pick up the cube" }`."""
    mark_successful: EpisodeNames = ()
    """Label these episodes as successes."""
    mark_failed: EpisodeNames = ()
    """Label these episodes as failures."""
    rename: Mapping[str, Words] = {}
    """New names for parts, cameras, elements or tasks, as in `{ laptop = "top" }`. They are given
    before a merge, so they can make its sources agree."""
    remove: Texts = ()
    """Leave out these parts of the observation, such as a camera."""
    skip_missing: bool = False
    """Merge without the rewards or extra columns that only some of the sources have."""

    @field_validator("task_of", mode="before")
    @classmethod
    def _keys_name_episodes(cls, tasks: Any) -> Any:
        if not isinstance(tasks, Mapping):
            return tasks
        return {",".join(episode_names(names)): task for names, task in tasks.items()}
