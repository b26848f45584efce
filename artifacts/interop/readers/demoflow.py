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
        lambda: (dataset.episode(index, decode=False) for index in range(len(dataset))),
        int(dataset.lengths.sum()),
        None if "observation" in guessed else dataset.observation_space,
        None if "action" in guessed else dataset.action_space,
        frame_stack=dataset.frame_stack,
        schema=None if dataset.schema.is_implied else dataset.schema,
        facts={"digest": dataset.digest, "provenance": dataset.provenance},
    )
