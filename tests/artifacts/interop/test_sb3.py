"""Stable-Baselines3 zips: the real ones, and others written here in the same layout."""

import base64
import io
import json
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from foreign_files import d4rl
from gymnasium.spaces import Box, Dict, Discrete

from demoflow.artifacts import load_policy
from demoflow.artifacts.interop.models import model_env_id, model_files, read_model
from demoflow.artifacts.policies.storage import read_policy, save_policy
from demoflow.rl_core.base.errors import DamagedError, InputError
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import evaluate

STATE, TORQUE, CHOICE = Box(-9, 9, (3,)), Box(-1, 3, (2,)), Discrete(4)
OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
PPO = ("mlp_extractor.policy_net.0", "mlp_extractor.policy_net.2", "action_net")
SAC = ("actor.latent_pi.0", "actor.latent_pi.2", "actor.mu")
DQN = ("q_net.q_net.0", "q_net.q_net.2", "q_net.q_net.4")
ZOO = "!!python/object/apply:collections.OrderedDict\n- - - {}\n    - {}\n"


def layers(names, inputs=3, outputs=2):
    generator, weights = torch.Generator().manual_seed(0), {}
    sizes = [inputs, *[5] * (len(names) - 1), outputs]
    for i, name in enumerate(names):
        weights[f"{name}.weight"] = torch.randn(sizes[i + 1], sizes[i], generator=generator)
        weights[f"{name}.bias"] = torch.randn(sizes[i + 1], generator=generator)
    return weights


def by_hand(weights, names, activation, x=OBSERVATIONS):
    for name in names:
        x = x @ weights[f"{name}.weight"].numpy().T + weights[f"{name}.bias"].numpy()
        x = x if name == names[-1] else activation(x)
    return x


def relu(x):
    return np.maximum(x, 0)


def write_model(path, package, weights, spaces=(STATE, TORQUE), **data):
    def readable(space):
        fields = {k: v if isinstance(v, tuple) else str(v) for k, v in vars(space).items()}
        return {":type:": str(type(space)), ":serialized:": "never read"} | fields

    data |= {"observation_space": readable(spaces[0]), "action_space": readable(spaces[1])}
    data.setdefault("policy_class", {"__module__": f"stable_baselines3.{package}.policies"})
    stored = io.BytesIO()
    torch.save(weights, stored)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", stored.getvalue())
    return path


@pytest.fixture
def write_statistics(monkeypatch):
    """Pickles classes of SB3's names, which are gone again when the file is read."""

    def write(path, moments, protocol=4, **state):
        module = types.ModuleType("stable_baselines3")

        def instance(name, **fields):
            kind = vars(module).setdefault(name, type(name, (), {"__module__": module.__name__}))
            made = kind()
            vars(made).update(fields)
            return made

        def running(mean, var):
            return instance("RunningMeanStd", mean=np.array(mean), var=np.array(var))

        by_key = isinstance(moments, dict)
        rms = {k: running(*v) for k, v in moments.items()} if by_key else running(*moments)
        state = {"obs_rms": rms, "clip_obs": 1.5, "epsilon": 1e-8, "norm_obs": True} | state
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module.__name__, module)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(instance("VecNormalize", **state), protocol))

    return write


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ppo-CartPole-v1", 500.0),
        ("dqn-Acrobot-v1", -82.65),
        ("ppo-MountainCar-v0", -102.9),
        ("sac-Pendulum-v1", -142.65),
    ],
)
def test_real_models_score_as_in_sb3_once_saved_as_ours(shared_data, tmp_path, name, expected):
    path = shared_data / "sb3" / name / "model.zip"
    save_policy(read_model(path, None), tmp_path, None)
    with EnvPool(EnvConfig(id=model_env_id(path))) as pool:
        returns = evaluate(pool, read_policy(tmp_path), range(20)).returns
    assert np.mean(returns) == pytest.approx(expected, abs=0.01)


def test_ppo_clips_continuous_actions_and_samples_with_its_own_deviation(tmp_path):
    weights = layers(PPO) | {"log_std": torch.tensor([-3.0, -2.0])}
    policy = read_model(write_model(tmp_path / "m.zip", "common", weights), None)
    means = by_hand(weights, PPO, np.tanh)
    assert means.min() < -1
    assert np.allclose(policy.act(OBSERVATIONS), means.clip(-1, 3), atol=1e-5)
    row = np.abs(means - 1).max(1).argmin()  # far from both bounds
    policy.sample = True
    policy.reset(None, range(500))
    draws = policy.act(OBSERVATIONS[[row] * 500])
    assert draws.std(0) == pytest.approx(np.exp([-3, -2]), rel=0.15)


