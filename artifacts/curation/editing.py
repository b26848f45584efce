"""Write a new dataset from the episodes of others. Video is copied, and never encoded again."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import InputError
from ...rl_core.base.monitor import Monitor
from ..datasets.reader import Dataset
from ..datasets.wording import listed
from ..datasets.writer import DatasetWriter
from .duplicates import originals
from .edits_config import Edits
from .idle import idle_steps
from .quality import check_signals, worst_first
from .selecting import as_ranges, select, share_out, success_labels, task_labels
from .signals import Signals, read_signals
from .sources import Sources
from .trimming import Segment, cut, plan_segments, with_success, without_idle


class Editor:
    """Whatever is wrong with the edits is refused here, before anything is written."""

    def __init__(self, datasets: Mapping[str, Dataset], edits: Edits, monitor: Monitor) -> None:
        self.edits, self.monitor = edits, monitor
        self.sources = Sources(datasets, edits, monitor.warn)
        self._tasks = task_labels(self.sources, edits)
        self._successes = success_labels(self.sources, edits)
        self.segments = list(plan_segments(self._episodes(), self.sources, edits))
        if edits.trim_idle:
            self.segments = self._without_idle(self.segments)
        if not self.segments:
            raise InputError(f"These edits leave none of the {len(self.sources):,} episodes.")

    def write(self, destination: Path) -> str:
        """Returns the new dataset's digest."""
        return self._write(destination, self.segments, {})

    def write_parts(self, folder: Path, shares: Mapping[str, float], seed: int) -> None:
        """A dataset for each share, in a folder of its name."""
        indices = sorted({segment.episode for segment in self.segments})
        for name, part in share_out(indices, self.sources, shares, seed).items():
            split = {"part": name, "shares": dict(shares), "seed": seed}
            segments = [segment for segment in self.segments if segment.episode in part]
            self._write(folder / name, segments, {"split": split})

    def changes(self) -> Iterator[str]:
        """Sentences that say which episodes are left out, and which are cut."""
        kept = Counter[int]()
        for index, start, stop, _ in self.segments:
            kept[index] += stop - start
        if dropped := [index for index in range(len(self.sources)) if index not in kept]:
            yield f"Left out {_episodes(dropped)}."
        lost = {i: n for i, steps in kept.items() if (n := self.sources.lengths[i] - steps)}
        if lost:
            yield f"Cut {sum(lost.values()):,} steps from {_episodes(list(lost))}."

    @cached_property
    def _signals(self) -> Signals:
        return read_signals(self.sources)

    def _episodes(self) -> list[int]:
        chosen = set(select(self.sources, self.edits))
        if self.edits.drop_duplicates:
            chosen = _without_copies(chosen, originals(self._signals))
        if self.edits.drop_worst:
            ranked = worst_first(check_signals(self.sources, self._signals))
            chosen = [e.index for e in ranked if e.index in chosen][self.edits.drop_worst :]
        return sorted(chosen)

    def _without_idle(self, segments: list[Segment]) -> list[Segment]:
        idle = idle_steps(self._signals)
        trimmed = [
            without_idle(s, self.sources.episode(s.episode, decode=False), idle[s.episode])
            for s in segments
        ]
        if empty := sorted({s.episode for s in trimmed if s.start >= s.stop}):
            self.monitor.warn(f"Left out, as nothing moves: {_episodes(empty)}.")
        return [segment for segment in trimmed if segment.start < segment.stop]

    def _write(self, destination: Path, segments: list[Segment], about: dict[str, Any]) -> str:
        sources = self.sources
        stacks = {dataset.frame_stack for dataset in sources.datasets.values()}
        # After a cut start, the first stacks hold earlier frames, so each is stored whole.
        is_stacked = len(stacks) == 1 and not any(segment.start for segment in segments)
        provenance = sources.inherited_provenance() | about
        provenance["edits"] = self.edits.model_dump(mode="json", exclude_defaults=True)
        provenance["sources"] = [self._lineage(name, segments) for name in sources.datasets]
        unlabelled = set()
        with DatasetWriter(
            destination,
            schema=sources.schema,
            frame_stack=stacks.pop() if is_stacked else 1,
            provenance=provenance,
        ) as writer:
            for segment in segments:
                index = segment.episode
                episode = cut(sources.episode(index, decode=False), segment)
                if index in self._successes:
                    episode = with_success(episode, self._successes[index])
                if episode.success is None and sources.successes[index] is not None:
                    unlabelled.add(index)
                writer.add(replace(episode, task=self._tasks.get(index, episode.task)))
                self.monitor.progress(writer.episodes, len(segments))
        if unlabelled:
            self.monitor.warn(
                f"Success is unknown where the end was cut off: {_episodes(sorted(unlabelled))}."
                " --mark-successful and --mark-failed label it."
            )
        return writer.digest

    def _lineage(self, name: str, segments: list[Segment]) -> dict[str, Any]:
        """What an import says of a source, with the episodes and steps that were taken."""
        dataset, places = self.sources.datasets[name], self.sources.places
        own = [(places[s.episode][1], s) for s in segments if places[s.episode][0] == name]
        cuts = [
            f"{i}:{s.start}-{s.stop - 1}" for i, s in own if s.stop - s.start < dataset.lengths[i]
        ]
        return {
            "name": Path(name).name,
            "format": "demoflow",
            "digest": dataset.digest,
            "episodes": len(own),
            "steps": sum(segment.stop - segment.start for _, segment in own),
            "kept": ",".join(as_ranges(dict.fromkeys(index for index, _ in own))),
            **({"segments": ",".join(cuts)} if cuts else {}),
            "provenance": dataset.provenance,
        }


def _without_copies(chosen: set[int], originals: Mapping[int, int]) -> set[int]:
    """One of each episode and its copies: the original, if that is chosen."""
    kept: dict[int, int] = {}
    for index in sorted(chosen, key=lambda index: (index in originals, index)):
        root = index
        while root in originals:
            root = originals[root]
        kept.setdefault(root, index)
    return set(kept.values())


def _episodes(indices: list[int]) -> str:
    return f"episode{'s' if len(indices) > 1 else ''} {listed(as_ranges(indices))}"
