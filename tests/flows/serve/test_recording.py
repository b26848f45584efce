"""`serve --record` keeps what robots really did, and loses none of it."""

import contextlib
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from projects import DEMOFLOW, call, wait_for
from robots import (
    ACTION,
    ARM,
    JOINTS,
    VECTOR,
    constant,
    plain,
    robot,
    run_episode,
    served,
    states,
    trained,
)

from demoflow.artifacts import open_dataset, save_policy
from demoflow.flows.serve.client import ServerError, pack
from demoflow.rl_core import Schema, fit
from demoflow.rl_core.base.errors import InputError


def test_it_keeps_what_the_robot_did_as_a_dataset(tmp_path):
    folder, seen = tmp_path / "day", states(10)
    with served(tmp_path, trained(ARM, horizon=4, execute=4), record=folder) as url:
        with robot(url) as client:
            taken, _ = run_episode(client, seen, success=True, taken_over={6, 7})
            client.act(seen[0], prompt="wave")
            client.report([0.1, 0.2, 0.3], reward=1)
            client.end(False, seen[1], "truncated")
        with plain(url) as silent:
            silent.infer({"state": seen[0]})

    first, second = dataset = open_dataset(folder)
    assert (first.actions == taken).all() and taken[6, 0] == 2  # beyond the policy's bounds
    assert (first.observations["observation.state"] == seen).all()
    assert np.flatnonzero(first.extras["intervention"]).tolist() == [6, 7]
    assert (first.success, first.ending, first.task, first.rewards) == (True, "unknown", None, None)
    assert (second.success, second.ending, second.task) == (False, "truncated", "wave")
    assert second.has_last_observation and first.source == str(tmp_path / "policy0")
    assert dataset.schema.rate == 30 and dataset.schema.actions[0].names == tuple(JOINTS)

    assert call("data", "info", folder, "--json").json["success_rate"] == 0.5
    assert len(call("data", "check", folder, "--json").json["episodes"]) == 2
    for command in (
        ["view", folder, "--out", tmp_path / "page"],
        ["edit", folder, tmp_path / "good", "--successful"],
        ["import", folder, tmp_path / "all"],
    ):
        assert (outcome := call("data", *command)).status == 0, outcome.stderr
    assert [episode.id for episode in open_dataset(tmp_path / "all")] == [first.id, second.id]
    (good,) = open_dataset(tmp_path / "good")
    assert good.extras["intervention"].sum() == 2
    with pytest.warns(UserWarning, match="2 are corrections. Left out 7"):
        fit("bc", dataset, updates=1, progress=False, validation={"fraction": 0})


def test_two_robots_record_at_once_each_in_its_own_order_of_joints(tmp_path):
    def operate(order):
        names = dict.fromkeys(("state", "action"), JOINTS[::order])
        with robot(url, names=names) as client:
            for _ in range(3):
                run_episode(client, states(5)[:, ::order], success=order > 0)

    with (
        served(tmp_path, trained(ARM), record=tmp_path / "day") as url,
        ThreadPoolExecutor() as two,
    ):
        list(two.map(operate, (1, -1)))
    dataset = open_dataset(tmp_path / "day")
    assert sorted(dataset.successes) == [False] * 3 + [True] * 3
    assert len({episode.id for episode in dataset}) == 1


def test_joints_that_the_policy_does_not_read_are_kept_across_a_restart(tmp_path):
    policy, names = trained(ARM), {"state": [*JOINTS, "wrist"]}
    for _ in range(2):
        with served(tmp_path, policy, record=tmp_path / "day") as url:
            with robot(url, names=names) as client:
                run_episode(client, np.ones((2, 4)))
            with robot(url) as client, pytest.raises(ServerError, match="recording has wrist"):
                client.act(np.ones(3))
    dataset = open_dataset(tmp_path / "day")
    assert len(dataset) == 2 and dataset.schema.observations[0].names[-1] == "wrist"


