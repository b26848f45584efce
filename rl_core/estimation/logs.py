"""Logged episodes as the estimator reads them: cut to a horizon, with each step's kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..base.alignment import Alignment
from ..base.endings import pile_up
from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import Tree, is_image, leaves, take
from .aligning import unknown_rows
from .config import EstimateConfig
from .features import Features
from .instructions import LoggedInstructions

# The kinds of step. An episode's last often has a reward of its own kind.
CONTINUES, TERMINATES, IS_CUT = range(3)

SERIES_HORIZON = 500  # by default, where there are too few episodes to take them whole
ENOUGH_SEGMENTS, MIN_SEGMENTS, MIN_STEPS = 10, 6, 200
MAX_VALUES = 2**24  # of all observations that are used, as they are held in memory


class NoEstimate(InputError):
    def __init__(self, why: str) -> None:
        super().__init__(f"There is no estimate. {why}")


@dataclass(frozen=True)
class Logs:
    """N steps in S segments. A segment is an episode, or `horizon` steps of a longer one."""

    observed: Features
    acted: Features
    states: np.ndarray  # [N, F]
    actions: np.ndarray  # [N, A]
    next_states: np.ndarray  # [N, F] for the steps that continue
    rewards: np.ndarray  # [N] float64
    kinds: np.ndarray  # [N]
    sizes: np.ndarray  # [S]
    starts: np.ndarray  # the segments that returns are averaged over
    first_observations: Tree  # [S, ...]
    cut_at: np.ndarray  # [S] the step at which it meets the time limit
    horizon: int
    left_out: str  # a sentence on the steps that were not used, if any

    @property
    def segment(self) -> np.ndarray:  # [N]
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def step(self) -> np.ndarray:  # [N] within its segment
        return _count_up(self.sizes)

    @property
    def reward_bounds(self) -> np.ndarray:  # [2, 2]
        """The least and most that the steps before the last could add up to; and the last.

        Each includes 0, as an episode may end early, or not in time.
        """
        rewards = self.rewards[self.kinds == CONTINUES], self.rewards[self.kinds != CONTINUES]
        bounds = np.array([[r.min(initial=0), r.max(initial=0)] for r in rewards])
        return bounds * [[self.horizon], [1]]

    def mean_return(self, segments: np.ndarray) -> float:
        """Each step's mean reward, by Kaplan and Meier's chance of reaching that step. It is the
        plain mean return, but that an unfinished episode counts only as far as it goes.
        """
        rows = np.isin(self.segment, segments)
        step = self.step[rows]
        reward, ending = (
            np.bincount(step, column[rows]) / np.bincount(step)
            for column in (self.rewards, self.kinds != CONTINUES)
        )
        return float(reward @ np.cumprod([1, *(1 - ending[:-1])]))


def read_logs(
    table: EpisodeTable,
    config: EstimateConfig,
    alignments: Sequence[Alignment] = (),
    instructions: LoggedInstructions | None = None,
) -> Logs:
    """A segment is censored at the first category that one of the `alignments` cannot convert."""
    if table.rewards is None:
        raise NoEstimate("It needs rewards, which this dataset does not record.")
    if any(is_image(leaf) for _, leaf in leaves(table.observation_space)):
        raise NoEstimate(
            "It cannot simulate images. Score the students in an [env], or leave the images out "
            "with the dataset's options.observation_keys."
        )
    terminated, at_limit = _endings(table, config)
    finished = terminated | at_limit
    lengths = np.diff(table.step_offsets) - ~finished  # the last row then only shows the next state
    width = max(1, Packer(table.observation_space).size)
    most = min(config.max_steps, max(MIN_STEPS, MAX_VALUES // width))
    horizon = config.horizon or _default_horizon(lengths, terminated, at_limit, most)

    # Each segment's episode, first step in it, and size.
    whole = len(lengths) >= ENOUGH_SEGMENTS and most >= ENOUGH_SEGMENTS * lengths.mean()
    counts = -(-lengths // horizon)
    episode, first = np.repeat(np.arange(len(lengths)), counts), _count_up(counts) * horizon
    if not whole:  # counted back from the end, which may hold the reward
        first += np.where(lengths > horizon, lengths % horizon, 0)[episode]
    sizes = np.minimum(lengths[episode] - first, horizon)
    sizes, left_out = _until_unknown(table, alignments, episode, first, sizes)
    table = instructions.observed_in(table) if instructions else table
    episode, first, sizes = episode[sizes > 0], first[sizes > 0], sizes[sizes > 0]
    kept = _sample(table, episode, first, sizes, most)
    episode, first, sizes = episode[kept], first[kept], sizes[kept]
    ends = terminated[episode] & (first + sizes == lengths[episode])
    starts = np.flatnonzero(first == 0 if whole else ends | (sizes == horizon))
    if len(starts) < MIN_SEGMENTS or sizes.sum() < MIN_STEPS:
        raise NoEstimate(
            f"It needs {MIN_STEPS} steps, with {MIN_SEGMENTS} episodes or spans of "
            f"estimate.horizon ({horizon:,}), which this dataset lacks. {left_out}".strip()
        )

    of, within = episode.repeat(sizes), first.repeat(sizes) + _count_up(sizes)
    last = (within + 1 == lengths[of]) & finished[of]
    rows, steps = table.observation_offsets[of] + within, table.step_offsets[of] + within
    observations, actions = take(table.observations, rows), take(table.actions, steps)
    rewards = np.asarray(take(table.rewards, steps), np.float64)
    acted = Features(table.action_space, actions, Packer(table.action_space).pack(actions))
    targets = np.column_stack([acted.encode(actions), rewards])
    observed = Features(table.observation_space, observations, targets)
    return Logs(
        observed=observed,
        acted=acted,
        states=observed.encode(observations),
        actions=acted.encode(actions),
        next_states=observed.encode(take(table.observations, rows + ~last)),
        rewards=rewards,
        kinds=np.where(last, np.where(terminated[of], TERMINATES, IS_CUT), CONTINUES),
        sizes=sizes,
        starts=starts,
        first_observations=take(observations, sizes.cumsum() - sizes),
        cut_at=(lengths.max() if at_limit.any() else np.inf) - first - 1,
        horizon=horizon,
        left_out=left_out,
    )


def _until_unknown(
    table: EpisodeTable,
    alignments: Sequence[Alignment],
    episode: np.ndarray,
    first: np.ndarray,
    sizes: np.ndarray,
) -> tuple[np.ndarray, str]:
    """The segments' sizes up to a category that some policy lacks, and a sentence on the rest."""
    unknown, where = unknown_rows(table, alignments)
    start, end = table.observation_offsets[episode] + first, table.observation_offsets[episode + 1]
    rows = np.append(np.flatnonzero(unknown), len(unknown))
    stop = rows[rows.searchsorted(start)]
    known = np.where(stop < end, (stop - start - 1).clip(0, sizes), sizes)
    if (known == sizes).all():
        return sizes, ""
    return known, (
        f"Left out: {(sizes - known).sum():,} of {sizes.sum():,} logged steps. An episode counts "
        f"only until {where}, as not every policy was trained on that."
    )


