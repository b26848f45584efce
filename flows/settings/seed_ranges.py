"""Seeds as people type them."""

import re
from collections.abc import Sequence

TOO_MANY = 1001  # for an experiment, so a longer range need not be spelt out


def expand_seeds(items: Sequence[str]) -> list[str]:
    """`0-2` is 0, 1 and 2. What is no seed is left for the experiment to refuse."""
    seeds: list[str] = []
    for item in items:
        ends = re.fullmatch(r"\s*([0-9]{1,10})-([0-9]{1,10})\s*", item)
        span = range(int(ends[1]), int(ends[2]) + 1) if ends else range(0)
        seeds += map(str, span[:TOO_MANY]) if span else [item]
    return seeds
