"""diffusion-policy's Zarr store: flat arrays with free names, and the rows where episodes end."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from ..reading.arrays import check_ends, check_rows, locate, read_whole, split
from ..reading.features import as_action, as_reward, choose
from ..reading.limits import MAX_PARTS, check_limit
from ..reading.source import Request, Source, damage
from ..reading.zarr_store import Store

LIKELY_NOT_OBSERVED = {"reward", "rewards", "done", "dones", "terminal", "terminals", "success"}


def read(path: Path, request: Request) -> Source:
    options, store = request.options, Store(path, request.files)
    present = {n.removeprefix("data/"): n for n in store.arrays() if n.startswith("data/")}
    for name in store.sizes:  # else the key would drop out of the observation in silence
        chunk = re.fullmatch(r"data/([^/]+)/(c[./])?\d[\d./]*", name)
        if chunk and chunk[1] not in present:
            raise DamagedError(
                f"data/{chunk[1]}/{'zarr.json' if chunk[2] else '.zarray'} is missing."
            )
    action = choose(present, options.action_key or "action", "action_key")
    reward = choose(present, options.reward_key or (), "reward_key")
    others = [feature.key for feature in (*action, *reward)]
    keys = request.wanted(present, [key for key in present if key not in others])
    if not keys:
        raise InputError("It has no key left to be the observation.")
    check_limit("The observation", len(keys), MAX_PARTS, "parts")
    if not options.observation_keys and (odd := sorted(LIKELY_NOT_OBSERVED.intersection(keys))):
        request.warn(
            f"'{odd[0]}' is taken as part of the observation. If it is not, set observation_keys "
            "or reward_key."
        )
    columns = {key: store.array(present[key]) for key in (*others, *keys)}

    stored_ends = store.array("meta/episode_ends")
    if missing := stored_ends.first_missing_chunk():
        raise DamagedError(f"{missing[1]} is missing.")
    ends = check_ends("episode_ends", read_whole("episode_ends", stored_ends))
    check_rows(columns, ends)
    for array in columns.values():
        if not options.fill_missing_chunks and (missing := array.first_missing_chunk()):
            raise damage(
                *locate(missing[0], ends),
                f"{missing[1]} is missing. If its writer left out chunks that are all zeros, set "
                "fill_missing_chunks",
            )

    def episodes() -> Iterator[Episode]:
        for part in split(columns, ends):
            observations = {key: part[key] for key in keys}
            yield Episode(observations, as_action(action, part), as_reward(reward, part))

    def actions() -> Iterator[np.ndarray]:
        acted = {feature.key: columns[feature.key] for feature in action}
        return (as_action(action, part) for part in split(acted, ends))

    facts = {"observation_keys": keys, "action_key": ",".join(f.key for f in action)}
    return Source("diffusion-policy", episodes, int(ends[-1]), actions=actions, facts=facts)
