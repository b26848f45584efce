"""What `demoflow data info` says about a dataset."""

from collections import Counter
from typing import Any

import numpy as np

from .reader import Dataset

BINS = 10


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
    successes = [success for success in dataset.successes if success is not None]
    return counts(dataset) | {
        "min_return": None if returns is None else float(returns.min()),
        "max_return": None if returns is None else float(returns.max()),
        "return_histogram": None if returns is None else histogram(returns),
        "min_length": int(dataset.lengths.min()),
        "max_length": int(dataset.lengths.max()),
        "observation_space": " ".join(str(dataset.observation_space).split()),
        "action_space": " ".join(str(dataset.action_space).split()),
        "schema": dataset.schema.to_json(),
        "tasks": Counter(task for task in dataset.tasks if task),
        "success_rate": float(np.mean(successes)) if successes else None,
        "unknown_success": len(dataset) - len(successes),
        "extras": dataset.extras,
        "bytes": dataset.stored_bytes,
        "digest": dataset.digest,
        "provenance": dataset.provenance,
    }


def histogram(returns: np.ndarray) -> dict[str, list[float]]:
    """`edges` has one more entry than `counts`. Returns that are all alike make one bin."""
    low, high = float(returns.min()), float(returns.max())
    if np.isclose(low, high, rtol=1e-9, atol=1e-12):
        return {"edges": [low, high], "counts": [len(returns)]}
    found, edges = np.histogram(returns, BINS)
    return {"edges": edges.tolist(), "counts": found.tolist()}


def recorded_env(dataset: Dataset) -> dict[str, Any]:
    """The settings of the env that the episodes are from, or none if the provenance lacks them."""
    env, demos = (dataset.provenance.get(name) for name in ("env", "demos"))
    if not isinstance(env, dict):
        return {}
    changes = demos.get("env_kwargs", {}) if isinstance(demos, dict) else {}
    return env | {"kwargs": env.get("kwargs", {}) | changes}
