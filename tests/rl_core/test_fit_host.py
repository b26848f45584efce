"""`fit` inside a program that has its own ideas of torch."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from demoflow.rl_core import InputError, fit
from demoflow.rl_core.base import seeds
from demoflow.rl_core.envs.pool import EnvPool

SEEN = np.random.default_rng(0).normal(size=(60, 2))
DEMOS = {"observations": SEEN, "actions": SEEN[:, :1], "rewards": SEEN[:, 1]}

RANK = """
import sys, numpy as np, torch
from datetime import timedelta
from torch import distributed
from demoflow.rl_core import fit

rank = int(sys.argv[1])
seen = np.random.default_rng(rank).normal(size=(60, 2))
demos = {"observations": seen, "actions": seen[:, :1]}

def weights():
    return fit("bc", demos, updates=5 + rank, progress=False).state_dict()

alone = weights()
distributed.init_process_group(
    "gloo", f"file://{sys.argv[2]}", timedelta(seconds=120), world_size=2, rank=rank
)
torch.testing.assert_close(weights(), alone, rtol=0, atol=0)
distributed.all_reduce(total := torch.tensor(rank + 1))
assert total == 3
distributed.destroy_process_group()
"""


def test_each_rank_of_the_callers_process_group_trains_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-P", "-c", RANK]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "group"]) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]


@pytest.mark.parametrize("algo", ["bc", "dt"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_and_generators_neither_matter_nor_change(algo, mode):
    def settings():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        others = torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
        draws = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return modes, others, torch.get_num_threads(), draws

    plain = fit(algo, DEMOS, updates=3, progress=False)
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    try:
        with mode():
            before = settings()
            policy = fit(algo, DEMOS, updates=3, progress=False)
            assert settings() == before
        assert policy.act(SEEN).tolist() == plain.act(SEEN).tolist()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(policy.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_an_env_is_enough_for_validation_episodes_to_be_played(monkeypatch):
    played, reset = set(), EnvPool.reset  # not the env's class, which a run may import anew

    def noting(pool, envs, starts):
        played.update(starts)
        return reset(pool, envs, starts)

    monkeypatch.setattr(EnvPool, "reset", noting)
    demos = {"observations": np.zeros((4, 1)), "actions": [0, 1, 0, 1]}
    fit("bc", demos, env="probe_envs:Lottery-v0", updates=1, progress=False)
    assert played >= set(seeds.VALIDATION[:20])


def test_an_env_whose_episodes_depend_on_each_other_is_refused(tmp_path):
    (tmp_path / "tiring.py").write_text(
        "from probe_envs import Constant\n"
        "class Tiring(Constant):\n"
        "    steps = 0\n"
        "    def step(self, action):\n"
        "        self.steps += 1\n"
        "        return super().step(action)[0], 1 / self.steps, True, False, {}\n"
    )
    demos = {"observations": np.ones((4, 1)), "actions": [0, 1, 0, 1]}
    with pytest.raises(InputError, match="carries state"):
        fit("bc", demos, env=f"{tmp_path}/tiring.py:Tiring", progress=False)
