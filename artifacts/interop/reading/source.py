"""What a reader is given and what it gives back.

A reader is a function `read(path, request)` that returns a Source. It checks what only its own
format promises, and leaves values and spaces to the writer. Its messages leave out the path, which
is added for it. Its observations are the file's own features, or those of them that are `wanted`:
the importer picks, renames and slices them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from ....rl_core.base.episode import Ending, Episode
from ....rl_core.base.errors import DamagedError, DemoflowError, InputError
from ....rl_core.base.schema import Schema
from ....rl_core.base.spaces import MASK_KEY, Tree
from ...datasets.wording import listed
from ..import_options import ImportOptions, option
from .features import choose

SUCCESS_KEYS = ("is_success", "success")  # among an env's infos


@dataclass(frozen=True)
class Request:
    options: ImportOptions
    env_step_limit: int | None
    seed: int
    files: ExitStack  # closes what the reader opens, once the import is over
    warn: Callable[[str], None]
    masked: bool = False  # the env has action masks, which a reader gives as the part MASK_KEY
    repeated: frozenset[Path] = frozenset()  # a folder's files that another source has given
    has_env: bool = False

    def wanted(self, keys: Collection[str], default: Iterable[str] | None = None) -> list[str]:
        """Of the source's features, those that the observation is made from."""
        if specs := self.options.observation_keys:
            default = (feature.key for feature in choose(keys, specs, "observation_keys"))
        mask = [MASK_KEY] if self.masked and MASK_KEY in keys else []
        return list(dict.fromkeys([*(keys if default is None else default), *mask]))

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
    actions: Callable[[], Iterable[Tree]] | None = None
    frame_stack: int = 1  # image observations are known to be stacks of the last so many frames
    single_flag: bool = False  # episodes that are given as terminated may have timed out
    chosen: bool = False  # the reader has applied `observation_keys` itself
    # What the file says of the observations and actions that `episodes` gives: names, kinds,
    # categories, rate and robot. It may leave parts out. Its bounds are not used: see the spaces.
    schema: Schema | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # for the provenance


def success_of(infos: Mapping[str, np.ndarray]) -> bool | None:
    """As an evaluation counts it: by the flag at the episode's last step."""
    flags = next((infos[key][-1:].ravel() for key in SUCCESS_KEYS if key in infos), ())
    return bool(flags[0]) if len(flags) == 1 and flags[0] in (0, 1) else None


def flagged_ending(episode: int, steps: int, request: Request) -> Ending:
    """For formats whose one flag always marks time-outs too. It says nothing without a limit."""
    if (limit := request.options.max_episode_steps) and steps > limit:
        raise InputError(f"Episode {episode} has {steps:,} steps, so the limit was not {limit:,}.")
    return "terminated" if request.step_limit else "unknown"


@contextmanager
def naming_source(path: Path, episode: int | None = None) -> Iterator[None]:
    """Name the source. Libraries report a damaged file with exceptions of every kind."""
    try:
        yield
    except DemoflowError as error:
        raise type(error)(f"Cannot import {path}. {error}") from error
    except PermissionError:
        raise
    except Exception as error:
        where = "" if episode is None else f" at or after episode {episode}"
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or repr(error)
        raise DamagedError(
            f"Cannot import {path}. It is cut short or damaged{where}: {cause[:300].rstrip('.')}."
        ) from error


def name_episodes(numbers: Collection[int]) -> str:
    return f"{'episodes' if len(numbers) > 1 else 'episode'} {listed([*map(str, sorted(numbers))])}"


def what_is_there(
    request: Request,
    wanted: list[str],
    present: Mapping[int, Collection[str]],  # each episode's features
    lost: Collection[int] = (),  # episodes that are listed, and have no data
) -> tuple[list[int], list[str]]:
    """The episodes and features to read. Robot datasets often list some that they lack.

    A feature that no episode has is left out, and so is an episode that lacks another.
    """
    faults = [f"it lists {name_episodes(lost)} without any data"] if lost else []
    numbers, keys = set(present), []
    for key in wanted:
        without = {number for number in present if key not in present[number]}
        if without:
            faults.append(f"{key} is missing in {name_episodes(without)}")
        if len(without) < len(present):
            numbers -= without
            keys.append(key)
    if faults and not request.options.skip_missing:
        raise InputError(
            f"It is not whole: {'; '.join(faults)}. To go on without them, set "
            f"{option('skip_missing')}, or choose the features with {option('observation_keys')}."
        )
    for fault in faults:
        request.warn(f"{fault}, so the import goes on without.")
    if not numbers or not keys:
        raise DamagedError("Nothing is left of it without what is missing.")
    return sorted(numbers), keys
