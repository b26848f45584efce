"""A policy that is told in words, once it is stored: MLflow, ONNX, estimates, sentence models."""

import json
import shutil
from dataclasses import replace

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium.spaces import Box
from sentences import ORDERED, STILL, demos, told

from demoflow.artifacts import load_policy, save_policy
from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.artifacts.pyfunc import PyfuncPolicy
from demoflow.artifacts.tracking.packaging import write_model
from demoflow.rl_core import InputError, fit
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.schema import Schema
from demoflow.rl_core.base.sentence_model import SentenceModel
from demoflow.rl_core.data.arrays import as_table
from demoflow.rl_core.estimation.config import EstimateConfig
from demoflow.rl_core.estimation.logs import NoEstimate
from demoflow.rl_core.estimation.rollouts import estimate_returns

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, ACTIONS = list(ORDERED), pytest.approx(list(ORDERED.values()), abs=0.2)
BOTH = STILL.repeat(2, 0)


def train(episodes, algo="bc", **settings):
    return fit(algo, episodes, progress=False, updates=60, batch_size=32, lr=3e-3, **settings)


@pytest.fixture(scope="module")
def policy():
    return train(demos(ORDERED))


@pytest.fixture(scope="module")
def reader():
    return train(demos(ORDERED, as_text=True))


def as_model(policy, folder):
    save_policy(policy, folder / "policy")
    assert json.loads((folder / "policy/policy.json").read_text())["version"] == 4
    write_model(folder / "model", folder / "policy", {}, "model")
    model = mlflow.pyfunc.load_model(str(folder / "model"))
    model.predict(model.input_example)
    return model


def test_a_model_takes_a_frame_with_a_task_column(tmp_path):
    names = {"observation": ["x", "y"], "action": ["push"]}
    schema = Schema.of(Box(-9, 9, (2,)), Box(-1, 1, (1,)), names=names)
    model = as_model(train([replace(e, schema=schema) for e in demos(ORDERED)]), tmp_path)
    frame = pd.DataFrame({"y": [0, 0], "task": SENTENCES, "x": [0, 0]})
    assert model.predict(frame)["push"].tolist() == ACTIONS
    assert model.predict(frame.to_dict("records"))["push"].tolist() == ACTIONS
    with pytest.raises(InputError, match="Give a column or key 'task'"):
        model.predict(frame[["x", "y"]])


def test_a_model_takes_arrays_with_a_task_or_with_text(policy, reader, tmp_path):
    model = as_model(policy, tmp_path / "told")
    assert model.predict({"observations": BOTH, "task": SENTENCES})[:, 0] == ACTIONS
    model = as_model(reader, tmp_path / "reader")
    assert model.predict({"x": BOTH, "mission": SENTENCES})[:, 0] == ACTIONS
    with pytest.raises(InputError, match="row 1 should be a sentence"):
        model.predict({"x": BOTH, "mission": [SENTENCES[0], 3]})
    chunked = PyfuncPolicy(train(demos(ORDERED), history=2, horizon=2, execute=2))
    chunk = chunked.predict({"observations": STILL.repeat(5, 0), "task": SENTENCES[1]})
    assert chunk[:, 0] == pytest.approx([0.5, 0.5], abs=0.2)


@pytest.mark.slow
def test_an_onnx_file_lists_the_codes_that_it_takes(policy, reader, tmp_path):
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["demoflow"])
    known = about["instructions"]["instruction.task"]["sentences"]
    codes = np.array([known[sentence] for sentence in SENTENCES], np.float32)
    assert session.run(None, {"observations": BOTH, "instruction.task": codes})[0][:, 0] == ACTIONS

    # An export compares the file's actions with the policy's.
    inputs = export_onnx(reader, tmp_path / "reader.onnx")["inputs"]
    assert [i["name"] for i in inputs] == ["observations.x", "instruction.observations.mission"]
    dt = train(demos(ORDERED), "dt", context=2, width=16, blocks=1, warmup_updates=0)
    assert export_onnx(dt, tmp_path / "dt.onnx")["largest_difference"] < 1e-4


@pytest.mark.parametrize("as_text", [False, True])
def test_an_estimate_tells_the_policy_each_logged_instruction(as_text):
    """The logs try both actions under both sentences. Only the one that was asked for earns."""
    swapped = dict(zip(SENTENCES, reversed(ORDERED.values()), strict=True))
    right, wrong = (demos(each, 15, as_text) for each in (ORDERED, swapped))
    logs = as_table([*right, *(replace(e, rewards=0 * e.rewards) for e in wrong)])
    small = EstimateConfig(hidden=(16,), members=3, updates=2)
    policies = {"obeys": train(right), "disobeys": train(wrong)}
    obeys, disobeys = estimate_returns(policies, logs, small, Monitor())
    assert obeys["value"] > 4 and disobeys["value"] < 2

    other = train(demos({"open": 0.0, "close": 1.0}, as_text=as_text))
    with pytest.raises(NoEstimate, match="no demo had the word 'put'"):
        estimate_returns({"other": other}, logs, small, Monitor())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pytorch_model.bin": ""}, "pickles are never loaded"),
        ({"modules.json": '[{"path": "", "type": "own.Model"}]'}, "own.Model, which is never run"),
        ({"modules.json": "[3]"}, "not a list of modules"),
    ],
)
def test_a_sentence_model_with_code_or_pickles_is_refused(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        train(demos(ORDERED), text_encoder=str(tmp_path))


@pytest.mark.slow
def test_a_sentence_model_follows_rewordings_and_is_stored_with_the_policy(tmp_path):
    try:
        SentenceModel.find(MINILM).copy_to(tmp_path / "model")
    except InputError as error:
        pytest.skip(f"MiniLM cannot be had: {error}")
    tasks = {"open the drawer": -0.5, "close the drawer": 0.0, "press the button": 0.5}
    reworded = ["pull the drawer open", "shut the drawer", "hit that button, please"]
    with pytest.raises(InputError, match="no demo had the word 'pull'"):
        told(train(demos(tasks)), reworded)
    trained = train(demos(tasks), text_encoder=str(tmp_path / "model"))
    save_policy(trained, tmp_path / "policy")

    (tmp_path / "model/config.json").write_text("{}")
    with pytest.raises(InputError, match="no longer the one that the policy was trained with"):
        save_policy(trained, tmp_path / "changed")
    loaded = load_policy(tmp_path / "policy")
    for name in ("model", "policy"):
        shutil.rmtree(tmp_path / name)
    assert told(loaded, reworded) == pytest.approx([-0.5, 0, 0.5], abs=0.15)
    for sentence, message in {"make me a coffee": "unlike all", " ": "no words"}.items():
        with pytest.raises(InputError, match=message):
            told(loaded, [sentence])

    tuned = train(demos(tasks | {"make a coffee": 1.0}), init=loaded)
    assert told(tuned, ["brew some coffee", reworded[0]]) == pytest.approx([1, -0.5], abs=0.2)
