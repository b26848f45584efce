"""The server answers as the policy would, in openpi's protocol, or refuses in words."""

import json
import os
import subprocess

import httpx
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from projects import call
from registered import small_dt
from robots import (
    ACTION,
    ARM,
    JOINTS,
    KEY,
    VECTOR,
    constant,
    plain,
    robot,
    served,
    states,
    trained,
)
from websockets.exceptions import InvalidStatus

from demoflow.artifacts.datasets.stills import resized
from demoflow.flows.serve.client import ServerError, pack
from demoflow.rl_core import Schema

STATE = states(1)[0]
CAMERA = Schema.of(
    Dict(state=VECTOR, top=Box(0, 255, (32, 32, 3), np.uint8)), ACTION, names={"state": JOINTS}
)
IMAGE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
SMALL = resized(IMAGE[None], (32, 32))[0]


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    """A server's URL, and the chunk that its policy plans for STATE and IMAGE."""
    policy = trained(CAMERA, horizon=4, execute=4, channels=(4, 4, 4))
    with served(tmp_path_factory.mktemp("camera"), policy) as url:
        yield url, policy.act_after({"state": STATE[None], "top": SMALL[None]})


@pytest.mark.parametrize(
    "request_",
    [
        {"state": STATE, "top": SMALL},
        {"observation/state": STATE.astype(float), "observation/top": IMAGE, "prompt": "any"},
        {"state": STATE.tolist(), "images": {"top": IMAGE.transpose(2, 0, 1), "wrist": SMALL}},
        {"observation": {"State": STATE, "images": {"top": SMALL / 255}}, "time": np.float32(1)},
        {"state": dict(zip(JOINTS[::-1], STATE[::-1], strict=True)), "top": SMALL},
        {"state": STATE, "top": np.pad(SMALL, [(0, 0), (5, 6), (0, 0)])},
    ],
    ids=["own", "flat", "aloha", "nested", "elements", "padded"],
)
def test_every_form_of_a_request_gets_the_policys_chunk(camera, request_):
    url, expected = camera
    with plain(url) as client:
        reply = client.infer(request_)
    np.testing.assert_array_equal(reply["actions"], expected)
    assert reply["actions"].shape == (4, 3) and reply["server_timing"]["infer_ms"] > 0


OBJECTS = {b"__ndarray__": True, b"data": bytes(24), b"dtype": "|O", b"shape": [3]}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"state": STATE}, "'top' is missing"),
        ({"state": STATE[:2], "top": SMALL}, "'state' has shape (2,), not (3,)"),
        ({"state": STATE[None], "top": SMALL}, "'state' has shape (1, 3)"),
        ({"state": [0, np.nan, 0], "top": SMALL}, "'state' holds NaN"),
        ({"state": [0, 1e300, 0], "top": SMALL}, "'state' holds 1e+300"),
        ({"state": "up", "top": SMALL}, "'state' is not numeric"),
        ({"state": {"pan": 0, "lift": 0}, "top": SMALL}, "'gripper' of 'state' is missing"),
        ({"state": STATE, "top": IMAGE[..., :1]}, "'top' has shape (48, 64, 1)"),
        ({"state": STATE, "top": IMAGE[:16, :16]}, "'top' has shape (16, 16, 3)"),
        ({"state": STATE, "top": SMALL / 127 - 1}, "floats from 0 to 1"),
        ({"state": STATE, "obs/top": SMALL, "images/top": SMALL}, "Both 'obs.top' and"),
        ({"state": STATE, "top": SMALL, "prompt": 3}, "'prompt' should be text"),
        ({"state": STATE, "top": SMALL, "demoflow": {"rest": True}}, "Did you mean 'reset'?"),
        ({"state": STATE, "top": SMALL, "demoflow": {"step": 4}}, "`step` is 4, where 0 is due"),
        ({"state": OBJECTS, "top": SMALL}, "not msgpack with openpi's arrays"),
        (b"\xc1", "not msgpack"),
        (pack([1, 2]), "a map of parts"),
        ("{}", "not text"),
    ],
)
def test_a_bad_request_is_refused_and_disturbs_no_other_robot(camera, request_, words):
    url, expected = camera
    with plain(url) as good, plain(url) as bad:
        assert words in bad.refusal(request_)
        assert (good.infer({"state": STATE, "top": SMALL})["actions"] == expected).all()


def test_a_float_image_that_overshoots_is_not_taken_for_a_dark_one(camera):
    bright, floats = SMALL.copy(), SMALL / 255
    bright[0, 0], floats[0, 0] = 255, 1.05
    with plain(camera[0]) as client:
        one, other = (client.infer({"state": STATE, "top": top}) for top in (bright, floats))
    assert (one["actions"] == other["actions"]).all()


def test_an_oversize_request_is_refused(camera):
    with plain(camera[0]) as client:
        assert "too large" in client.refusal({"state": STATE, "top": SMALL, "x": bytes(2**25)})


def test_a_client_that_stops_within_a_message_disturbs_no_other(camera):
    with plain(camera[0]) as good, plain(camera[0]) as slow:
        frame = b"\x82\x84\0\0\0\0text"  # binary, and masked with zeros
        slow.connection.socket.sendall(frame[:8])
        assert (good.infer({"state": STATE, "top": SMALL})["actions"] == camera[1]).all()
        slow.connection.socket.sendall(frame[8:])


def test_only_healthz_needs_no_key(camera):
    url = camera[0]
    assert httpx.get(f"{url.replace('ws', 'http')}/healthz", trust_env=False).text == "OK\n"
    with pytest.raises(InvalidStatus, match="401"), plain(url, KEY[:-1]):
        pass
    with pytest.raises(ServerError, match="Check the key"):
        robot(url, "")


