"""Robot datasets often list cameras and episodes that they lack."""

from collections.abc import Collection, Mapping

from ....rl_core.base.errors import DamagedError, InputError
from ...datasets.wording import listed
from ..import_options import option
from .source import Request


def name_episodes(numbers: Collection[int]) -> str:
    return f"{'episodes' if len(numbers) > 1 else 'episode'} {listed([*map(str, sorted(numbers))])}"


def what_is_there(
    request: Request,
    wanted: list[str],
    present: Mapping[int, Collection[str]],  # each episode's features
    lost: Collection[int] = (),  # episodes that are listed, and have no data
) -> tuple[list[int], list[str]]:
    """The episodes and features to read.

    A feature that no episode has is left out, and so is an episode that lacks another.
    """
    faults = [f"it lists {name_episodes(lost)} without any data"] if lost else []
    numbers, keys = set(present), []
    for key in wanted:
        without = {number for number in present if key not in present[number]}
        if without:
            faults.append(f"{key} is missing in {name_episodes(without)}")
        if len(without) < len(present):
            numbers -= without
            keys.append(key)
    if faults and not request.options.skip_missing:
        raise InputError(
            f"It is not whole: {'; '.join(faults)}. To go on without them, set "
            f"{option('skip_missing')}, or choose the features with {option('observation_keys')}."
        )
    for fault in faults:
        request.warn(f"{fault}, so the import goes on without.")
    if not numbers or not keys:
        raise DamagedError("Nothing is left of it without what is missing.")
    return sorted(numbers), keys
