"""The folder that `demoflow serve --record` fills, read as one dataset.

    recording.json  marks it
    000000/, …      one ordinary dataset for each episode, which appears whole or not at all

So a finished episode is never written again, and the folder can be read while robots add to it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...rl_core.base.episode import Episode, EpisodeTable
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.base.spaces import Tree, TreePath, build_tree, concatenate, take
from ..store.files import hash_json, read_sealed
from .attributes import RECORDING
from .frame_cache import RawImages
from .frames import Frames
from .reader import Dataset

VERSION = 1


def episode_folders(path: Path) -> list[Path]:
    read_sealed(path / RECORDING, "recording", VERSION)
    numbered = (each for each in path.iterdir() if each.name.isdecimal() and each.is_dir())
    return sorted(numbered, key=lambda folder: int(folder.name))


class Recording(Dataset):
    """The episodes that were finished when it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._episodes = episodes = [Dataset(folder) for folder in episode_folders(path)]
        if not episodes:
            raise InputError(f"{path} is a recording that holds no episode yet.")
        first = episodes[0]
        if odd := [each for each in episodes if len(each) > 1 or each.schema != first.schema]:
            raise DamagedError(f"{odd[0].path} is not of this recording. Move it out.")
        self.schema, self.extras, self.frame_stack = first.schema, first.extras, 1
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.digest = hash_json([each.digest for each in episodes])
        self.stored_bytes = sum(each.stored_bytes for each in episodes)
        self.has_rewards = all(each.has_rewards for each in episodes)
        self.lengths = np.concatenate([each.lengths for each in episodes])
        self.endings = np.concatenate([each.endings for each in episodes])
        self._annotations = [each._annotations[0] for each in episodes]
        models = dict.fromkeys(annotation.source for annotation in self._annotations)
        self.provenance = {
            "served": list(models),
            "guessed_spaces": first.provenance.get("guessed_spaces", []),
        }

    def episode(self, index: int, decode: bool = True) -> Episode:
        # Opened anew, as a dataset keeps what it has read in memory.
        episode = Dataset(self._episodes[index].path).episode(0, decode)
        return episode if self.has_rewards else replace(episode, rewards=None)

    def actions(self, steps: slice = slice(None)) -> Tree:
        return take(concatenate([each.actions() for each in self._episodes]), steps)

    def returns(self) -> np.ndarray | None:
        return np.array([e.returns() for e in self._episodes]).ravel() if self.has_rewards else None

    def verify(self) -> None:
        for each in self._episodes:
            each.verify()

    def images(self, index: int, path: TreePath) -> Frames | RawImages:
        return Dataset(self._episodes[index].path).images(0, path)

    def table(self, scratch: Path | None = None, frames: Path | None = None) -> EpisodeTable:
        offsets = np.cumsum([0, *(each._observation_offsets[1] for each in self._episodes)])
        parts = {part.path: part for part in self.schema.observations}

        def observations(path: TreePath) -> Tree:
            if parts[path].kind in ("rgb", "depth"):
                return self._image_column(parts[path], offsets, scratch, frames)
            return np.concatenate([each._observed(0, path) for each in self._episodes])

        rewards = [each._read("rewards") for each in self._episodes if self.has_rewards]
        return EpisodeTable(
            self.observation_space,
            self.action_space,
            build_tree(self.observation_space, observations),
            offsets,
            np.cumsum([0, *self.lengths]),
            self.actions(),
            np.concatenate(rewards) if rewards else None,
            concatenate([each._extras() for each in self._episodes]),
            self.endings,
            self.schema,
            self.tasks,
            self.successes,
            [annotation.has_intervention for annotation in self._annotations],
        )
