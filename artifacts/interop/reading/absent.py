"""Robot datasets often list cameras and episodes that they lack."""

from collections.abc import Collection, Iterable, Mapping

from ....rl_core.base.errors import DamagedError, InputError
from ...datasets import wording
from ..import_options import option
from .source import Request


def listed(numbers: Iterable[int]) -> str:
    """As "episode 3" or "episodes 0, 3–99"."""
    runs: list[list[int]] = []
    for number in (ordered := sorted(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [str(first) if first == last else f"{first}–{last}" for first, last in runs]
    return f"{'episodes' if len(ordered) > 1 else 'episode'} {wording.listed(texts)}"


def what_is_there(
    request: Request,
    episodes: Collection[int],
    lost: Collection[int],
    lacking: Mapping[str, Collection[int]],
) -> tuple[list[int], list[str]]:
    """The episodes and features to read. `lacking` has, for each feature, the episodes without it.

    A feature that no episode has is left out, and so is an episode that lacks another.
    """
    absent = [key for key, without in lacking.items() if len(without) == len(episodes)]
    patchy = {key: without for key, without in lacking.items() if without and key not in absent}
    faults = [f"{key} has no images" for key in absent]
    faults += [f"{key} is missing in {listed(without)}" for key, without in patchy.items()]
    faults += [f"it lists {listed(lost)} without any data"] if lost else []
    if faults and not request.options.skip_missing:
        way = f"set {option('skip_missing')}"
        if absent or patchy:
            way += f", or choose the features with {option('observation_keys')}"
        raise InputError(f"It is not whole: {'; '.join(faults)}. To go on without them, {way}.")
    for fault in faults:
        request.warn(f"{fault}, so the import goes on without.")
    kept = [episode for episode in episodes if not any(episode in w for w in patchy.values())]
    if not kept or len(absent) == len(lacking):
        raise DamagedError("Nothing is left of it without what is missing.")
    return sorted(kept), [key for key in lacking if key not in absent]