def test_an_action_that_is_not_reported_is_not_invented(tmp_path):
    with served(tmp_path, constant(0), record=tmp_path / "day") as url, robot(url) as client:
        client.report(client.act(states(1)[0]))
        with pytest.raises(ServerError, match="Call `report` after `act`"):
            for state in states(2):
                client.act(state)
    (cut_off,) = open_dataset(tmp_path / "day")
    assert (len(cut_off), cut_off.success, cut_off.ending) == (1, None, "unknown")


def test_a_folder_that_does_not_fit_is_refused(tmp_path):
    def refusal(policy, folder):
        with pytest.raises(InputError) as error, served(tmp_path, policy, record=folder):
            pass
        return str(error.value)

    with served(tmp_path, constant(0), record=tmp_path / "day") as url, robot(url) as client:
        assert "no episode yet" in call("data", "info", tmp_path / "day").stderr
        run_episode(client, states(2))
        assert "Another server records" in refusal(constant(0), tmp_path / "day")
    assert "is not a recording" in refusal(constant(0), tmp_path / "policy0")
    wider = constant(0, Schema.of(Box(-1, 1, (4,)), ACTION))
    assert "record in a new folder" in refusal(wider, tmp_path / "day")


@pytest.mark.parametrize("side", [250, 300], ids=["lossless", "jpeg"])
def test_a_cameras_episode_is_not_held_in_memory(tmp_path, side):
    space = Dict(state=VECTOR, top=Box(0, 255, (side, side, 3), np.uint8))
    policy = trained(Schema.of(space, ACTION), horizon=2, channels=(1, 1, 1))
    peaks = []
    with served(tmp_path, policy, record=tmp_path / "day") as url, plain(url) as client:
        for steps in (20, 220):
            tracemalloc.start()
            for step in range(steps):
                report = {"step": step, "action": [0, 0, 0], "reply": False}
                frame = np.full((side, side, 3), step, np.uint8)
                client.connection.send(pack({"state": [0] * 3, "top": frame, "demoflow": report}))
            client.infer({"demoflow": {"step": steps, "action": [0, 0, 0], "end": True}})
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    images = open_dataset(tmp_path / "day")[1].observations["top"]
    assert peaks[1] - peaks[0] < images.nbytes / 5
    assert abs(images[:, 0, 0, 0] - np.arange(220)).max() <= (side > 256)


@contextlib.contextmanager
def command(folder):
    """Gives the process, its URL and its key."""
    words = [DEMOFLOW, "serve", "policy", "--port=0", "--record=day", "--key-file=key"]
    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, key = (process.stdout.readline().strip() for _ in range(2))
            assert url.startswith("ws://127.0.0.1:") and key.startswith("key: ")
            yield process, url, key.removeprefix("key: ")
        finally:
            process.kill()


@pytest.mark.slow
def test_a_kill_loses_no_episode_and_a_restart_goes_on_with_the_same_key(tmp_path):
    save_policy(constant(0.5), tmp_path / "policy")
    with command(tmp_path) as (process, url, key), robot(url, key) as client:
        run_episode(client, states(5), success=True)
        for state in states(4):
            client.report(client.act(state))
        process.kill()
        with pytest.raises(ServerError, match="is gone"):
            wait_for(lambda: client.report(client.act(state)))
    assert open_dataset(tmp_path / "day").successes == [True]
    (spool,) = (tmp_path / "day").rglob("*.spool")
    spool.write_bytes(spool.read_bytes()[:-3])  # as if within a write

    with command(tmp_path) as (process, url, again), robot(url, key) as client:
        run_episode(client, states(6), success=False)
        for state in states(3):
            client.report(client.act(state))
        process.terminate()
        assert process.wait(60) == 143
    dataset = open_dataset(tmp_path / "day")
    assert dataset.successes == [True, None, False, None] and dataset.lengths[2:].tolist() == [6, 2]
    assert again == key and (tmp_path / "key").stat().st_mode & 0o077 == 0
