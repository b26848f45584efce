"""What a dataset that stores no schema says in its legend, provenance and extra columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space

from ...rl_core.base.episode import INTERVENTION
from ...rl_core.base.schema import Schema
from .attributes import Annotation
from .legend import implied_schema


def dataset_schema(observations: Space, actions: Space, attributes: Mapping[str, Any]) -> Schema:
    """It has a rate or a robot only if all its sources recorded the same one."""
    schema = implied_schema(observations, actions, attributes.get("legend"))
    sources = list(original_sources(attributes["provenance"]))

    def shared(key: str) -> Any:
        first, *others = (source.get(key) for source in sources)
        return first if all(other == first for other in others) else None

    rate, robot = shared("fps"), shared("robot_type")
    return replace(
        schema,
        rate=float(rate) if isinstance(rate, int | float) and rate > 0 else None,
        robot=robot if isinstance(robot, str) and robot != "unknown" else None,
    )


def implied_annotations(
    provenance: Mapping[str, Any], extras: Sequence[Mapping[str, Any]]
) -> Iterator[Annotation]:
    """`extras` are each episode's extra columns."""
    for source, columns in zip(_episode_sources(provenance, len(extras)), extras, strict=True):
        task, success = None, None
        if "task_index" in columns:
            task = source.get("tasks", {}).get(str(columns["task_index"][0]))
        if "success" in columns:
            success = bool(columns["success"].any())
        yield Annotation(task, success, source.get("name"), INTERVENTION in columns)


def _episode_sources(provenance: Mapping[str, Any], episodes: int) -> list[Mapping[str, Any]]:
    """For each episode, what the provenance says of the file that it was first imported from."""
    found = []
    for source in _listed(provenance):
        count, inner = source["episodes"], source.get("provenance", {})
        if nested := _listed(inner):  # of which `steps` may have taken only the first episodes
            found += _episode_sources(inner, sum(each["episodes"] for each in nested))[:count]
        else:
            found += [source] * count
    if len(found) == episodes:
        return found
    # A filtered copy that was given its original's provenance.
    first, *others = found or [{}]
    return [first if all(other is first for other in others) else {}] * episodes


def original_sources(provenance: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The imported files, through any imports of imports. A recording is its own source."""
    if not (sources := _listed(provenance)):
        yield provenance
    for source in sources:
        yield from original_sources(source.get("provenance", source))


def _listed(provenance: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A provenance is any JSON that the writer was given, so `sources` may be the user's own."""
    sources = provenance.get("sources")
    if not isinstance(sources, list):
        return []
    return [s for s in sources if isinstance(s, dict) and {"format", "episodes"} <= s.keys()]
