"""How a message names an episode, a part, or many things."""

from collections.abc import Sequence

from ...rl_core.base.errors import DamagedError
from ...rl_core.base.spaces import TreePath

MAX_LISTED = 8


def damage(episode: int, step: int | None, what: str) -> DamagedError:
    return DamagedError(f"Episode {episode}{'' if step is None else f', step {step}'}: {what}.")


def part_label(whole: str, path: TreePath) -> str:
    """As in `observations['state']`."""
    return whole + "".join(f"[{key!r}]" for key in path)


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
