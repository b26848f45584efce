"""diffusion-policy's Zarr store: flat arrays with free names, and the rows where episodes end."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.schema import Schema
from ...datasets.wording import damage
from ..reading.arrays import check_ends, check_rows, locate, read_whole, split
from ..reading.features import as_action, as_reward, choose
from ..reading.images import depth_parts
from ..reading.limits import MAX_PARTS, check_limit
from ..reading.source import Request, Source
from ..reading.zarr_store import Store, ZarrArray

# They follow from the action, so they are no part of the default observation.
REWARDS = ("reward", "rewards")
OUTCOMES = ("done", "dones", "terminal", "terminals", "terminated", "truncated", "success")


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
    rewarded = options.reward_key or [key for key in REWARDS if key in present][:1]
    reward = choose(present, rewarded, "reward_key")
    others = [feature.key for feature in (*action, *reward)]
    keys = request.wanted(present, [k for k in present if k not in (*others, *REWARDS, *OUTCOMES)])
    outcomes = [key for key in OUTCOMES if key in present and key not in (*others, *keys)]
    if not keys:
        raise InputError("It has no key left to be the observation.")
    check_limit("The observation", len(keys), MAX_PARTS, "parts")
    columns = {key: ZarrArray(store, present[key]) for key in (*others, *outcomes, *keys)}

    stored_ends = ZarrArray(store, "meta/episode_ends")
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
            extras = {key: part[key] for key in outcomes}
            actions, rewards = as_action(action, part), as_reward(reward, part)
            success = bool(part["success"].any()) if "success" in part else None
            yield Episode(observations, actions, rewards, extras=extras, success=success)

    def actions() -> Iterator[np.ndarray]:
        acted = {feature.key: columns[feature.key] for feature in action}
        return (as_action(action, part) for part in split(acted, ends))

    facts = {"observation_keys": keys, "action_key": ",".join(f.key for f in action)}
    schema, steps = Schema(depth_parts({key: columns[key] for key in keys}), ()), int(ends[-1])
    return Source("diffusion-policy", episodes, steps, actions=actions, schema=schema, facts=facts)
