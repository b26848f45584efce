"""Recording in several processes gives what one gives."""

import os
from functools import partial
from itertools import chain

import numpy as np
import psutil
import pytest
from switchboard import random_teacher

from demoflow.rl_core.base.spaces import concatenate
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout import workers as crews
from demoflow.rl_core.rollout.demos import Recorder
from demoflow.rl_core.rollout.demos_config import DemosConfig
from demoflow.rl_core.rollout.replaying import Replayer
from demoflow.rl_core.rollout.workers import RolloutWorkers

CONFIG = DemosConfig(steps=400, num_envs=3, mix=[{}, {"noise": 0.5}])


@pytest.fixture
def pool(request):
    kwargs = getattr(request, "param", {})
    before = set(psutil.Process().children())
    with EnvPool(EnvConfig(id="switchboard:Flicker", frame_stack=2, kwargs=kwargs)) as pool:
        yield pool
    assert set(psutil.Process().children()) <= before


def recorder(pool):
    teacher = partial(random_teacher, pool.observation_space, pool.action_space)
    return Recorder(pool, teacher, CONFIG, 0)


def recorded(recorder, processes):
    """The episodes' fields, and how many waves other processes played."""
    with RolloutWorkers(recorder.pool, recorder.player, processes) as workers:
        return [vars(episode) for episode in chain(*recorder.waves(workers))], workers.helped


def test_three_processes_share_the_waves_and_change_nothing(pool):
    (alone, _), (together, helped) = (recorded(recorder(pool), n) for n in (1, 3))
    np.testing.assert_equal(together, alone)
    assert alone[0]["observations"].shape[1:] == (2, 8, 8)
    assert helped > len(alone) / CONFIG.num_envs / 3


def test_a_replay_is_shared_too(pool):
    episodes = list(chain(*recorder(pool).waves()))
    played = {
        "seeds": np.array([episode.seed for episode in episodes]),
        "lengths": np.array([len(episode) for episode in episodes]),
        "returns": np.array([episode.total_reward for episode in episodes]),
        "actions": concatenate([episode.actions for episode in episodes])[:, None],
    }
    again, helped = recorded(Replayer(pool, played, None, 4), 2)
    np.testing.assert_equal([e["observations"] for e in again], [e.observations for e in episodes])
    assert helped == -(-len(episodes) // 4) // 2


@pytest.mark.parametrize(("worth", "cores", "helps"), [(99, 2, False), (0, 1, False), (0, 2, True)])
def test_by_default_spare_cores_join_a_long_recording(pool, monkeypatch, worth, cores, helps):
    monkeypatch.setattr(crews, "WORTH_SECONDS", worth)
    monkeypatch.setattr(crews, "usable_cores", lambda: cores)
    monkeypatch.setattr(crews, "usable_memory", lambda: 2**50)
    assert (recorded(recorder(pool), None)[1] > 0) == helps


@pytest.mark.parametrize("pool", [{"home": os.getpid()}], indirect=True)
def test_what_a_failed_process_had_is_played_again(pool):
    with pytest.warns(UserWarning, match="A recording process failed"):
        together, helped = recorded(recorder(pool), 2)
    np.testing.assert_equal((together, helped), recorded(recorder(pool), 1))


def test_progress_moves_with_every_step_of_a_wave(pool):
    told = []
    waves = recorder(pool).waves(progress=told.append)
    (first,) = next(waves)
    assert told == list(range(1, len(first) + 1))
    wave = next(waves)
    assert len(told) == len(first) + max(map(len, wave)) and told[-1] == sum(map(len, wave))
