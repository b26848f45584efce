"""The columns that a student reads beside its observations. Batch in learner.py lists them."""

import numpy as np

from ..base.episode import EpisodeTable
from ..base.scales import clip_outliers
from ..base.student_config import StudentConfig
from ..nets.codec import make_codec


def make_column(name: str, table: EpisodeTable, config: StudentConfig) -> np.ndarray:  # [steps]
    offsets, lengths = table.step_offsets, np.diff(table.step_offsets)
    steps, last_steps = offsets[-1], offsets[1:] - 1
    match name:
        case "actions" if config.labels != "played":
            return table.extras["intended_actions"]
        case "actions" | "played_actions":
            return make_codec(table.action_space).flatten(table.actions)
        case "timesteps":
            return np.arange(steps) - np.repeat(offsets[:-1], lengths)
        case "terminated":
            terminated = np.zeros(steps, bool)
            terminated[last_steps] = _endings(table, config) == "terminated"
            return terminated
        case "next_observations":  # how many rows ahead it is: 0 where it is unknown
            ahead = np.ones(steps, np.int8)
            ahead[last_steps] = np.diff(table.observation_offsets) - lengths
            return ahead
        case "rewards" if table.rewards is not None:
            return table.rewards.astype(np.float32)
        case "returns_to_go" if table.rewards is not None:
            return returns_to_go(table.rewards, offsets).astype(np.float32)
        case "logits":
            return table.extras[name] / config.temperature
    return table.extras[name]


def returns_to_go(rewards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each step's own reward plus the later ones of its episode, undiscounted."""
    episodes = np.split(rewards, offsets[1:-1])
    return np.concatenate([episode[::-1].cumsum()[::-1] for episode in episodes])


def usable_steps(table: EpisodeTable, config: StudentConfig) -> np.ndarray:  # [steps] bool
    """Those whose targets are known. Only an episode's last step can lack one."""
    usable = np.ones(table.step_offsets[-1], bool)
    if "terminated" in config.needs:
        usable[table.step_offsets[1:] - 1] = _endings(table, config) != "unknown"
    if "next_observations" in config.needs:  # a terminal step needs no successor
        has_next = make_column("next_observations", table, config) > 0
        usable &= has_next | make_column("terminated", table, config)
    return usable


def interpolate_outliers(actions: np.ndarray, continuous: np.ndarray) -> np.ndarray:
    """In place, in flat actions [N, ...], as chunks span them. Gives which steps [N] held one."""
    flat = actions.reshape(len(actions), -1)
    outliers = (flat != clip_outliers(flat)) & continuous
    for column in np.flatnonzero(outliers.any(0)):
        bad, good = np.flatnonzero(outliers[:, column]), np.flatnonzero(~outliers[:, column])
        flat[bad, column] = np.interp(bad, good, flat[good, column])
    return outliers.any(1)


def _endings(table: EpisodeTable, config: StudentConfig) -> np.ndarray:
    return np.where(table.endings == "unknown", config.assumed_ending() or "unknown", table.endings)
