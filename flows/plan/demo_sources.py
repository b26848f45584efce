"""Where the demos that an experiment imports are on this machine."""

from pathlib import Path

from ...artifacts.interop.remote.sources import local_path
from ...artifacts.store.content_hashes import hash_content
from ..settings.experiment import Experiment


def demo_paths(experiment: Experiment) -> list[Path]:
    return [local_path(s, experiment.base, experiment.workspace) for s in experiment.demos.source]


def distinct_demo_paths(experiment: Experiment) -> list[Path]:
    """In the order of their content, so that neither their order nor a copy changes the demos."""
    notes = experiment.workspace.hashes
    paths = {hash_content(path, notes): path for path in demo_paths(experiment)}
    return [paths[digest] for digest in sorted(paths)]
