import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from small_runs import probe, random_demos

from demoflow.rl_core.base.errors import InputError, StageError
from demoflow.rl_core.base.monitor import Monitor, warnings_to
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.envs import pool as env_pool
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import evaluate

ARM = Dict(arm=Box(-1, 1, (2,)))


def lengths(env):
    with EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        return evaluate(pool, policy, [6, 7, 8]).lengths


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"raises_in": "reset"}, "reset raised RuntimeError('no table')"),
        ({"raises_in": "step"}, "step raised RuntimeError('the arm fell off')"),
        ({"reward": np.nan}, "the reward is nan"),
        ({"reward": -np.inf}, "the reward is -inf"),
        ({"reward": None}, "the reward is None, which is not a finite number"),
        ({"reward": np.ones(2)}, "the reward is array([1., 1.]), which is not a finite"),
        ({"observation": [0, np.nan]}, "the observation holds NaN"),
        ({"observation": [3, np.inf]}, "the observation holds inf, which is outside its space"),
        ({"observation": [0, 0, 0]}, "the observation has shape (3,), but its space has (2,)"),
        ({"observation": None}, "the observation is not numeric"),
        ({"space": Discrete(2), "observation": None}, "the observation is not numeric"),
        ({"space": Discrete(2), "observation": "left"}, "the observation is not numeric"),
        ({"space": Discrete(2), "observation": 2}, "the observation holds 2, which is outside"),
        ({"space": Discrete(2), "observation": 0.5}, "the observation holds 0.5, which is outside"),
        ({"space": Box(-np.inf, np.inf, ()), "observation": np.inf}, "the observation holds inf"),
        ({"space": Box(0, 255, (1,), np.uint8), "observation": [256]}, "the observation holds 256"),
        ({"space": ARM, "observation": {}}, "the observation['arm'] is missing"),
        ({"space": ARM, "observation": {"arm": [np.nan, 0]}}, "the observation['arm'] holds NaN"),
    ],
)
def test_a_fault_is_named_with_its_env_step_and_seed(fault, message):
    step = 0 if fault.get("raises_in") == "reset" else 2
    with pytest.raises(StageError) as raised:
        lengths(probe("Faulty", **fault))
    where = f"Env 'probe_envs:Faulty-v0', at step {step} of the episode with seed 7"
    assert str(raised.value).startswith(f"{where}: {message}")


@pytest.mark.parametrize(
    "quirk", [{"observation": [1.0001, 0]}, {"reward": np.ones(1)}, {"reward": True}]
)
def test_harmless_quirks_pass(quirk):
    assert lengths(probe("Faulty", **quirk)) == [3, 3, 3]


def test_a_float_past_its_bounds_is_kept_and_warned_of_once_in_a_stage():
    monitor, told = Monitor(), []
    monitor.warn = told.append
    with warnings_to(monitor):
        for _ in range(2):
            with EnvPool(probe("Faulty", space=ARM, observation={"arm": [9, 0]})) as pool:
                pool.reset([0], [7])
                seen = [pool.step([0], np.zeros(1, int)).observations for _ in range(3)]
    assert seen[1]["arm"].tolist() == [[9, 0]]
    assert len(told) == 1 and "the observation['arm'] goes past the bounds" in told[0]


def test_an_endless_episode_is_an_error_unless_the_env_has_a_limit(monkeypatch):
    monkeypatch.setattr(env_pool, "LONGEST_UNLIMITED_EPISODE", 20)
    with pytest.raises(StageError, match=r"step 20 .* not ended\. Set env\.max_episode_steps"):
        lengths(probe("Constant"))
    assert lengths(probe("Constant", max_episode_steps=30)) == [30] * 3


def test_stacked_frames_start_as_copies_of_the_first():
    demos = random_demos(EnvConfig(id="probe_envs:Counter-v0", frame_stack=3), 1)
    assert demos.observations[:, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (EnvConfig(id="Cartpole-v1"), "Did you mean 'CartPole-v1'"),
        (EnvConfig(id="CartPole-v1", kwargs={"mass": 2}), "cannot make .* argument 'mass'"),
        (EnvConfig(id="no_such_module:Arm-v0"), "cannot make .*no_such_module"),
    ],
)
def test_an_env_that_cannot_be_made_is_the_users_input(env, message):
    with pytest.raises(InputError, match=message):
        EnvPool(env)
