import pytest

from demoflow.flows.plan.graph import load_graph
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core.base.errors import InputError
from demoflow.rl_core.training.devices import Hardware, assuming, resolve_device


def on_the_gpu(recipe, *overrides):
    with assuming(Hardware(cuda=True)):
        chain = load_graph(recipe, ["device=auto", *overrides]).stages
    return {stage.name for stage in chain if stage.runtime["device"] == "cuda"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_auto_keeps_tiny_networks_and_their_evaluation_on_the_cpu():
    assert on_the_gpu("cartpole") == set()
    assert on_the_gpu("cartpole", "students.dt.width=256") == {"dt", "evaluate:dt"}
    assert on_the_gpu("cartpole", "students.bc.device=cuda") == {"bc", "evaluate:bc"}


def test_auto_gives_pictures_the_gpu_and_leaves_a_ram_expert_and_its_demos_the_cores():
    assert on_the_gpu("pong-dt") == {"dt", "evaluate:dt", "evaluate:dt:sticky"}


@pytest.mark.parametrize("found", [True, False])
def test_mps_is_accepted_where_torch_finds_it(found, monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: found)
    if found:
        assert resolve_device(load_experiment("cartpole", ["device=mps"]).device) == "mps"
    else:
        with pytest.raises(InputError, match="no Apple GPU"):
            resolve_device("mps")
