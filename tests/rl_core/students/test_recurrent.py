"""`recurrent = true`: a student that remembers its whole episode."""

from functools import cache

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from small_runs import Checkpoints, mean_return, numbered_demos, small, train_student

from demoflow.artifacts.interop.onnx_export import export_onnx
from demoflow.artifacts.policies.storage import save_policy
from demoflow.artifacts.tracking.packaging import write_model
from demoflow.rl_core import Episode, InputError, TrainingData, fit
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import record
from demoflow.rl_core.rollout.scripted_policy import ScriptedPolicy
from demoflow.rl_core.students.bc import BC
from demoflow.rl_core.usercode.memo import memoized_lookups

LSTM = {"recurrent": True, "lstm_size": 16}
STUDENTS = {
    "discrete": ("bc", False, {}),
    "chunks": ("bc", True, {"horizon": 3, "residual": True, "loss": "mse"}),
    "flow": ("flow-matching", True, {"history": 1, "horizon": 1, "updates": 300}),
    "dagger": ("dagger", False, {"demo_steps": 1, "rounds": 4, "num_envs": 4}),
}


def cue_env(continuous=False):
    return EnvConfig(id="delayed_cue:DelayedCue", kwargs={"continuous": continuous})


@cache
@memoized_lookups()
def demos(continuous):
    with EnvPool(cue_env(continuous)) as pool:
        episodes = record(pool, ScriptedPolicy.of(pool), range(100, 200))
        return EpisodeTable.of(episodes, pool.observation_space, pool.action_space)


def train(name, monitor=None, **changes):
    algo, continuous, settings = STUDENTS[name]
    quick = {"updates": 150, "batch_size": 64, "validation": {"fraction": 0.2, "every": 150}}
    config = small(algo, **quick | settings | changes)
    env = cue_env(continuous)
    with EnvPool(env) as pool:
        expert = ScriptedPolicy.of(pool) if config.needs_expert else None
    return train_student(config, demos(continuous), 0, env, monitor=monitor, expert=expert).policy


@cache
def trained(name):
    return train(name, **LSTM)


def episode(steps, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (steps, 3)).astype(np.float32)


@pytest.mark.parametrize("name", STUDENTS)
def test_it_recalls_a_cue_from_the_first_step(name):
    assert mean_return(cue_env(STUDENTS[name][1]), trained(name)) >= 0.95


def test_the_control_with_a_short_history_guesses():
    assert mean_return(cue_env(), train("discrete", history=4)) < 0.7


def test_each_env_has_its_own_memory_until_it_is_reset():
    policy, first, second = trained("chunks"), episode(6), episode(6, seed=1)
    policy.reset()
    together = []
    for t in range(6):
        if t == 2:
            policy.reset([7])
        together.append(policy.act(np.stack([second[t], first[t]]), [7, 3]))
    np.testing.assert_allclose(together[-1][1], policy.act_after(first)[0], atol=1e-5)
    np.testing.assert_allclose(together[-1][0], policy.act_after(second[2:])[0], atol=1e-5)
    assert abs(policy.act_after(second) - policy.act_after(second[2:])) > 1e-4
    with pytest.raises(InputError, match="names an env twice"):
        policy.act(first[:2], [0, 0])


@pytest.mark.parametrize("name", ["discrete", "dagger"])
def test_it_resumes_exactly(name):
    first = Checkpoints(save_at=7)
    short = {"updates": 12, "validation": {"fraction": 0.2, "every": 4}}
    unbroken = train(name, first, **LSTM, **short)
    resumed = train(name, Checkpoints(state=first.state), **LSTM, **short)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_mlflow_and_onnx_take_the_whole_episode(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = trained("discrete")
    save_policy(policy, tmp_path / "policy", None)
    write_model(tmp_path / "model", tmp_path / "policy", {}, "id")
    model = mlflow.pyfunc.load_model(tmp_path / "model")
    export_onnx(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for cue in (-1, 1):
        seen = np.zeros((9, 3), np.float32)
        seen[0, 0], seen[-1, 1] = cue, 1
        assert model.predict({"observations": seen}).tolist() == [cue]
        assert session.run(None, {"observations": seen})[0].tolist() == [cue]


def test_a_batch_is_whole_episodes_and_held_out_steps_have_no_weight():
    config = small("bc", **LSTM, batch_size=500)
    data = TrainingData(numbered_demos([[0] * 1000]), config, 0)  # of which blocks are held out
    BC(config, data)
    batch, (held_out,) = data.batch(0), data.held_out_batches()
    assert batch["observations"].ravel().tolist() == batch["positions"].tolist() == [*range(1000)]
    assert batch["weights"].ravel().nonzero().ravel().tolist() == data.training_steps.tolist()
    assert held_out["weights"].ravel().nonzero().ravel().tolist() == data.held_out_steps.tolist()
    assert 0 < len(data.held_out_steps) < 500


def test_a_long_episode_is_cut_so_that_batches_stay_small():
    config = small("bc", **LSTM, validation={"fraction": 0})
    data = TrainingData(numbered_demos([[0] * 2400]), config, 0)
    BC(config, data)
    batches = list(data.batches(range(3)))
    assert [batch["positions"].tolist() for batch in batches] == [[*range(800)]] * 3
    assert sorted(int(batch["observations"][0]) for batch in batches) == [0, 800, 1600]


def test_ranks_share_a_batchs_episodes_and_add_up_to_its_loss():
    config = small("bc", **LSTM, batch_size=64, horizon=2)
    data = TrainingData(numbered_demos([[0] * n for n in (3, 70, 9, 20, 5, 2)]), config, 0)
    learner = BC(config, data)
    whole, *ranks = (
        learner.losses(data.batch(0, rows))["loss"].item()
        for rows in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    assert sum(ranks) == pytest.approx(whole)


def test_it_goes_on_as_an_init_for_those_that_train_on_episodes():
    logs = [Episode(episode(9), np.zeros(8, int), np.zeros(8), "terminated")] * 2
    spaces = {"observation_space": Box(-1, 1, (3,)), "action_space": Discrete(3, start=-1)}
    policy = fit("bc", logs, init=trained("discrete"), updates=1, lr=1e-9, progress=False, **spaces)
    assert mean_return(cue_env(), policy) >= 0.95
    with pytest.raises(InputError, match="sees or predicts several steps"):
        fit("iql", logs, init=policy, progress=False, **spaces)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "iql"}, "recurrent is for bc, dagger and flow-matching"),
        ({"algo": "distill"}, "use bc with labels = 'probabilities'"),
        ({"algo": "dt"}, "as a dt from its `context`"),
        ({"algo": "bc", "history": 2}, "leave out history"),
    ],
)
def test_what_cannot_be_recurrent_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        fit(episodes=[], recurrent=True, **settings)
