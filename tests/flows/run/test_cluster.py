"""The flow on a real Dask scheduler with two workers, and an MLflow server that has a password."""

import os
import socket
from contextlib import ExitStack, closing

import pytest
from own_servers import dask_cluster
from projects import digests, finish, stage
from served import Up
from troubles import (
    FINDS_THE_ENV,
    TROUBLED,
    all_end,
    call_off,
    curve,
    ended_afterwards,
    order,
    stalled_worker,
    victims,
)

from demoflow.rl_core import InputError
from demoflow.rl_core.training import devices
from demoflow.rl_core.training.devices import Hardware

pytest.importorskip("prefect_dask")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address."""
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as address:
        yield address


@pytest.fixture
def mlflow_server(project, monkeypatch):
    """The variables that a client needs."""
    from demoflow.artifacts.store.workspace import Workspace
    from demoflow.flows.servers.mlflow_server import MlflowServer

    login = {"MLFLOW_TRACKING_USERNAME": "team", "MLFLOW_TRACKING_PASSWORD": "p@ss: word"}
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with monkeypatch.context() as patch:
        for name, value in login.items():
            patch.setenv(name, value)
        server = MlflowServer(Workspace(project.workspace), listener)
    with ended_afterwards(server.process):
        server.wait()
        yield login | {"MLFLOW_TRACKING_URI": url}


@pytest.mark.slow
def test_up_sends_its_runs_to_the_cluster(project, cluster):
    project.write("tiny.toml", TROUBLED.partition("[students")[0])
    order(project, "stall")
    with closing(Up(project, "tiny.toml", "--cluster", cluster)) as up:
        up.start()
        run_id = up.submit("tiny", overrides="evaluation.episodes=2")
        up.until(lambda: victims(project) or up.get(f"flow_runs/{run_id}")["end_time"])
        assert victims(project), up.final_state(run_id)["message"]
        assert "dask" in stalled_worker(project, up.process).parent().cmdline()
        call_off(project)
        assert up.final_state(run_id)["type"] == "COMPLETED"
    assert project.versions() == [("tiny-expert", 1)]


@pytest.mark.slow
def test_tuning_asks_the_workers_which_device_auto_means(warm, cluster, monkeypatch):
    """This machine pretends to have a GPU. The workers have none, so the expert is still cached."""
    monkeypatch.setattr(devices, "_this_machine", lambda: Hardware(cuda=True))
    options = ("--param", "students.bc.lr=log:1e-4:1e-2", "--trials", 2, "--set", "device=auto")
    monkeypatch.setattr(devices, "FEWEST_PRODUCTS", 0)
    outcome = warm.call("tune", "tiny.toml", *options, "--cluster", cluster, "--json")
    assert outcome.status == 0, outcome.stderr
    assert all(trial["score"] and not trial["cached"] for trial in outcome.json["trials"])
    assert stage(outcome.json["run"], "expert")["cached"]


def test_workers_must_agree_on_having_a_gpu():
    from demoflow.flows.run.cluster import common_hardware

    ampere, older = Hardware(cuda=True, bfloat16=True), Hardware(cuda=True)
    assert common_hardware({"a": ampere, "b": ampere}) == ampere
    assert common_hardware({"a": ampere, "b": older}) == older
    with pytest.raises(InputError, match="worker a has a GPU and b has none"):
        common_hardware({"a": ampere, "b": Hardware()})


@pytest.mark.slow
def test_a_killed_command_and_a_killed_worker_lose_nothing(
    project, finished, mlflow_server, cluster
):
    import httpx

    assert httpx.get(mlflow_server["MLFLOW_TRACKING_URI"], trust_env=False).status_code == 401
    project.write("tiny.toml", "checkpoint_seconds = 0\n" + TROUBLED)

    def start_until_stalled(stack):
        order(project, "stall")
        options = ("--cluster", cluster, "--json")
        command = project.start("run", "tiny.toml", *options, env=FINDS_THE_ENV | mlflow_server)
        return command, stalled_worker(project, stack.enter_context(ended_afterwards(command)))

    with ExitStack() as stack:
        command, computing = start_until_stalled(stack)
        command.kill()
        all_end([computing])

        command, computing = start_until_stalled(stack)
        dask_worker = computing.parent()
        assert dask_worker.ppid() == os.getpid() and "dask" in dask_worker.cmdline()
        dask_worker.kill()
        all_end([computing])
        call_off(project)
        outcome = finish(command)

    assert outcome.status == 0 and "Warning: MLflow" not in outcome.stderr, outcome.stderr
    assert "bc: started" in outcome.stderr  # news from the workers reaches the terminal
    expert = stage(outcome.json, "expert")
    assert digests(outcome.json) == digests(finished.first)
    assert expert["metrics"]["resumed_from"] > 0
    assert project.versions() == finished.versions() and not project.runs("status = 'RUNNING'")
    assert len(project.runs("tags.`demoflow.kind` = 'expert'")) == 1
    points = curve(project.mlflow, expert["mlflow_run_id"], "validation_return")
    assert [step for step, _ in points] == [0, 128, 256, 384, 512]


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:8786", "localhost:99999"])
def test_what_is_no_schedulers_address_is_refused(project, address):
    outcome = project.call("run", "tiny.toml", "--cluster", address)
    assert outcome.status == 2 and "such as tcp://HOST:8786" in outcome.stderr


def test_a_scheduler_that_is_down_is_named(project, monkeypatch):
    monkeypatch.setattr("demoflow.flows.run.cluster.CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        outcome = project.call("run", "tiny.toml", "--cluster", address)
    assert outcome.status == 1
    assert outcome.stderr.startswith(f"Error: The Dask scheduler at {address} cannot be reached")
