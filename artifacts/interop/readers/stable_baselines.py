"""The `.npz` of the older Stable Baselines' expert trajectories."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ...datasets.wording import damage
from ..reading.arrays import check_flags, one_per_row, split
from ..reading.npz import Npz
from ..reading.source import Request, Source, flagged_ending


def read(path: Path, request: Request) -> Source:
    file = Npz(path, request)
    columns = {name: file.array(name) for name in ("obs", "actions", "rewards")}
    starts, returns = (one_per_row(n, file.array(n)) for n in ("episode_starts", "episode_returns"))
    ends = np.append(np.flatnonzero(starts[1:] == 1) + 1, len(starts))
    check_flags("episode_starts", starts, ends)
    if not starts[:1].any():
        raise damage(0, 0, "episode_starts is not set, so the episode's start is missing")
    if len(returns) != len(ends):
        what = f"episode_starts gives {len(ends):,} episodes, and episode_returns {len(returns):,}"
        raise damage(min(len(returns), len(ends)), None, what)

    def episodes() -> Iterator[Episode]:
        for index, part in enumerate(split(columns, ends)):
            rewards = one_per_row("rewards", part["rewards"]).astype(np.float64)
            # The stated return may have been summed in float32.
            if abs(rewards.sum() - returns[index]) > 1e-4 * np.abs(rewards).sum() + 1e-4:
                what = f"its rewards sum to {rewards.sum():g}, not the stated {returns[index]:g}"
                raise damage(index, None, what)
            ending = flagged_ending(index, len(rewards), request)
            yield Episode(part["obs"], part["actions"], rewards, ending)

    actions, has_limit = columns["actions"].blocks, bool(request.step_limit)
    return Source("stable-baselines", episodes, len(starts), actions=actions, single_flag=has_limit)