def test_ppo_with_shared_layers_another_activation_and_a_discrete_observation(tmp_path):
    names = ("mlp_extractor.shared_net.0", "mlp_extractor.policy_net.0", "action_net")
    value_names = (names[0], "mlp_extractor.value_net.0", "value_net")
    weights = layers(value_names, 6, 1) | layers(names, 6, 4)
    options = {":type:": "", "activation_fn": "<class 'torch.nn.modules.activation.LeakyReLU'>"}
    spaces = Discrete(6), CHOICE
    path = write_model(tmp_path / "m.zip", "common", weights, spaces, policy_kwargs=options)
    taught = read_model(path, spaces).teach(np.arange(6))
    for column, used in (("logits", names), ("values", value_names)):
        expected = by_hand(weights, used, lambda x: np.maximum(x, 0.01 * x), np.eye(6))
        assert np.allclose(taught[column], expected.squeeze(), atol=1e-5)


@pytest.mark.parametrize(("head", "clip"), [("actor.mu", np.inf), ("actor.mu.0", 2)])
def test_sac_squashes_then_rescales(tmp_path, head, clip):
    names, gsde = (*SAC[:2], head), head != "actor.mu"
    spread = {"actor.log_std": torch.zeros(5, 2)} if gsde else layers(["actor.log_std"], 5)
    weights = layers(names) | spread | layers(["critic.qf0.0"])
    policy = read_model(write_model(tmp_path / "m.zip", "sac", weights, use_sde=gsde), None)
    means = by_hand(weights, names, relu)
    assert np.abs(means).max() > 3
    expected = 1 + 2 * np.tanh(means.clip(-clip, clip))
    assert np.allclose(policy.act(OBSERVATIONS), expected, atol=1e-5)
    if gsde:
        with pytest.raises(InputError, match="gSDE"):
            policy.sample = True


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_statistics_in_the_zoos_folder_are_applied(tmp_path, write_statistics, protocol):
    weights, statistics = layers(DQN, outputs=4), tmp_path / "Pendulum-v1" / "vecnormalize.pkl"
    path = write_model(tmp_path / "best_model.zip", "dqn", weights, (STATE, CHOICE))
    write_statistics(statistics, ([1.0, 0, -1], [4, 1, 0.25]), protocol)
    statistics.with_name("args.yml").write_text(ZOO.format("env", "Pendulum-v1"))
    assert (model_files(path), model_env_id(path)) == ([path, statistics], "Pendulum-v1")
    standard = ((OBSERVATIONS - [1, 0, -1]) / [2, 1, 0.5]).clip(-1.5, 1.5)
    values = read_model(path, None).teach(OBSERVATIONS)["values"]
    assert np.allclose(values, by_hand(weights, DQN, relu, standard).max(1), atol=1e-4)

    write_statistics(statistics, ([1.0, 0, -1], [4, 1, 0.25]), protocol, norm_obs=False)
    actions = read_model(path, None).act(OBSERVATIONS)
    assert actions.tolist() == by_hand(weights, DQN, relu).argmax(1).tolist()


def test_a_dict_observation_with_statistics_for_one_key(tmp_path, write_statistics):
    weights, spaces = layers(DQN, 5, 4), (Dict(a=STATE, b=Discrete(2)), CHOICE)
    path = write_model(tmp_path / "m.zip", "dqn", weights, spaces)
    write_statistics(tmp_path / "vecnormalize.pkl", {"a": ([0.0] * 3, [1.0] * 3)})
    features = np.hstack([OBSERVATIONS.clip(-1.5, 1.5), np.tile([0, 1], (50, 1))])
    values = read_model(path, spaces).teach({"a": OBSERVATIONS, "b": np.ones(50)})["values"]
    assert np.allclose(values, by_hand(weights, DQN, relu, features).max(1), atol=1e-4)
    with pytest.raises(InputError, match="give its env"):
        read_model(path, None)


