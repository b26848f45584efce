"""robomimic's HDF5, which Isaac Lab and LIBERO also write: a group for each demo."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError, suggest
from ....rl_core.base.schema import Schema
from ..reading import hdf5
from ..reading.absent import what_is_there
from ..reading.arrays import one_per_row
from ..reading.features import as_action, as_reward, choose
from ..reading.images import depth_parts
from ..reading.source import Request, Source


def read(path: Path, request: Request) -> Source:
    file, options = hdf5.open_file(path, request), request.options
    data = hdf5.group(file, "data")
    demos = {
        n: hdf5.group(data, name) for name in map(str, data) if (n := _number(name)) is not None
    }
    if not demos:
        raise DamagedError("It holds no demos.")
    chosen = _mask(file, options.filter_key) if options.filter_key else set(demos)
    first = demos[min(demos)]
    if "obs" not in first:
        raise InputError(
            "It holds the simulator's states, and no observations. Make them first with "
            "robomimic's dataset_states_to_obs.py."
        )
    others = [key for key in hdf5.arrays_in(first) if not key.startswith("next_obs/")]
    action = choose(others, options.action_key or "actions", "action_key")
    rewarded = options.reward_key or [key for key in others if key == "rewards"]
    reward = choose(others, rewarded, "reward_key")
    observed = {n: set(hdf5.arrays_in(hdf5.group(demos[n], "obs"))) for n in chosen & set(demos)}
    if not observed:
        raise DamagedError(f"It holds none of the demos that '{options.filter_key}' lists.")
    lacking = {
        key: {n for n in observed if key not in observed[n]}
        for key in request.wanted(sorted(set.union(*observed.values())))
    }
    numbers, keys = what_is_there(request, observed, chosen - set(demos), lacking)

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            arrays = hdf5.arrays_in(demos[number])
            has_last = all(f"next_obs/{key}" in arrays for key in keys)
            observations = {
                key: hdf5.rows_of(
                    arrays[f"obs/{key}"],
                    hdf5.checked(arrays[f"next_obs/{key}"])[-1] if has_last else None,
                )
                for key in keys
            }
            steps = {f.key: hdf5.rows_of(arrays[f.key]) for f in (*action, *reward)}
            rewards, extras = as_reward(reward, steps), {}
            if "dones" in first:  # it is set on every successful step, so it is no ending
                extras["dones"] = one_per_row("dones", hdf5.checked(arrays["dones"])[()]) != 0
            yield Episode(
                observations,
                as_action(action, steps),
                rewards,
                extras=extras,
                task=_task(data, demos[number]),
                success=_success(demos[number], extras.get("dones"), rewards),
            )

    steps = sum(len(demos[number][action[0].key]) for number in numbers)  # type: ignore[arg-type]
    arrays = hdf5.arrays_in(hdf5.group(demos[numbers[0]], "obs"))
    schema = Schema(depth_parts({key: arrays[key] for key in keys}), (), *_rate_and_robot(data))
    return Source("robomimic", episodes, steps, schema=schema, facts={"observation_keys": keys})


def _attribute(group: h5py.Group, name: str) -> dict[str, Any]:
    return json.loads(group.attrs.get(name) or "{}")


def _rate_and_robot(data: h5py.Group) -> tuple[float | None, str | None]:
    env = _attribute(data, "env_args")
    robosuite, isaac = env.get("env_kwargs") or {}, env.get("sim_args")
    rate = 1 / (isaac["dt"] * isaac["decimation"]) if isaac else robosuite.get("control_freq")
    robot = "+".join(np.atleast_1d(robosuite.get("robots") or []))
    return round(float(rate), 6) if rate else None, robot or None


def _task(data: h5py.Group, demo: h5py.Group) -> str | None:
    """RoboCasa's sentence for the demo, LIBERO's for the file, or else the env's name."""
    libero = "".join(_attribute(data, "problem_info").get("language_instruction", "")).strip('"')
    env_name = _attribute(data, "env_args").get("env_name")
    return _attribute(demo, "ep_meta").get("lang") or libero or env_name or None


def _success(demo: h5py.Group, dones: np.ndarray | None, rewards: np.ndarray | None) -> bool | None:
    if "success" in demo.attrs:  # Isaac Lab's
        return bool(demo.attrs["success"])
    if dones is None:
        return None
    if dones[:-1].any() or not dones.any():
        return bool(dones.any())
    # With done_mode 1 or 2 every last step is done. A sparse reward tells if it was a success.
    return bool(rewards.any()) if rewards is not None and np.isin(rewards, (0, 1)).all() else None


def _number(name: str | bytes | None) -> int | None:
    found = re.fullmatch(r"demo_(\d+)", name.decode() if isinstance(name, bytes) else str(name))
    return int(found[1]) if found else None


def _mask(file: h5py.File, name: str) -> set[int]:
    masks = list(map(str, hdf5.group(file, "mask"))) if "mask" in file else []
    if name not in masks:
        raise InputError(f"filter_key: it has no mask '{name}'. {suggest(name, masks)}".strip())
    if not isinstance(names := hdf5.member(hdf5.group(file, "mask"), name), h5py.Dataset):
        raise DamagedError(f"mask/{name} is not a list of demos.")
    return {number for text in hdf5.checked(names)[()] if (number := _number(text)) is not None}
