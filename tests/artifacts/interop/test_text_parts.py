"""Strings in observations, through datasets, imports and exports."""

import numpy as np
import pytest
from foreign_files import imported, minari_dataset
from gymnasium.spaces import Box, Dict, Discrete, Text
from projects import call

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core import Episode

SPACE = Dict(mission=Text(40), state=Box(0, 9, (1,)))
MISSIONS = ["go left", "öffne die Tür →", "go left"]


def write(path, missions=MISSIONS):
    with DatasetWriter(path, SPACE, Discrete(2)) as writer:
        for mission in missions:
            observations = {"mission": [mission] * 3, "state": np.arange(3.0)[:, None]}
            writer.add(Episode(observations, np.array([0, 1]), np.ones(2), "terminated"))
    return open_dataset(path)


def missions(dataset, key="mission"):
    return [episode.observations[key][-1] for episode in dataset]


def test_text_is_stored_and_counts_in_ids_and_digests(tmp_path):
    dataset = write(tmp_path / "a")
    assert missions(dataset) == MISSIONS
    assert dataset.table().observations["mission"][np.array([8, 3])].tolist() == MISSIONS[:2]
    assert dataset[0].id == dataset[2].id != dataset[1].id
    assert write(tmp_path / "b", ["go up", "go down", "go up"]).digest != dataset.digest
    assert imported(dataset.path).digest == dataset.digest
    assert "2 repeats 0" in str(call("data", "info", dataset.path))


def test_text_goes_through_the_exports(tmp_path):
    write(tmp_path / "a")
    for format, flags in (("minari", []), ("lerobot", ["--fps=10"])):
        outcome = call(
            "data", "export", tmp_path / "a", tmp_path / format, "--format", format, *flags
        )
        assert outcome.status == 0, outcome.stderr
    assert missions(imported(tmp_path / "minari")) == MISSIONS
    back = imported(tmp_path / "lerobot")
    assert missions(back, "text.mission") == back.tasks == MISSIONS


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minaris_text_is_imported(tmp_path, data_format):
    played = {"observations": {"mission": MISSIONS, "state": np.ones((3, 1), np.float32)}}
    minari_dataset(tmp_path / "a", SPACE, Discrete(2), (2,), played, data_format=data_format)
    dataset = imported(tmp_path / "a")
    assert dataset.observation_space == SPACE
    assert dataset[0].observations["mission"].tolist() == MISSIONS
