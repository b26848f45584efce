"""The columns that a student reads from one dataset, beside its observations."""

import numpy as np
import torch

from ..base.monitor import warn
from ..base.scales import clip_outliers, clip_reward_outliers
from ..base.student_config import StudentConfig
from ..nets.codec import ActionCodec
from .mixture import Demos


def returns_to_go(rewards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each step's own reward plus the later ones of its episode, undiscounted."""
    episodes = np.split(rewards.astype(np.float64), offsets[1:-1])
    return np.concatenate([episode[::-1].cumsum()[::-1] for episode in episodes])


class Columns:
    """Labels come without their outliers. Observations need no mending, as encoders clip them."""

    def __init__(self, demos: Demos, config: StudentConfig, codec: ActionCodec) -> None:
        self.table, self.config, self.codec = demos.table, config, codec
        self.last_steps, self.endings = self.table.step_offsets[1:] - 1, self.table.endings
        self.steps = int(self.table.step_offsets[-1])
        if assumed := config.assumed_ending():
            self.endings = np.where(self.endings == "unknown", assumed, self.endings)
        self.rewards = self._clean_rewards(demos)
        self.values = {name: self._make(name) for name in ("actions", *config.batch_columns)}
        self.outliers = np.zeros(self.steps, bool)  # the steps whose action holds one
        for name in self.values.keys() & {"actions", "played_actions"}:
            self.values[name] = self._clean_actions(self.values[name])
        self.usable = np.ones(self.steps, bool)  # the steps whose targets are known
        if "terminated" in self.values:
            self.usable[self.last_steps] = self.endings != "unknown"
        if "next_observations" in self.values:  # a terminal step needs no successor
            self.usable &= (self.values["next_observations"] > 0) | self._make("terminated")

    def _make(self, name: str) -> np.ndarray:
        table, lengths = self.table, np.diff(self.table.step_offsets)
        match name:
            case "actions" if self.config.labels != "played" and "intended_actions" in table.extras:
                intended = torch.tensor(table.extras["intended_actions"], dtype=self.codec.dtype)
                return intended.reshape(-1, *self.codec.shape).numpy()  # they may be flat already
            case "actions" | "played_actions":
                return self.codec.flatten(table.actions)
            case "timesteps":
                return np.arange(self.steps) - np.repeat(table.step_offsets[:-1], lengths)
            case "terminated":
                terminated = np.zeros(self.steps, bool)
                terminated[self.last_steps] = self.endings == "terminated"
                return terminated
            case "next_observations":  # how many rows ahead it is: 0 where it is unknown
                ahead = np.ones(self.steps, np.int8)
                ahead[self.last_steps] = np.diff(table.observation_offsets) - lengths
                return ahead
            case "rewards" if self.rewards is not None:
                return self.rewards.astype(np.float32)
            case "returns_to_go" if self.rewards is not None:
                return returns_to_go(self.rewards, table.step_offsets).astype(np.float32)
            case "logits":
                return table.extras[name] / self.config.temperature
        return table.extras[name]

    def _clean_actions(self, actions: np.ndarray) -> np.ndarray:
        """An outlier's step is left out. It is interpolated too, as chunks span it."""
        flat = actions.reshape(len(actions), -1).copy()
        outliers = (flat != clip_outliers(flat)) & self.codec.continuous
        for column in np.flatnonzero(outliers.any(0)):
            bad, good = np.flatnonzero(outliers[:, column]), np.flatnonzero(~outliers[:, column])
            flat[bad, column] = np.interp(bad, good, flat[good, column])
        self.outliers |= outliers.any(1)
        return flat.reshape(actions.shape)

    def _clean_rewards(self, demos: Demos) -> np.ndarray | None:
        if (recorded := self.table.rewards) is None:
            return None
        final = np.zeros(self.steps, bool)
        final[self.last_steps] = self.table.endings != "truncated"
        rewards = clip_reward_outliers(recorded.astype(np.float64), final)
        if len(changed := np.flatnonzero(rewards != recorded)):
            first = changed[0]
            warn(
                f"Clipped {len(changed):,} of the demos' rewards as outliers. The first, at "
                f"{demos.locate(first)}, is {recorded[first]:g}, and counts as {rewards[first]:g}."
            )
        return rewards
