"""One of our own datasets as a source."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gymnasium.spaces import Dict

from ....rl_core.base.episode import Episode
from ...datasets.reader import open_dataset
from ...store.files import read_json
from .source import Request, Source, choose_observation


def read_own(path: Path, request: Request) -> Source:
    dataset, options = open_dataset(path), request.options
    parts = read_json(path / "zarr.json")["attributes"]["observation_arrays"]
    space = dataset.observation_space
    space = choose_observation(space.spaces if isinstance(space, Dict) else space, options)
    space = Dict(space) if isinstance(space, dict) else space

    def episodes() -> Iterator[Episode]:
        for episode in dataset:
            yield replace(episode, observations=choose_observation(episode.observations, options))

    # A guess does not become a fact by being stored.
    guessed = dataset.provenance.get("guessed_spaces", ())
    return Source(
        "demoflow",
        episodes,
        int(dataset.lengths.sum()),
        None if "observation" in guessed else space,
        None if "action" in guessed else dataset.action_space,
        frame_stack=max(part["frame_stack"] for part in parts),
        facts={"digest": dataset.digest, "provenance": dataset.provenance},
    )
