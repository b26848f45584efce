"""Write small files as other tools do, and import them as a user does."""

import dataclasses
import gzip
import warnings

import h5py
import numpy as np
import zarr
from projects import call

from demoflow.artifacts import open_dataset


def imported(source, *options):
    """The dataset, with what the command said as `stderr`. The import must succeed."""
    sources = source if isinstance(source, list) else [source]
    folder = sources[-1].parent
    destination = folder / f"imported-{len(list(folder.iterdir()))}"
    outcome = call("data", "import", *sources, destination, *options)
    assert outcome.status == 0, outcome.stderr
    dataset = open_dataset(destination)
    dataset.stderr = outcome.stderr
    return dataset


def refused(source, *options, status=1):
    """The one line of a refusal, which must leave nothing behind."""
    sources = source if isinstance(source, list) else [source]
    folder = sources[-1].parent
    before = set(folder.iterdir())
    outcome = call("data", "import", *sources, folder / "new" / "dataset", *options)
    assert (outcome.status, outcome.stdout) == (status, ""), outcome.stderr
    assert set(folder.iterdir()) == before
    assert outcome.stderr.splitlines()[-1].startswith("Error: ")
    return outcome.stderr.splitlines()[-1]


def counting(lengths, last=False):
    """Observation t of episode e is [100e + t], so that any shift shows."""
    rows = [100 * e + np.arange(length + last) for e, length in enumerate(lengths)]
    return np.concatenate(rows).astype(np.float32)[:, None]


def seen(dataset):
    return [episode.observations.reshape(-1).tolist() for episode in dataset]


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            if values is not None:
                file[name] = values
    return path


def write_npz(path, arrays):
    np.savez_compressed(path, **{name: v for name, v in arrays.items() if v is not None})
    return path


def d4rl(path, lengths=(3, 2), **changes):
    """Episodes alternate: the first times out, the second terminates."""
    steps, ends = sum(lengths), np.cumsum(lengths) - 1
    arrays = {
        "observations": counting(lengths),
        "actions": np.linspace(-1, 1, steps, dtype=np.float32)[:, None],
        "rewards": np.arange(1.0, steps + 1),
        "terminals": np.isin(np.arange(steps), ends[1::2]),
        "timeouts": np.isin(np.arange(steps), ends[::2]),
    }
    return write_hdf5(path, arrays | changes)


def d3rlpy(path, lengths=(3, 2), **changes):
    arrays = {"version": "2.1", "num_episodes": len(lengths)}
    for i, length in enumerate(lengths):
        arrays[f"observations_{i}"] = counting([length]) + 100 * i
        arrays[f"actions_{i}"] = np.arange(length)[:, None] % 2
        arrays[f"rewards_{i}"] = np.ones((length, 1), np.float32)
        arrays[f"terminated_{i}"] = bool(i % 2)
    return write_hdf5(path, arrays | changes)


def imitation(path, lengths=(3, 2), **changes):
    arrays = {
        "obs": counting(lengths, last=True),
        "acts": np.arange(sum(lengths)) % 2,
        "rews": np.ones(sum(lengths)),
        "indices": np.cumsum(lengths[:-1]),
        "terminal": np.ones(len(lengths), bool),
    }
    return write_npz(path, arrays | changes)


def stable_baselines(path, lengths=(3, 2), **changes):
    arrays = {
        "obs": counting(lengths),
        "actions": np.arange(sum(lengths))[:, None] % 2,
        "rewards": np.ones((sum(lengths), 1), np.float32),
        "episode_starts": counting(lengths)[:, 0] % 100 == 0,
        "episode_returns": np.array(lengths, float),
    }
    return write_npz(path, arrays | changes)


def di_engine(path, rows, **changes):
    """`rows` are (observation, next observation, done). A row's reward is its number."""
    now, after, done = (np.array(column) for column in zip(*rows, strict=True))
    arrays = {
        "obs": now.astype(np.float32)[:, None],
        "next_obs": after.astype(np.float32)[:, None],
        "action": np.arange(len(rows))[:, None] % 2,
        "reward": np.arange(len(rows), dtype=np.float32)[:, None],
        "done": done.astype(bool),
    }
    return write_hdf5(path, arrays | changes)


def diffusion_policy(path, lengths=(3, 2), settings=None, **changes):
    arrays = {"state": counting(lengths), "action": counting(lengths).repeat(2, 1) + 0.5} | changes
    ends = arrays.pop("episode_ends", np.cumsum(lengths))
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=ends)
    for name, values in arrays.items():
        if values is not None:
            chunks = (2, *(min(3, size) for size in values.shape[1:]))
            group.create_array(f"data/{name}", data=values, chunks=chunks, **(settings or {}))
    return path


def minari_dataset(path, observation_space, action_space, lengths=(3, 2), played=None, **settings):
    """By Minari's own writer. Returns the episodes that it was given."""
    from gymnasium.vector.utils import batch_space
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    def draw(space, count, seed):
        batched = batch_space(space, count)
        batched.seed(seed)
        return batched.sample()

    episodes = [
        EpisodeBuffer(
            seed=2**63 + i,
            observations=draw(observation_space, length + 1, i),
            actions=draw(action_space, length, i),
            rewards=list(np.arange(length) + 0.5),
            terminations=[False] * (length - 1) + [i % 2 == 1],
            truncations=[False] * (length - 1) + [True],
            infos={},
        )
        for i, length in enumerate(lengths)
    ]
    episodes = [dataclasses.replace(episode, **played or {}) for episode in episodes]
    path.mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        storage = MinariStorage.new(path / "data", observation_space, action_space, **settings)
        storage.update_episodes(episodes)
        storage.update_metadata({"dataset_id": "test-v0", "minari_version": "0.5.4"})
    return episodes


def dqn_replay(folder, lengths, capacity, saved_at, side=8):
    """Add episodes as Dopamine does, and save the buffer when `add_count` reaches each `saved_at`.

    A frame's first two pixels are its episode and step, both counted from 1.
    """
    folder.mkdir(parents=True)
    store = {
        "observation": np.zeros((capacity, side, side), np.uint8),
        "action": np.zeros(capacity, np.int32),
        "reward": np.zeros(capacity, np.float32),
        "terminal": np.zeros(capacity, np.uint8),
    }
    added = 0
    for episode, length in enumerate(lengths, 1):
        for step in (0, 0, 0, *range(1, length + 1)):
            row = added % capacity
            store["observation"][row, 0, :2] = (episode, step) if step else 0
            store["action"][row], store["reward"][row] = step % 6, step == length
            store["terminal"][row] = step == length
            added += 1
            if added in saved_at:
                arrays = {f"$store$_{name}": values for name, values in store.items()}
                arrays["add_count"] = np.array(added)
                arrays["invalid_range"] = (added - 1 + np.arange(5)) % capacity
                for name, values in arrays.items():
                    save_gzipped(folder / f"{name}_ckpt.{saved_at.index(added)}.gz", values)
    return folder


def save_gzipped(path, values):
    with gzip.open(path, "wb") as file:
        np.save(file, values, allow_pickle=False)
