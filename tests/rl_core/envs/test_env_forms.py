"""The forms that an env can take: native arrays, subprocesses, wrappers and views."""

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from small_runs import probe, random_demos

from demoflow.rl_core import InputError, StageError
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import Recorder
from demoflow.rl_core.rollout.demos_config import DemosConfig
from demoflow.rl_core.rollout.rollouts import evaluate


def same_demos(first, second, episodes):
    np.testing.assert_equal(*(vars(random_demos(env, episodes)) for env in (first, second)))


@pytest.mark.parametrize(
    "settings",
    [
        {"id": "CartPole-v1"},
        {"id": "CartPole-v1", "max_episode_steps": 15},
        {"id": "BitFlip", "kwargs": {"n_bits": 4}},
    ],
)
def test_a_native_form_gives_exactly_what_the_env_gives(settings):
    native, plain = EnvConfig(**settings), EnvConfig(**settings, wrappers="OrderEnforcing")
    assert EnvPool(native)._native and not EnvPool(plain)._native
    same_demos(native, plain, 300)


def test_subprocesses_change_nothing_and_end_with_the_pool():
    before, env = set(psutil.Process().children()), probe("Cue", continuous=True)
    same_demos(env, env.model_copy(update={"subprocesses": 2}), 5)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('arm')", r"step raised KeyError\('arm'\) \(arm.py, line 7\)"),
        ("os.abort()", "its process ended with SIGABRT"),
    ],
)
def test_a_fault_in_a_subprocess_names_the_env_and_the_step(tmp_path, fault, message):
    (tmp_path / "arm.py").write_text(
        "import os\nfrom demoflow.rl_core import BitFlip\n"
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"class Arm(BitFlip):\n  def step(self, action):\n    if self.steps == 2:\n      {fault}\n"
        "    return super().step(action)\n"
    )
    with EnvPool(EnvConfig(id="arm.py:Arm", subprocesses=1).within(tmp_path)) as pool:
        policy = RandomPolicy(pool.observation_space, pool.action_space)
        with pytest.raises(StageError, match=f"Env 'arm.py:Arm', at step 3 .*: {message}"):
            evaluate(pool, policy, [0])


def test_wrappers_apply_in_order():
    clip = {"id": "ClipReward", "kwargs": {"max_reward": 2}}
    env = EnvConfig(id="probe_envs:Counter-v0", wrappers=[clip, "FlattenObservation"])
    assert random_demos(env, 1).rewards.tolist() == [1, 2, 2]
    with pytest.raises(InputError, match="Did you mean 'ClipReward'"):
        EnvPool(EnvConfig(id="CartPole-v1", wrappers="ClipRewards"))


def test_the_expert_sees_its_own_view_and_the_demos_never_hold_it():
    space = Dict(secret=Discrete(2), seen=Box(-1, 1, (2,)), unused=Discrete(9))
    env = probe("AnySpaces", observation_space=space).model_copy(
        update={"observe": ("seen",), "expert_observe": ("secret",)}
    )
    assert EnvPool(env.for_expert()).observation_space == space["secret"]
    assert EnvPool(env.for_student()).observation_space == space["seen"]

    teacher = RandomPolicy(space["secret"], Discrete(2))
    teacher.act = lambda secrets, envs: secrets
    with EnvPool(env) as pool:
        ((episode,),) = Recorder(pool, lambda level: teacher, DemosConfig(steps=3), 0).batches()
    space.seed(episode.seed)
    shown = [space.sample() for _ in range(4)][::-1]
    np.testing.assert_equal(episode.observations, [seen["seen"] for seen in shown])
    assert episode.actions.tolist() == [seen["secret"] for seen in shown[:3]]
    with pytest.raises(InputError, match="Did you mean 'seen'"):
        EnvPool(env.model_copy(update={"observe": ("sen",)}))