def test_a_nan_action_is_never_sent(tmp_path):
    with served(tmp_path, constant(np.nan)) as url, plain(url) as client:
        assert "The policy gave NaN" in client.refusal({"observation": STATE})


@pytest.mark.parametrize("memory", [{"history": 3}, {"recurrent": True}], ids=str)
def test_each_connection_has_its_own_history_of_every_tick(tmp_path, memory):
    policy, seen = trained(horizon=4, execute=2, **memory), states(14).reshape(7, 2, 3)
    policy.reset()
    expected = np.array([policy.act(both) for both in seen])
    with served(tmp_path, policy) as url, plain(url) as one, robot(url) as other:
        for (first, second), actions in zip(seen, expected, strict=True):
            # A client that gets one action cannot skip ticks.
            (alone,) = one.infer({"observation/state": first})["actions"]
            np.testing.assert_allclose([alone, other.act(second)], actions, atol=1e-5)
        assert other.waits == 3  # it got chunks
        again = one.infer({"observation": seen[0, 1], "demoflow": {"reset": True}})
        np.testing.assert_allclose(again["actions"][0], expected[0, 1], atol=1e-5)


def test_a_decision_transformer_learns_what_the_robot_did_and_is_given_no_invented_reward(tmp_path):
    policy = small_dt(VECTOR, ACTION)
    with served(tmp_path, policy) as url, robot(url) as client, plain(url) as silent:
        for state, taken in zip(states(6), states(6, seed=1).clip(-1, 1), strict=True):
            np.testing.assert_allclose(client.act(state), policy.act(state[None])[0], atol=1e-5)
            client.report(taken, reward=2)
            policy.observe(taken[None], np.array([2.0]))
        silent.infer({"observation": STATE})
        assert "reads its episode's rewards" in silent.refusal({"observation": STATE})


def test_a_robot_with_its_own_order_of_joints_is_aligned_by_name(tmp_path):
    policy = trained(ARM)
    names = {"state": ["gripper", "wrist", "pan", "lift"], "action": JOINTS[::-1]}
    with served(tmp_path, policy) as url:
        with robot(url, names=names) as client:
            action = client.act({"state": [STATE[2], 9, STATE[0], STATE[1]]})
        half_named = robot(url, names={"state": JOINTS[::-1]})
        with half_named, pytest.raises(ServerError, match="Give the order of 'action' too"):
            half_named.act(STATE)
        with robot(url, rate=10) as client, pytest.raises(ServerError, match="runs at 10 Hz"):
            client.act(STATE)
    assert action[::-1].tolist() == policy.act({"observation.state": STATE[None]})[0].tolist()


def test_the_prompt_is_the_task(tmp_path):
    policy = trained(tasks=["open it", "shut it"], horizon=2, execute=2)
    with served(tmp_path, policy) as url:
        for task in policy.instructions:
            with plain(url) as client:
                actions = client.infer({"observation": STATE, "prompt": task})["actions"]
            assert (actions == policy.act_after(STATE[None], tasks=task)).all()
        with plain(url) as client:
            assert "Give a `prompt`" in client.refusal({"observation": STATE})


def test_a_policy_of_one_task_says_that_it_ignores_another(tmp_path, capsys):
    with served(tmp_path, trained(tasks=["open it"] * 2)) as url, plain(url) as client:
        for prompt in ("Open it.", "shut it", "shut it"):
            client.infer({"observation": STATE, "prompt": prompt})
    assert capsys.readouterr().err.count("ignores the prompt") == 1


def test_the_prompt_is_a_text_part_and_a_discrete_action_is_one_column(tmp_path):
    policy = trained(Schema.of(Dict(state=VECTOR, mission=Text(1, charset="ab")), Discrete(5)))
    with served(tmp_path, policy) as url, plain(url) as client:
        for state, text in zip(states(4), "abab", strict=True):
            actions = client.infer({"state": state, "prompt": text})["actions"]
            assert actions.tolist() == [policy.act({"state": state[None], "mission": [text]})]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "b", "c"], "one model, or two"),
        (["a", "--host", ""], "--host is empty"),
        (["a", "--port", "70000"], "Choose one with --port"),
        (["a", "--port", "0"], "a does not exist"),
        (["a", "--port", "0", "--key-file", "short"], "should hold only a key"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("1234\n")
    outcome = call("serve", *arguments)
    assert (outcome.status, outcome.stdout) == (2, "") and words in outcome.stderr


OPENPI_ROBOT = """
import json, sys
import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

url, key, state, image = sys.argv[1], sys.argv[2], *json.load(sys.stdin)
policy = WebsocketClientPolicy(url, api_key=key)
request = {"observation/state": np.array(state), "observation/top": np.array(image, np.uint8)}
broker = ActionChunkBroker(policy, action_horizon=4)
actions = [broker.infer(request | {"prompt": "go", "t": np.int64(t)})["actions"] for t in range(8)]
try:
    policy.infer({})
except RuntimeError as error:
    print(json.dumps([np.array(actions).tolist(), str(error)]))
"""


@pytest.mark.slow
def test_the_real_openpi_client_works_unchanged(camera):
    if not (python := os.environ.get("DEMOFLOW_TEST_OPENPI")):
        pytest.skip("DEMOFLOW_TEST_OPENPI does not name a Python that has openpi-client")
    given = json.dumps([STATE.tolist(), IMAGE.tolist()])
    command, direct = [python, "-c", OPENPI_ROBOT, camera[0], KEY], os.environ | {"no_proxy": "*"}
    actions, error = json.loads(
        subprocess.check_output(command, input=given, text=True, env=direct)
    )
    assert actions == 2 * camera[1].tolist() and "'state' is missing" in error
