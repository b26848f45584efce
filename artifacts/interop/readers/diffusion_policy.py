"""diffusion-policy's Zarr store: flat arrays with free names, and the rows where episodes end."""

from collections.abc import Iterator
from pathlib import Path

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError
from .arrays import blocks, check_ends, check_rows, locate, one_per_row, read_whole, split
from .limits import MAX_PARTS, check_limit
from .source import Request, Source, choose, choose_observation, damage
from .zarr2 import Store, ZarrArray

LIKELY_NOT_OBSERVED = {"reward", "rewards", "done", "dones", "terminal", "terminals", "success"}


def read_diffusion_policy(path: Path, request: Request) -> Source:
    options, store = request.options, Store(path, request.files)
    present = {
        name.removeprefix("data/").removesuffix("/.zarray"): name.removesuffix("/.zarray")
        for name in sorted(store.sizes)
        if name.startswith("data/") and name.endswith("/.zarray")
    }
    for name in store.sizes:  # else the key would drop out of the observation in silence
        folder, _, chunk = name.rpartition("/")
        if (
            chunk[:1].isdigit()
            and folder.count("/") == 1
            and f"{folder}/.zarray" not in store.sizes
        ):
            raise DamagedError(f"{folder}/.zarray is missing.")
    action_key, reward_key = options.action_key or "action", options.reward_key
    wanted = choose(present, [action_key], "action_key")
    wanted |= choose(present, [reward_key] if reward_key else [], "reward_key")
    keys = options.observation_keys or [key for key in present if key not in wanted]
    if not keys:
        raise InputError("It has no key left to be the observation.")
    check_limit("The observation", len(keys), MAX_PARTS, "parts")
    if not options.observation_keys and (odd := sorted(LIKELY_NOT_OBSERVED.intersection(keys))):
        request.warn(
            f"'{odd[0]}' is taken as part of the observation. If it is not, set observation_keys "
            "or reward_key."
        )
    wanted |= choose(present, keys, "observation_keys")
    columns = {key: ZarrArray(store, name) for key, name in wanted.items()}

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
            yield Episode(
                choose_observation({key: part[key] for key in keys}, options),
                part[action_key],
                one_per_row(reward_key, part[reward_key]) if reward_key else None,
            )

    return Source(
        "diffusion-policy",
        episodes,
        int(ends[-1]),
        actions=lambda: blocks(columns[action_key]),
        facts={"observation_keys": list(keys), "action_key": action_key},
    )
