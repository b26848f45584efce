"""Where the demos that an experiment imports are on this machine."""

from pathlib import Path

from ...artifacts.interop.remote.sources import local_path
from ..settings.experiment import Experiment


def demo_paths(experiment: Experiment) -> list[Path]:
    return [local_path(s, experiment.base, experiment.workspace) for s in experiment.demos.source]
