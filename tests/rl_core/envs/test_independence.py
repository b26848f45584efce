"""No episode depends on what runs before or beside it, and no env hangs in silence."""

import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
from small_runs import random_demos

from demoflow.rl_core import InputError, StageError
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.envs import independence
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.independence import check_independence, is_independent
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import evaluate

WALK = """\
import random, time
import gymnasium as gym, numpy as np

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)
    common, ends = [0], 0

    def __init__(self):
        self.scale = 1
        {init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        {reset}
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        self.steps += 1
        self.ends += self.steps == 4
        reward = self.np_random.random()
        {step}
        return np.zeros(1, np.float32), self.scale * reward, self.steps == 4, False, {{}}

class Tiring(gym.RewardWrapper):
    paid = 0

    def reward(self, reward):
        self.paid += 1
        return reward / self.paid
"""


@pytest.fixture
def walk(tmp_path):
    def make(init="", reset="", step="", **settings):
        (tmp_path / "walk.py").write_text(WALK.format(init=init, reset=reset, step=step))
        return EnvConfig(id="walk.py:Walk", **settings).within(tmp_path)

    return make


@pytest.mark.parametrize(
    ("parts", "independent"),
    [
        ({}, True),
        ({"step": "self.common[0] += 1"}, True),  # it counts, to no effect
        ({"reset": "np.random.seed(seed)", "step": "reward = np.random.rand()"}, True),
        ({"step": "reward = random.random()"}, True),  # each episode has its own state
        ({"reset": "self.scale = 1 + (self.ends > 5)"}, False),
        ({"reset": "self.common[0] = seed", "step": "reward = self.common[0] % 7"}, False),
        ({"init": "self.common[0] += 1; self.scale = self.common[0]"}, False),
    ],
)
def test_what_an_episode_depends_on_is_found_by_rollouts(walk, monkeypatch, parts, independent):
    monkeypatch.setattr(independence, "SECONDS", 10)
    assert is_independent(walk(**parts)) == independent


def test_an_env_that_ignores_its_seed_is_warned_of(walk):
    with pytest.warns(UserWarning, match="Walk' does not repeat an episode from its seed"):
        check_independence(walk(reset="self.scale = np.random.default_rng().random()"))


def test_the_wrapper_that_carries_state_is_named_and_can_be_allowed(walk):
    env = walk(wrappers=["walk.py:Tiring", "OrderEnforcing"])
    with pytest.raises(InputError, match=r"wrappers walk.py:Tiring, .* one episode to the next"):
        check_independence(env)
    with pytest.warns(UserWarning, match="may depend on the order of episodes"):
        check_independence(env.model_copy(update={"allow_dependence": True}))


def test_a_wrapper_is_refused_around_a_simulator_too(walk):
    env = walk(wrappers="walk.py:Tiring").model_copy(update={"id": "Pendulum-v1"})
    with pytest.raises(InputError, match="one episode to the next"):
        check_independence(env)


@pytest.mark.parametrize(
    ("wrapper", "way_on"),
    [("NormalizeObservation", "normalize"), ("NormalizeReward", "own rewards")],
)
def test_running_statistics_are_refused(wrapper, way_on):
    with pytest.raises(InputError, match=f"{wrapper} keeps statistics .*{way_on}"):
        check_independence(EnvConfig(id="Pendulum-v1", wrappers=wrapper))


@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("gymnasium", {"id": "Taxi-v4", "action_mask": True}),
        ("ale_py", {"id": "ALE/Pong-v5"}),
        ("Box2D", {"id": "LunarLander-v3"}),
        ("mujoco", {"id": "Hopper-v5"}),
        ("gymnasium_robotics", {"id": "FetchReach-v4"}),
        ("minigrid", {"id": "MiniGrid-DoorKey-5x5-v0", "observe": "image"}),
        ("highway_env", {"id": "parking-v0"}),
    ],
)
def test_the_simulators_in_common_use_raise_no_alarm(library, settings):
    pytest.importorskip(library)
    with warnings.catch_warnings(action="ignore"):  # of bounds
        assert is_independent(EnvConfig(**settings))


def test_draws_from_global_generators_belong_to_the_episode(walk):
    env = walk(
        init="self.scale = np.random.rand()", step="reward = np.random.randn() + random.random()"
    )
    np.random.seed(1)
    before = random.getstate()
    with EnvPool(env) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        alone, together = (evaluate(pool, policy, range(6), n).returns for n in (1, 4))
    assert alone == together and len(set(alone)) == 6
    assert (np.random.rand(), random.getstate()) == (np.random.RandomState(1).rand(), before)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"step": "while self.steps == 2: pass"},
            r"step 2 .* step gave no answer for 0.3 s \(walk",
        ),
        ({"reset": "time.sleep(99)"}, "step 0 .* reset gave no answer"),
        ({"init": "time.sleep(99)"}, "cannot make 'walk.py:Walk': it gave no answer"),
    ],
)
def test_an_env_that_hangs_is_stopped_at_its_line(walk, parts, message):
    with pytest.raises((StageError, InputError), match=f"{message}.*raise env.timeout_seconds"):
        random_demos(walk(**parts, timeout_seconds=0.3), 1)


def test_the_time_limit_is_for_each_env_and_not_for_all(walk):
    env = walk(reset="time.sleep(0.1)", timeout_seconds=1)
    assert len(random_demos(env, 15).endings) == 15


def test_a_part_that_no_network_reads_gets_the_setting_that_leaves_it_out():
    space = gym.spaces.Dict(
        x=gym.spaces.Discrete(2), log=gym.spaces.Sequence(gym.spaces.Discrete(2))
    )
    env = EnvConfig(id="probe_envs:AnySpaces", kwargs={"observation_space": space})
    with pytest.raises(InputError, match=r"'log' is a Sequence.*env\.observe\. It has: .*x"):
        EnvPool(env)
