"""Registered models behind MLflow's scoring server, asked in JSON."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from projects import wait_for
from registered import files_of, publish, small_dt

from demoflow.rl_core import InputError, fit
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.spaces import ActionMask
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

NESTED = Dict(goal=Discrete(3), arm=Tuple([Box(-1, 1, (2,)), Box(0, 255, (8, 8), np.uint8)]))
TORQUE = Box(-9, 9, (2,))
ARM = Box(-9, 9, (3,))
CAMERA = Dict(state=ARM, velocity=ARM, top=Box(0, 255, (8, 8), np.uint8))
MASKED = Dict(observation=Box(-9, 9, (3,)), action_mask=ActionMask(5))
RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.normal(size=(6, 3))
PARTS = {"goal": np.arange(6) % 3, "arm": (VECTORS[:, :2], RANDOM.integers(256, size=(6, 8, 8)))}
COLUMNS = {
    "goal": PARTS["goal"].tolist(),
    "arm": {str(i): part.tolist() for i, part in enumerate(PARTS["arm"])},
}
ROWS = [
    {"goal": goal, "arm": {"0": angles, "1": image}}
    for goal, angles, image in zip(COLUMNS["goal"], *COLUMNS["arm"].values(), strict=True)
]
EPISODE = {"observations": COLUMNS, "actions": VECTORS[1:, 1:].tolist(), "rewards": [1, 0, 2, 0, 1]}

JOINTS = ["pan", "lift", "grip"]
SHUFFLED = pd.DataFrame(VECTORS, columns=JOINTS)[["grip", "pan", "lift"]]


def robot(policy, *parts):
    """With the names that a LeRobot dataset gives."""
    names = dict.fromkeys(parts, JOINTS) | {"action": ["left", "right"]}
    policy.schema = Schema.of(policy.observation_space, TORQUE, names=names, rate=30, robot="arm")
    return policy


@pytest.fixture(scope="module")
def served(new_project):
    """Each policy, and the app that `mlflow models serve` would run for it."""
    import mlflow.pyfunc
    from fastapi.testclient import TestClient
    from mlflow.pyfunc import scoring_server

    torch.manual_seed(0)
    project = new_project()
    project.policies = {
        "vector": MLPPolicy(Box(-1, 1, (3,)), TORQUE, [8]),
        "nested": MLPPolicy(NESTED, TORQUE, [8]),
        "dt": small_dt(NESTED, TORQUE),
        "mixed": small_dt(TORQUE, Dict(arm=TORQUE, grip=Tuple([Discrete(2)]))),
        "masked": MLPPolicy(MASKED, MultiDiscrete([2, 3]), [8]),
        "flow": fit("flow-matching", {"observations": VECTORS, "actions": VECTORS}, updates=1),
        "arm": robot(MLPPolicy(ARM, TORQUE, [8]), "observation"),
        "arm-dt": robot(small_dt(ARM, TORQUE), "observation"),
        "camera": robot(MLPPolicy(CAMERA, TORQUE, [8]), "state", "velocity"),
    }
    project.folders, project.models, project.apps = {}, {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "true")  # which the app would leave set
        for name, policy in project.policies.items():
            project.folders[name] = folder = files_of(project, publish(project, name, policy))
            project.models[name] = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
            project.apps[name] = TestClient(scoring_server.init(project.models[name]))
    return project


@pytest.mark.parametrize(
    ("name", "request_body"),
    [
        ("vector", {"inputs": VECTORS.tolist()}),
        ("vector", {"instances": VECTORS.tolist()}),
        ("vector", {"dataframe_split": {"data": VECTORS.tolist()}}),
        ("nested", {"inputs": COLUMNS}),
        ("nested", {"inputs": ROWS}),
        ("nested", {"instances": ROWS}),
        ("nested", {"dataframe_records": ROWS}),
    ],
)
def test_every_form_of_request_gives_the_policys_actions(served, name, request_body):
    response = served.apps[name].post("/invocations", json=request_body)
    wanted = served.policies[name].act(VECTORS if name == "vector" else PARTS)
    assert response.json() == {"predictions": wanted.tolist()}


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("vector", [1, 2, 3], "observations has shape (3,), not (batch, 3)"),
        ("vector", [["a", "b", "c"]], "observations is not numeric"),
        ("vector", [[1, None, 3]], "observations is not numeric"),
        ("vector", [], "There are no observations"),
        ("nested", {"arm": COLUMNS["arm"]}, "observations['goal'] is missing"),
        ("nested", COLUMNS | {"goal": [0, 1]}, "parts differ in length"),
        ("nested", COLUMNS | {"goal": [0, 1, 2, 3, 0, 0]}, "row 3 holds 3, which is outside"),
        ("arm", {"pan": [0], "lift": [0]}, "'grip' is missing. This policy takes: pan, lift, grip"),
        ("arm", dict.fromkeys([*JOINTS, "elbow"], 0), "'elbow' is unknown"),
        ("arm", {"pan": [0, 1], "lift": [0], "grip": [0]}, "differ in length"),
        ("arm", {"pan": "far", "lift": 0, "grip": 0}, "'pan' must hold a number"),
        ("arm-dt", SHUFFLED.to_dict("records"), "takes the episode so far"),
        ("camera", dict.fromkeys(JOINTS, 0), "'state.pan' is missing"),
        ("dt", VECTORS.tolist(), "takes the episode so far"),
        ("dt", EPISODE | {"target": 3}, "takes the episode so far"),
        ("dt", EPISODE | {"rewards": [1]}, "needs 5 actions and rewards, not 5 and 1"),
        ("dt", EPISODE | {"target_return": "high"}, "target_return is not numeric"),
    ],
)
def test_a_wrong_request_is_told_why(served, name, inputs, message):
    response = served.apps[name].post("/invocations", json={"inputs": inputs})
    assert response.status_code == 400 and message in response.json()["message"]
    assert "Traceback" not in response.text


@pytest.mark.parametrize(
    "request_body",
    [
        {"dataframe_split": SHUFFLED.to_dict("split")},
        {"dataframe_records": SHUFFLED.rename(columns=str.upper).to_dict("records")},
        {"instances": SHUFFLED.to_dict("records")},
        {"inputs": SHUFFLED.to_dict("records")},
        {"inputs": SHUFFLED.to_dict("list")},
    ],
)
def test_joints_are_taken_by_name_in_any_order(served, request_body):
    response = served.apps["arm"].post("/invocations", json=request_body)
    wanted = pd.DataFrame(served.policies["arm"].act(VECTORS), columns=["left", "right"])
    assert response.json() == {"predictions": wanted.to_dict("records")}


def test_a_model_with_names_has_a_signature_and_still_takes_arrays(served):
    model, policy = served.models["arm"], served.policies["arm"]
    assert model.metadata.get_output_schema().input_names() == ["left", "right"]
    assert list(model.input_example) == JOINTS
    assert Schema.from_json(model.metadata.metadata["schema"]) == policy.schema
    wanted = policy.act(VECTORS).tolist()
    assert model.predict(VECTORS).tolist() == model.predict(VECTORS.tolist()).tolist() == wanted
    response = served.apps["arm"].post("/invocations", json={"inputs": VECTORS.tolist()})
    assert response.json() == {"predictions": wanted}
    whole = SHUFFLED.round().astype(int).set_axis(list("uvwxyz"))
    assert model.predict(whole).index.tolist() == list("uvwxyz")
    as_csv = {"content": SHUFFLED.to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
    rows = served.apps["arm"].post("/invocations", **as_csv).json()["predictions"]
    np.testing.assert_allclose(pd.DataFrame(rows), wanted, atol=1e-6)


def test_joints_by_name_beside_an_image_and_in_an_episode(served):
    parts = {"state": VECTORS, "velocity": -VECTORS, "top": PARTS["arm"][1]}
    frame = SHUFFLED.add_prefix("state.").join(-SHUFFLED.add_prefix("velocity."))
    model, wanted = served.models["camera"], served.policies["camera"].act(parts)
    np.testing.assert_array_equal(model.predict(frame.assign(top=list(parts["top"]))), wanted)
    np.testing.assert_array_equal(model.predict(parts), wanted, strict=True)

    rows = [row for _, row in SHUFFLED.iterrows()]
    for state in (SHUFFLED, rows):
        with pytest.raises(InputError, match="as one DataFrame"):
            model.predict(parts | {"state": state})
    with pytest.raises(InputError, match="as one DataFrame"):
        served.models["arm"].predict(rows)

    actions = pd.DataFrame(VECTORS[1:, 1:], columns=["left", "right"])
    episode = {"observations": SHUFFLED, "actions": actions[["right", "left"]], "rewards": [1] * 5}
    wanted = served.policies["arm-dt"].act_after(VECTORS, VECTORS[1:, 1:], np.ones(5))
    np.testing.assert_allclose(served.models["arm-dt"].predict(episode), wanted, atol=1e-6)


def test_every_model_takes_its_own_example(served):
    for name, model in served.models.items():
        assert len(model.predict(model.input_example)), name
        example = (served.folders[name] / "serving_input_example.json").read_text()
        response = served.apps[name].post("/invocations", json=json.loads(example))
        assert response.status_code == 200, (name, response.text)


def test_nan_is_refused_in_python_too(served):
    with pytest.raises(InputError, match="row 1 holds NaN"):
        served.models["vector"].predict(np.array([[0, 0, 0], [0, np.nan, 0]]))


def test_mlflow_models_serve_answers_for_a_dt_by_its_alias(served, tmp_path):
    served.mlflow.set_registered_model_alias("made-dt", "champion", 1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scripts = Path(sys.executable).parent
    command = f"models serve -m models:/made-dt@champion --env-manager local --port {port}"
    server = subprocess.Popen(
        [scripts / "mlflow", *command.split()],
        cwd=tmp_path,
        start_new_session=True,
        env=os.environ
        | {
            "MLFLOW_TRACKING_URI": f"sqlite:///{served.workspace}/mlflow.db",
            "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",  # where it looks for uvicorn
        },
    )
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get("/ping").is_success

    def ask(episode):
        return client.post("/invocations", json={"inputs": episode}).json()["predictions"]

    try:
        wait_for(is_up, seconds=240)
        answers = [
            ask(EPISODE | {"target_return": -4}),
            ask(EPISODE),
            ask({"observations": ROWS[:1]}),
        ]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()

    policy, history = served.policies["dt"], (PARTS, VECTORS[1:, 1:], np.array(EPISODE["rewards"]))
    first = policy.act({"goal": PARTS["goal"][:1], "arm": tuple(p[:1] for p in PARTS["arm"])})
    usual = policy.act_after(*history)
    policy.target_return = -4
    np.testing.assert_allclose(answers, [policy.act_after(*history), usual, first], atol=1e-5)
    assert answers[0] != answers[1]


def test_actions_with_parts_are_taken_and_given_by_name(served):
    def ask(**episode):
        return served.apps["mixed"].post("/invocations", json={"inputs": episode}).json()

    first = ask(observations=[[1, 2]])["predictions"]
    second = ask(observations=[[1, 2], [3, 4]], actions=first, rewards=[1])["predictions"]
    taken = {"arm": np.float32(first["arm"]), "grip": (np.array(first["grip"]["0"]),)}
    wanted = served.policies["mixed"].act_after(np.array([[1, 2], [3, 4]]), taken, np.ones(1))
    np.testing.assert_allclose(second["arm"], wanted["arm"], atol=1e-5)
    assert second["grip"] == {"0": wanted["grip"][0].tolist()}


def test_a_masked_policy_takes_only_what_each_request_allows(served):
    def ask(**parts):
        inputs = {"observation": VECTORS[:2].tolist(), **parts}
        return served.apps["masked"].post("/invocations", json={"inputs": inputs}).json()

    allowed = [[1, 0, 0, 0, 1], [0, 1, 0, 1, 0]]
    assert ask(action_mask=allowed)["predictions"] == [[0, 2], [1, 1]]
    assert ask(action_mask=np.array(allowed, bool).tolist())["predictions"] == [[0, 2], [1, 1]]
    assert "['action_mask'] is missing" in ask()["message"]
    assert "mask" in ask(action_mask=[[0] * 5] * 2)["message"]


def test_callers_of_a_chunked_policy_do_not_share_a_history(served):
    def ask(observations):
        body = {"inputs": {"observations": observations.tolist(), "noise": noise.tolist()}}
        return served.apps["flow"].post("/invocations", json=body).json()["predictions"]

    noise = np.ones((16, 3))
    first, other, again = ask(VECTORS[:1]), ask(VECTORS[2:]), ask(VECTORS[:1])
    assert first == again != other and np.shape(first) == (8, 3)
    wanted = served.policies["flow"].act_after(VECTORS[-2:], noise=noise)
    np.testing.assert_allclose(other, wanted, atol=1e-5)
