"""What `--json` may hold."""

import math
from typing import Any


def valid_json(value: Any) -> Any:
    """A copy with null for NaN and the infinities, which JSON has no way to write."""
    if isinstance(value, dict):
        return {key: valid_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [valid_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
