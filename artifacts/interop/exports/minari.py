"""Write a dataset in Minari's HDF5 layout, losslessly, without Minari."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from ....rl_core.base.episode import Episode, tree_leaves
from ....rl_core.base.errors import InputError
from ....rl_core.base.monitor import Monitor
from ....rl_core.base.spaces import leaves, take
from ...datasets.info import recorded_env
from ...datasets.reader import Dataset
from ...store.files import room_for
from ...store.new_folder import new_folder
from ..reading.minari_spaces import space_to_minari

MINARI_VERSION = "0.5.4"  # whose layout this is; Minari refuses a version that it does not list


def export_minari(
    dataset: Dataset, destination: Path, drop_last_step: bool, monitor: Monitor
) -> dict[str, Any]:
    """Returns the counts and the id. What Minari requires and we lack is refused, not made up."""
    if not dataset.has_rewards:
        raise InputError(f"Minari requires rewards, and {dataset.path} has none.")
    for place, _ in (*leaves(dataset.observation_space), *leaves(dataset.action_space)):
        if odd := [key for key in place if key in ("", ".") or "/" in str(key)]:
            raise InputError(f"Minari's HDF5 cannot hold the key '{odd[0]}'.")
    with new_folder(destination) as folder:
        (data := folder / "data").mkdir()
        episodes = steps = 0
        with h5py.File(data / "main_data.hdf5", "w", track_order=True) as file:
            for index, episode in enumerate(dataset):
                if not episode.has_last_observation:
                    if not drop_last_step:
                        raise InputError(
                            f"Minari requires each episode's last observation, and episode {index} "
                            "has none. With --drop-last-step such episodes lose their last action, "
                            "reward and ending instead."
                        )
                    episode = _without_last_step(episode)
                if len(episode):
                    with room_for(f"episode {index}"):
                        _write_episode(file.create_group(f"episode_{episodes}"), episodes, episode)
                    episodes, steps = episodes + 1, steps + len(episode)
                monitor.progress(index + 1, len(dataset))
        if not episodes:
            raise InputError("No step is left once each episode's last is dropped.")
        dataset_id = _dataset_id(destination)
        metadata = {
            "total_episodes": episodes,
            "total_steps": steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": json.dumps(space_to_minari(dataset.observation_space)),
            "action_space": json.dumps(space_to_minari(dataset.action_space)),
            "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
            "dataset_id": dataset_id,
            "description": f"Exported from the demoflow dataset with digest {dataset.digest}.",
            "minari_version": MINARI_VERSION,
        }
        if not dataset.schema.is_implied:  # Minari ignores it, and `data import` reads it
            metadata["demoflow_schema"] = dataset.schema.to_json()
        spec = _env_spec(recorded_env(dataset))
        (data / "metadata.json").write_text(json.dumps(metadata | spec))
    return {"dataset_id": dataset_id, "episodes": episodes, "steps": steps}


def _without_last_step(episode: Episode) -> Episode:
    assert episode.rewards is not None
    extras = {name: values[:-1] for name, values in episode.extras.items()}
    actions, rewards = take(episode.actions, slice(-1)), episode.rewards[:-1]
    return dataclasses.replace(
        episode, actions=actions, rewards=rewards, ending="unknown", extras=extras
    )


def _write_episode(group: h5py.Group, index: int, episode: Episode) -> None:
    rewards, last = np.asarray(episode.rewards), np.arange(len(episode)) == len(episode) - 1
    columns = {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": rewards,
        "terminations": last & episode.terminated,
        "truncations": last & episode.truncated,
        "infos": dict(episode.extras),
    }
    group.create_group("infos")
    for path, values in tree_leaves(columns):
        name = "/".join(key if isinstance(key, str) else f"_index_{key}" for key in path)
        if values.dtype.kind == "U":
            values = np.array(values.tolist(), h5py.string_dtype())
        images = values.dtype == np.uint8 and values.ndim > 2
        group.create_dataset(name, data=values, compression="gzip" if images else None)
    group.attrs.update({"id": index, "total_steps": len(episode)})
    for name in ("sum", "mean", "std", "max", "min"):
        group.attrs[f"rewards_{name}"] = getattr(rewards, name)()
    if episode.seed is not None:
        group.attrs["seed"] = np.uint64(episode.seed)
    for name in ("task", "success", "source"):
        if (value := getattr(episode, name)) is not None:
            group.attrs[name] = value


def _dataset_id(destination: Path) -> str:
    """Minari expects `name-v0`, and in its own folder of datasets, the path from there."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    path = destination.resolve()
    name = path.relative_to(root).as_posix() if root in path.parents else path.name
    name = re.sub(r"[^-\w/]", "-", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _env_spec(env: dict[str, Any]) -> dict[str, str]:
    """So that `recover_environment` works, where Gymnasium alone makes the very same env."""
    spec = gym.registry.get(env.get("id", ""))
    if spec is None or not str(spec.entry_point).startswith("gymnasium.envs."):
        return {}
    wrapped = any(env.get(name) for name in ("wrappers", "observe", "action_mask"))
    if wrapped or env.get("frame_stack") not in (None, 1):
        return {}
    kwargs = spec.kwargs | env.get("kwargs", {})
    limit = env.get("max_episode_steps") or spec.max_episode_steps
    return {"env_spec": dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit).to_json()}
