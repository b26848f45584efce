"""Rank a dataset's episodes, and say what is wrong with each. docs/curation.md has the checks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..datasets.reader import Dataset
from .disagreement import find_disagreement
from .duplicates import find_duplicates, find_shared_videos
from .idle import find_idle
from .sensors import find_frozen_cameras, find_gaps, find_jumps, find_other_units, find_stuck_joints
from .signals import Finding, Signals, read_signals
from .sources import Sources

CHECKS = (
    find_idle,
    find_frozen_cameras,
    find_gaps,
    find_other_units,
    find_jumps,
    find_stuck_joints,
    find_duplicates,
    find_shared_videos,
    find_disagreement,
)


@dataclass(frozen=True)
class EpisodeQuality:
    index: int
    id: str
    quality: float  # from 0 to 1, and higher is better. It compares episodes of one dataset
    flags: list[str]  # the worst first
    reasons: list[str]  # each flag, with where and how much


def check_dataset(dataset: Dataset) -> list[EpisodeQuality]:
    """In the dataset's order."""
    return check_signals(dataset, read_signals(dataset))


def check_signals(dataset: Dataset | Sources, signals: Signals) -> list[EpisodeQuality]:
    findings = [finding for check in CHECKS for finding in check(signals)]
    by_episode: list[list[Finding]] = [[] for _ in signals.tracks]
    for finding in (*findings, *_find_short(dataset, signals)):
        by_episode[finding.episode].append(finding)
    return [_quality(i, signals.tracks[i].id, found) for i, found in enumerate(by_episode)]


def worst_first(episodes: list[EpisodeQuality]) -> list[EpisodeQuality]:
    return sorted(episodes, key=lambda episode: episode.quality)


def _quality(index: int, id: str, findings: list[Finding]) -> EpisodeQuality:
    flagged = sorted((f for f in findings if f.flag), key=lambda finding: -finding.severity)
    return EpisodeQuality(
        index,
        id,
        round(1 / (1 + sum(float(finding.severity) ** 2 for finding in findings)), 6),
        list(dict.fromkeys(finding.flag for finding in flagged if finding.flag)),
        [f"{finding.flag}: {finding.detail}" for finding in flagged],
    )


def _find_short(dataset: Dataset | Sources, signals: Signals) -> Iterator[Finding]:
    """A recording that was broken off. An episode that ended or succeeded may just be quick."""
    usual, successes = signals.usual(dataset.lengths, 0.25), dataset.successes
    severities = usual / (3 * dataset.lengths)
    for index in np.flatnonzero((severities >= 1) & (dataset.endings != "terminated")).tolist():
        if not successes[index]:
            detail = f"{dataset.lengths[index]} steps, where most have {usual[index]:.0f} or more"
            yield Finding(index, severities[index], "short", detail)
