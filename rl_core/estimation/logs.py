"""Logged steps as an estimator reads them, beside what a policy would have done in each."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor
from torch.nn import functional as F

from ..base.episode import EpisodeTable
from ..base.errors import InputError, StageError
from ..base.monitor import warn
from ..base.packing import Packer
from ..base.policy import Policy
from ..base.spaces import Tree, is_image, take
from ..nets.codec import make_codec
from ..nets.encoders import CLIP, OneHotEncoder
from .config import EstimateConfig

MAX_HORIZON = 500  # by default: errors add up with every step
MIN_STRETCHES = 10  # fewer would show too little of the logs' luck
MIN_STEPS = 200
MAX_OBSERVED_VALUES = 2**24  # that a policy is given at once


class TooFewSteps(InputError):
    pass


@dataclass(frozen=True)
class Logs:
    """N steps in S stretches. A stretch is an episode, or `horizon` steps of a longer one."""

    states: Tensor  # [N, F]
    actions: Tensor  # [N, A] choices one-hot, and the logs' range of other values scaled to ±1
    chosen: Tensor  # [N, A] the policy's, likewise
    rewards: Tensor  # [N] float64
    next_states: Tensor  # [N, F]
    next_chosen: Tensor  # [N, A]
    terminated: Tensor  # [N] bool; False at a time limit
    usable: Tensor  # [N] bool; False where it went on to a state that was not recorded
    stretch: Tensor  # [N] in order
    starts: Tensor  # the first steps of the stretches that values are averaged over
    horizon: int


def default_horizon(lengths: np.ndarray, terminated: np.ndarray) -> int:
    """Where episodes end by themselves, the longest shows how far a policy can get."""
    episode = lengths.max() if terminated.any() else np.median(lengths)
    return max(1, int(min(episode, MAX_HORIZON, lengths.sum() // MIN_STRETCHES)))


def read_logs(table: EpisodeTable, policy: Policy, config: EstimateConfig) -> Logs:
    """All but the policy's actions is the same for every policy."""
    assert table.rewards is not None
    _warn_of_blind_spots(table, config)
    lengths, ended = np.diff(table.step_offsets), table.endings == "terminated"
    ended |= (table.endings == "unknown") & (config.unknown_endings == "terminated")
    horizon = config.horizon or default_horizon(lengths, ended)

    # The stretches: each one's episode, first step in it, and length.
    counts = -(-lengths // horizon)
    episode, first = np.repeat(np.arange(len(lengths)), counts), _count_up(counts) * horizon
    sizes = np.minimum(lengths[episode] - first, horizon)
    order = np.random.default_rng(0).permutation(len(sizes))
    kept = np.sort(order[sizes[order].cumsum() - sizes[order] < config.max_steps])
    episode, first, sizes = episode[kept], first[kept], sizes[kept]
    ends = ended[episode] & (first + sizes == lengths[episode])
    whole = ends | (sizes == horizon)
    if whole.sum() < 2 or sizes.sum() < MIN_STEPS:
        raise TooFewSteps(
            f"There is no estimate. It needs {MIN_STEPS} steps, with two stretches of "
            f"estimate.horizon ({horizon:,}), which these demos do not hold."
        )
    if (whole & (first == 0)).sum() >= MIN_STRETCHES:  # or else it is one long series
        whole &= first == 0

    rows = table.observation_offsets[episode] + first
    seen = np.minimum(sizes + 1, table.observation_offsets[episode + 1] - rows)
    steps = table.step_offsets[episode] + first
    states, chosen = _replay(table, policy, rows, steps, sizes, seen)
    stretch, within = np.repeat(np.arange(len(sizes)), sizes), _count_up(sizes)
    now, goes_on = (seen.cumsum() - seen)[stretch] + within, within + 1 < seen[stretch]
    terminated = ends[stretch] & (within + 1 == sizes[stretch])
    logged = steps[stretch] + within
    actions = _action_features(table.action_space, take(table.actions, logged))
    low, high = actions.amin(0), actions.amax(0)
    half_range = torch.where(high > low, (high - low) / 2, 0.5)
    actions, chosen = ((x - (high + low) / 2) / half_range for x in (actions, chosen))
    return Logs(
        states=states[now],
        actions=actions,
        chosen=chosen[now],
        rewards=torch.tensor(table.rewards[logged], dtype=torch.float64),
        next_states=states[now + goes_on],
        next_chosen=chosen[now + goes_on],
        terminated=torch.from_numpy(terminated),
        usable=torch.from_numpy(goes_on | terminated),
        stretch=torch.from_numpy(stretch),
        starts=torch.from_numpy((sizes.cumsum() - sizes)[whole]),
        horizon=horizon,
    )


def _replay(
    table: EpisodeTable,
    policy: Policy,
    rows: np.ndarray,  # [S] each stretch's first observation,
    steps: np.ndarray,  # its first step,
    sizes: np.ndarray,  # its number of steps,
    seen: np.ndarray,  # and of observations
) -> tuple[Tensor, Tensor]:
    """Each observation's features and the policy's action, told at each step what was played."""
    assert table.rewards is not None
    packer, offsets = Packer(table.observation_space), seen.cumsum() - seen
    together = max(1, min(1024, MAX_OBSERVED_VALUES // packer.size))
    places, states, chosen = [], [], []
    for group in np.split(np.arange(len(rows)), range(together, len(rows), together)):
        policy.reset(None, group.tolist())
        for step in range(seen[group].max()):
            envs = np.flatnonzero(seen[group] > step)
            observations = take(table.observations, rows[group[envs]] + step)
            places.append(offsets[group[envs]] + step)
            states.append(_state_features(packer, observations))
            actions = policy.act(observations, envs.tolist())
            chosen.append(_action_features(table.action_space, actions))
            if len(envs := np.flatnonzero(sizes[group] > step)):
                played = steps[group[envs]] + step
                policy.observe(take(table.actions, played), table.rewards[played], envs.tolist())
    order = np.concatenate(places).argsort()
    features, actions = torch.cat(states)[order], torch.cat(chosen)[order]
    if not actions.isfinite().all():
        raise StageError("The policy chose a NaN action.")
    spread = features.std(0)
    binary = ((features == 0) | (features == 1)).all(0)  # a rare category must not loom large
    features = (features - features.mean(0)) / torch.where(binary | (spread == 0), 0.5, spread)
    return features.clamp(-CLIP, CLIP), actions


def _state_features(packer: Packer, observations: Tree) -> Tensor:  # [B, F]
    rows, features = torch.tensor(packer.pack(observations), dtype=torch.float32), []
    for part in packer.parts:
        values = rows[:, part.columns]
        if is_image(part.space):
            values = _thumbnails(values.unflatten(1, part.shape))
        elif isinstance(part.space, Discrete | MultiDiscrete):
            values = OneHotEncoder(part)(rows)
        features.append(values)
    return torch.cat(features, dim=1)


def _thumbnails(pictures: Tensor) -> Tensor:
    """Each axis is averaged down to 8, so channels are kept wherever they lie."""
    cubes = pictures.reshape(len(pictures), -1, *pictures.shape[-2:])
    depth, height, width = (min(n, 8) for n in cubes.shape[1:])
    return F.adaptive_avg_pool3d(cubes[:, None], (depth, height, width)).flatten(1)


def _action_features(space: Space, actions: Tree) -> Tensor:  # [B, A]
    codec = make_codec(space)
    centre, scale = (torch.tensor(x, dtype=torch.float32) for x in (codec.centre, codec.scale))
    return codec.features(codec.from_env(torch.from_numpy(codec.flatten(actions)), centre, scale))


def _count_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _warn_of_blind_spots(table: EpisodeTable, config: EstimateConfig) -> None:
    if any(is_image(part.space) for part in Packer(table.observation_space).parts):
        warn("The estimate sees pictures at only 8 by 8 pixels, which may hide what matters.")
    unknown = np.diff(table.step_offsets)[table.endings == "unknown"]
    if len(set(unknown[:-1])) > 1 and config.unknown_endings == "truncated":
        warn(
            "These episodes differ in length, and how they ended was not recorded. The estimate "
            "takes them as cut short. If they failed or finished, set "
            'estimate.unknown_endings = "terminated".'
        )
