"""What `demoflow data info` says about a dataset."""

from typing import Any

from .dataset import Dataset


def counts(dataset: Dataset) -> dict[str, Any]:
    returns = dataset.returns()
    return {
        "episodes": len(dataset),
        "steps": int(dataset.lengths.sum()),
        "mean_return": None if returns is None else float(returns.mean()),
        "terminated": int((dataset.endings == "terminated").sum()),
        "truncated": int((dataset.endings == "truncated").sum()),
        "unknown_ending": int((dataset.endings == "unknown").sum()),
    }


def describe(dataset: Dataset) -> dict[str, Any]:
    returns = dataset.returns()
    return counts(dataset) | {
        "min_return": None if returns is None else float(returns.min()),
        "max_return": None if returns is None else float(returns.max()),
        "observation_space": str(dataset.observation_space),
        "action_space": str(dataset.action_space),
        "extras": dataset.extras,
        "bytes": dataset.stored_bytes,
        "digest": dataset.digest,
        "provenance": dataset.provenance,
    }
