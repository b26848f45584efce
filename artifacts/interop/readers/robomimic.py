"""robomimic's HDF5, which Isaac Lab and LIBERO also write: a group for each demo."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....rl_core.base.episode import Episode
from ....rl_core.base.errors import DamagedError, InputError, suggest
from ....rl_core.base.schema import Schema
from ..reading import hdf5
from ..reading.arrays import one_per_row
from ..reading.features import as_action, as_reward, choose
from ..reading.images import depth_parts
from ..reading.source import Request, Source, what_is_there


def read(path: Path, request: Request) -> Source:
    file, options = hdf5.open_file(path, request), request.options
    data = hdf5.member(file, "data")
    demos = {number: hdf5.member(data, name) for number, name in _numbered(data).items()}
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
    observed = {n: set(hdf5.arrays_in(hdf5.member(demos[n], "obs"))) for n in chosen & set(demos)}
    wanted = request.wanted(sorted(set().union(*observed.values())))
    numbers, keys = what_is_there(request, wanted, observed, chosen - set(demos))

    def episodes() -> Iterator[Episode]:
        for number in numbers:
            arrays = hdf5.arrays_in(demos[number])
            has_last = all(f"next_obs/{key}" in arrays for key in keys)
            observations = {}
            for key in keys:
                last = hdf5.check_stored(arrays[f"next_obs/{key}"])[-1] if has_last else None
                observations[key] = hdf5.values(arrays[f"obs/{key}"], last)
            steps = {f.key: hdf5.values(arrays[f.key]) for f in (*action, *reward)}
            rewards, extras = as_reward(reward, steps), {}
            if "dones" in first:  # it is set on every successful step, so it is no ending
                extras["dones"] = one_per_row("dones", hdf5.rows(arrays["dones"])) != 0
            yield Episode(
                observations,
                as_action(action, steps),
                rewards,
                extras=extras,
                task=_task(data, demos[number]),
                success=_success(demos[number], extras.get("dones"), rewards),
            )

    steps = sum(len(demos[number][action[0].key]) for number in numbers)
    arrays = hdf5.arrays_in(hdf5.member(demos[numbers[0]], "obs"))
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


def _numbered(names: Iterable[str]) -> dict[int, str]:
    return {int(name[5:]): name for name in names if re.fullmatch(r"demo_\d+", name)}


def _mask(file: h5py.File, name: str) -> set[int]:
    masks: Any = hdf5.member(file, "mask") if "mask" in file else ()
    if name not in masks:
        raise InputError(f"filter_key: it has no mask '{name}'. {suggest(name, masks)}".strip())
    return set(_numbered(hdf5.check_stored(hdf5.member(masks, name)).asstr()[()]))
