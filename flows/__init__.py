"""What a user starts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .run.experiment_flow import run_experiment

__all__ = ["run_experiment"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without Prefect."""
    if name != "run_experiment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..artifacts.store.workspace import turn_telemetry_off

    turn_telemetry_off()
    from .run.experiment_flow import run_experiment

    return run_experiment
