"""diffusion-policy's Zarr store: flat arrays with free names, and the rows where episodes end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import InputError
from ....rl_core.base.schema import Schema
from ..reading.arrays import damage_at, one_per_row, split, stated_ends
from ..reading.features import as_action, as_reward, choose
from ..reading.images import depth_parts
from ..reading.source import Request, Source
from ..reading.zarr_store import Store

# They follow from the action, so they are no part of the default observation.
REWARDS = ("reward", "rewards")
OUTCOMES = ("done", "dones", "terminal", "terminals", "terminated", "truncated", "success")
LEFT_OUT = "If its writer left out chunks that are all zeros, set fill_missing_chunks"


def read(path: Path, request: Request) -> Source:
    options, store = request.options, Store(path, request.files)
    present = store.keys()
    action = choose(present, options.action_key or "action", "action_key")
    rewarded = options.reward_key or [key for key in REWARDS if key in present][:1]
    reward = choose(present, rewarded, "reward_key")
    others = [feature.key for feature in (*action, *reward)]
    keys = request.wanted(present, [k for k in present if k not in (*others, *REWARDS, *OUTCOMES)])
    outcomes = [key for key in OUTCOMES if key in present and key not in (*others, *keys)]
    if not keys:
        raise InputError("It has no key left to be the observation.")
    # A missing chunk of the ends reads as zeros, which do not rise.
    stored_ends = store.array("meta/episode_ends", lambda row, file: None)
    ends = stated_ends("episode_ends", one_per_row("episode_ends", stored_ends))

    def on_missing(row: int, file: str) -> None:
        if not options.fill_missing_chunks:
            raise damage_at(row, ends, f"{file} is missing. {LEFT_OUT}")

    columns = {key: store.array(f"data/{key}", on_missing) for key in (*others, *outcomes, *keys)}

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