def _endings(table: EpisodeTable, config: EstimateConfig) -> tuple[np.ndarray, np.ndarray]:
    """Which episodes terminated, and which met a time limit. The others are unfinished."""
    lengths = np.diff(table.step_offsets)
    counts, longest = Counter(lengths.tolist()), int(lengths.max())
    only_cut_there = set(lengths[table.endings == "truncated"]) == {longest} and counts[longest] > 1
    is_limit = len(counts) == 1 or only_cut_there or pile_up(counts, longest)
    at_limit = (lengths == longest) & is_limit
    terminated = (table.endings == "terminated") & ~at_limit
    if _rewarded_at_the_end(table, ~terminated & ~at_limit):
        return ~at_limit, at_limit
    unknown = (table.endings == "unknown") & ~at_limit
    if config.unknown_endings is None and unknown.sum() > 1:  # one is a log that stops midway
        raise NoEstimate(
            "These episodes differ in length, and how they ended was not recorded. If they failed "
            'or finished, set estimate.unknown_endings = "terminated". If only the recording '
            'stopped, set it to "truncated".'
        )
    return terminated | unknown & (config.unknown_endings == "terminated"), at_limit


def _rewarded_at_the_end(table: EpisodeTable, episodes: np.ndarray) -> bool:
    """Whether their rewards jump at the last step, as they do not where a recording just stops."""
    assert table.rewards is not None
    jumps, first = np.square(np.diff(table.rewards, prepend=0.0)), table.step_offsets[:-1]
    last = table.step_offsets[1:] - 1
    ours, others = jumps[last[episodes & (last > first)]], np.delete(jumps, [*first, *last])
    if not len(ours) or not len(others):
        return False
    return bool(ours.mean() > (4 + 50 / len(ours)) * others.mean())


def _default_horizon(
    lengths: np.ndarray, terminated: np.ndarray, at_limit: np.ndarray, max_steps: int
) -> int:
    steps = min(lengths.sum(), max_steps)
    if steps < ENOUGH_SEGMENTS * lengths.mean():
        return max(1, int(min(lengths.max(), SERIES_HORIZON, steps // ENOUGH_SEGMENTS)))
    if at_limit.any():
        return int(lengths.max())
    # With no limit in sight, a policy that is slower than the logs needs time to finish.
    return max(1, int(2 * lengths.max() if terminated.mean() > 0.5 else np.median(lengths)))


def _sample(
    table: EpisodeTable, episode: np.ndarray, first: np.ndarray, sizes: np.ndarray, most: int
) -> np.ndarray:
    """Random segments of `most` steps in all, in an order that the table's own does not change."""
    assert table.rewards is not None
    rows = table.observation_offsets[episode] + first
    packer = Packer(table.observation_space)
    ends = (packer.pack_rows(table.observations, at).sum(1) for at in (rows, rows + sizes - 1))
    order = np.lexsort([*ends, sizes, table.rewards[table.step_offsets[episode] + first]])
    order = np.random.default_rng(0).permutation(order)
    return order[sizes[order].cumsum() - sizes[order] < most]


def _count_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
