"""One of our own datasets as a source."""

from pathlib import Path

from ...datasets.reader import open_dataset
from ..reading.source import Request, Source


def read(path: Path, request: Request) -> Source:
    dataset = open_dataset(path)
    # A guess does not become a fact by being stored.
    guessed = dataset.provenance.get("guessed_spaces", ())
    return Source(
        "demoflow",
        lambda: iter(dataset),
        int(dataset.lengths.sum()),
        None if "observation" in guessed else dataset.observation_space,
        None if "action" in guessed else dataset.action_space,
        frame_stack=dataset.frame_stack,
        legend=None if request.options.observation_keys else dataset.legend,
        facts={"digest": dataset.digest, "provenance": dataset.provenance},
    )
