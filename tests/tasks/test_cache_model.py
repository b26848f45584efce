"""A few of the sequences that benchmarks/cache_sequences.py plays by the hundred."""

import pytest
from cache_model import Model

from demoflow.artifacts.store.reads import CurrentInputs


@pytest.fixture(scope="module")
def model(runner, tmp_path_factory):
    return Model(runner, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("seed", range(3))
def test_every_run_gives_what_an_empty_workspace_gives(model, seed):
    model.play(seed)


def test_a_cache_that_ignores_what_was_read_is_caught(model, monkeypatch):
    monkeypatch.setattr(CurrentInputs, "changed", lambda self, reads: [])
    with pytest.raises(AssertionError, match="a wrong result"):
        for seed in range(20):
            model.play(seed)
