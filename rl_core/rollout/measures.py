"""Read success, or another score, from the `info` of each episode's last step."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base.errors import InputError, suggest
from ..base.monitor import warn

SUCCESS_KEYS = ("is_success", "success")


def successes_in(infos: Sequence[Mapping[str, Any]], env_id: str, required: bool) -> list[bool]:
    """Empty if the env reports none. Some report only when they succeed."""
    key = next((key for key in SUCCESS_KEYS if any(key in info for info in infos)), None)
    if key is None:
        if required and infos:
            raise InputError(
                f"evaluation.score: 'success' needs info['is_success'] or info['success'] at each "
                f"episode's end, and '{env_id}' gives neither."
            )
        return []
    values = [False if info.get(key) is None else info[key] for info in infos]
    if wrong := [value for value in values if _number(value) not in (0, 1)]:
        problem = f"Env '{env_id}': info['{key}'] should be true or false, and is"
        if required:
            raise InputError(f"{problem} {reprlib.repr(wrong[0])}.")
        warn(f"{problem} something else. So there is no success rate.")
        return []
    return [_number(value) == 1 for value in values]


def final_values(
    infos: Sequence[Mapping[str, Any]], seeds: Sequence[int], env_id: str, key: str
) -> list[float]:
    values = []
    for info, seed in zip(infos, seeds, strict=True):
        entries = _flattened(info)
        where = f"evaluation.score: at the end of the episode with seed {seed}, '{env_id}' gives"
        if key not in entries:
            raise InputError(f"{where} no info['{key}']. {suggest(key, entries)}".strip())
        if (value := _number(entries[key])) is None:
            shown = reprlib.repr(entries[key])
            raise InputError(f"{where} info['{key}'] = {shown}, which is not a finite number.")
        values.append(value)
    return values


def _flattened(info: Mapping[str, Any]) -> dict[str, Any]:
    """`episode.r` is info["episode"]["r"]."""
    entries = {str(key): value for key, value in info.items()}
    for key, value in info.items():
        if isinstance(value, Mapping):
            entries = {f"{key}.{inner}": x for inner, x in _flattened(value).items()} | entries
    return entries


def _number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
