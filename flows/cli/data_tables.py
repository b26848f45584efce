"""A dataset's description and its episodes' quality, as `demoflow data` prints them."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from ..terminal.tables import counted, number, print_table

if TYPE_CHECKING:
    from ...artifacts.curation.quality import EpisodeQuality

BAR_WIDTH = 40
WORST_SHOWN = 5


def summary(description: dict[str, Any]) -> str:
    mean = description["mean_return"]
    returns = "no rewards" if mean is None else f"mean return {number(mean)}"
    return f"{description['episodes']:,} episodes, {description['steps']:,} steps, {returns}"


def print_description(about: dict[str, Any]) -> None:
    endings = {name: about[name] for name in ("terminated", "truncated")}
    endings["unknown"] = about["unknown_ending"]
    low, mean, high = (number(about[f"{name}_return"]) for name in ("min", "mean", "max"))
    guessed = dict.fromkeys(about["provenance"].get("guessed_spaces", ()), " (guessed)")
    schema = about["schema"]
    rows = {
        "episodes": f"{about['episodes']:,}",
        "steps": f"{about['steps']:,} ({about['min_length']:,} to {about['max_length']:,} in each)",
        "endings": ", ".join(f"{count:,} {name}" for name, count in endings.items() if count),
        "return": f"mean {mean}, from {low} to {high}" if mean else "unknown: there are no rewards",
        "success": _success(about),
        "observations": about["observation_space"] + guessed.get("observation", ""),
        "actions": about["action_space"] + guessed.get("action", ""),
        "rate": f"{schema['rate']:g} Hz" if schema["rate"] else "",
        "robot": schema["robot"],
        "extras": ", ".join(about["extras"]),
        "size": decimal(about["bytes"]),
        "digest": about["digest"],
    }
    _print_pairs([(name, text) for name, text in rows.items() if text])
    print("\nSchema")
    _print_pairs([(p["name"], _part(p)) for p in (*schema["observations"], *schema["actions"])])
    if about["tasks"]:
        print("\nEpisodes by task")
        _print_pairs([(f"{count:,}", task) for task, count in about["tasks"].items()])
    if about["return_histogram"]:
        print("\nEpisodes by return")
        _print_histogram(**about["return_histogram"])
    if about["provenance"]:
        print("\nProvenance")
        _print_pairs(list(_flattened(about["provenance"])))
    if about["warnings"]:
        print("", *(f"Warning: {warning}" for warning in about["warnings"]), sep="\n")


def print_quality(ranked: list["EpisodeQuality"], every: bool) -> None:
    """The flagged episodes, and the worst few whether or not they are."""
    flagged = [episode for episode in ranked if episode.flags]
    counts = Counter(flag for episode in flagged for flag in episode.flags)
    shown = [e for rank, e in enumerate(ranked) if every or e.flags or rank < WORST_SHOWN]
    rows = [[str(e.index), f"{e.quality:.2f}", _printable("; ".join(e.reasons))] for e in shown]
    print_table(["episode", "quality", "flags"], rows, numeric=("episode", "quality"))
    kinds = ", ".join(f"{count:,} {flag}" for flag, count in counts.most_common())
    print(
        f"\nFlagged {len(flagged):,} of {counted(len(ranked), 'episode')}{kinds and ': '}{kinds}."
    )


def _success(about: dict[str, Any]) -> str:
    if about["success_rate"] is None:
        return ""
    unknown = about["unknown_success"]
    known = f"{about['success_rate']:.1%} of {about['episodes'] - unknown:,} episodes"
    return f"{known}; unknown for {unknown:,}" if unknown else known


def _part(part: dict[str, Any]) -> str:
    text = f"{part['kind']}, {part['dtype']} {part['shape']}"
    if "unit" in part:
        text += f" in {part['unit']}"
    if "names" in part:
        text += f": {', '.join(part['names'])}"
    return f"{text} ({' | '.join(part['categories'])})" if "categories" in part else text


def _print_pairs(pairs: list[tuple[str, str]]) -> None:
    """Not a table, whose rows would all be padded to the longest space."""
    width = max(len(name) for name, _ in pairs)
    for name, text in pairs:
        print(_printable(f"{name:{width}}  {text}"))


def _printable(text: str) -> str:
    """A source's own words must not steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _print_histogram(edges: list[float], counts: list[int]) -> None:
    block = "█" if "utf" in (sys.stdout.encoding or "utf-8").lower() else "#"
    places = max(0, 1 - math.floor(math.log10(edges[1] - edges[0]))) if len(counts) > 1 else 2
    rows = [
        [
            f"{low:,.{places}f}",
            f"{high:,.{places}f}",
            f"{count:,}",
            block * math.ceil(BAR_WIDTH * count / max(counts)),
        ]
        for (low, high), count in zip(pairwise(edges), counts, strict=True)
    ]
    print_table(["from", "to", "episodes", ""], rows, numeric=("from", "to", "episodes"))


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _flattened(part, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(part, dict) for part in value):
        for index, part in enumerate(value):
            yield from _flattened(part, f"{name}[{index}]")
    elif value not in (None, []):
        yield name, value if isinstance(value, str) else json.dumps(value)