@pytest.mark.parametrize(
    ("extra_weights", "data", "message"),
    [
        ({}, {"policy_class": {"__module__": "__main__"}}, "from __main__"),
        ({}, {"policy_class": {"__module__": "sb3_contrib.qrdqn.policies"}}, "only PPO, DQN, SAC"),
        ({}, {"policy_kwargs": {"activation_fn": "<class 'mine.Tanh'>"}}, "Its activation"),
        ({}, {"policy_kwargs": {"features_extractor_class": "<class 'mine.X'>"}}, "extractor"),
        ({}, {"policy_kwargs": {"dropout_rate": 0.1}}, "dropout_rate"),
        ({}, {"_last_original_obs": {":type:": "array"}}, "statistics are missing"),
        ({"features_extractor.cnn.0.weight": torch.zeros(1)}, {}, "not a plain MLP"),
        ({"mlp_extractor.policy_net.1.weight": torch.zeros(5)}, {}, "not a plain MLP"),
        ({"action_net.weight": torch.zeros(2, 7)}, {}, "a layer has shape"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, extra_weights, data, message):
    weights = layers(PPO) | {"log_std": torch.zeros(2)} | extra_weights
    with pytest.raises(InputError, match=message):
        read_model(write_model(tmp_path / "m.zip", "common", weights, **data), None)


def test_the_env_the_statistics_and_the_zoos_settings_must_fit(tmp_path, write_statistics):
    path = write_model(tmp_path / "Env-v0.zip", "common", layers(PPO) | {"log_std": torch.zeros(2)})
    for spaces in ((Box(-9, 9, (4,)), TORQUE), (STATE, Box(-1, 1, (2,))), (STATE, CHOICE)):
        with pytest.raises(InputError, match="does not fit the env"):
            read_model(path, spaces)
    write_statistics(tmp_path / "Env-v0" / "vecnormalize.pkl", ([0.0], [1.0]))
    with pytest.raises(InputError, match="another shape"):
        read_model(path, None)
    (tmp_path / "Env-v0" / "config.yml").write_text(ZOO.format("env_wrapper", "mine.Smooth"))
    with pytest.raises(InputError, match="env_wrapper"):
        read_model(path, None)


def test_no_pickle_is_run_and_damage_is_named(tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(DamagedError, match="more than weights"):
        read_model(write_model(tmp_path / "m.zip", "dqn", {"x": Planted()}), None)
    broken = layers(DQN, outputs=4) | {f"{DQN[1]}.bias": torch.full((5,), torch.nan)}
    with pytest.raises(DamagedError, match="NaN"):
        read_model(write_model(tmp_path / "m.zip", "dqn", broken, (STATE, CHOICE)), None)
    path = write_model(tmp_path / "m.zip", "dqn", layers(DQN, outputs=4), (STATE, CHOICE))
    (tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(InputError, match="no part of a plain VecNormalize"):
        read_model(path, None)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "vecnormalize.pkl").write_bytes(pickle.dumps(np.zeros(9))[:-20])
    with pytest.raises(DamagedError, match=r"vecnormalize\.pkl is damaged"):
        read_model(path, None)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DamagedError, match="cut short"):
        read_model(path, None)


@pytest.mark.parametrize(
    ("last", "raw"),
    [([5, 0.6, 0.8], True), ([1.1, 2, 3], False), ([0.3, -1, 0.5], False)],
    ids=["a_cosine_and_sine", "near_the_original", "far_from_it"],
)
def test_an_off_policy_zip_is_shown_to_be_raw_or_needs_a_choice(tmp_path, last, raw):
    data = {
        name: {":serialized:": base64.b64encode(pickle.dumps(np.float32([row]))).decode()}
        for name, row in (("_last_obs", last), ("_last_original_obs", [1, 2, 3]))
    }
    weights = layers(DQN, outputs=4)
    path = write_model(tmp_path / "m.zip", "dqn", weights, (STATE, CHOICE), **data)
    if not raw:
        with pytest.raises(InputError, match=r"pkl beside it\. If not, .* vecnormalize\.none"):
            load_policy(path)
        (tmp_path / "vecnormalize.none").touch()
    actions = load_policy(path).act(OBSERVATIONS)
    assert actions.tolist() == by_hand(weights, DQN, relu).argmax(1).tolist()


@pytest.mark.parametrize(
    ("name", "env", "least"),
    [
        ("sb3/tqc-Hopper-v3/Hopper-v3.zip", "Hopper-v5", 2000),  # 3,267, deviation 495
        ("d4rl/halfcheetah_medium-v2.hdf5", "HalfCheetah-v5", 4000),  # its own data has 4,775
    ],
)
def test_real_mujoco_policies_run(shared_data, name, env, least):
    pytest.importorskip("mujoco")
    with EnvPool(EnvConfig(id=env)) as pool:
        policy = read_model(shared_data / name, (pool.observation_space, pool.action_space))
        assert np.mean(evaluate(pool, policy, range(2)).returns) > least
    with pytest.raises(InputError, match="does not fit the env"):
        read_model(shared_data / name, (STATE, TORQUE))


def test_a_d4rl_file_may_hold_no_policy(tmp_path):
    with pytest.raises(InputError, match=r"demos\.source"):
        read_model(d4rl(tmp_path / "a.hdf5"), None)
