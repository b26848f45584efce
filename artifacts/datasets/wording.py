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


def matched_by_position(sources: Sequence[str]) -> str:
    return (
        f"The episodes of {listed(sources)} lacked names that the others have, so they were "
        "matched by position. Check that their order is the same."
    )


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
