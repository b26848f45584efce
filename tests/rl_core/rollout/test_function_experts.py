"""A user's expert has a memory and random draws of its own in each episode."""

import gc

import numpy as np
import pytest
from small_runs import probe

from demoflow.rl_core import StageError
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout import expert_copies
from demoflow.rl_core.rollout.function_policy import FunctionPolicy
from demoflow.rl_core.rollout.rollouts import evaluate

# Each answers 1 at an episode's third step alone, for which Tally's reward is 1.
COUNTERS = {
    "global": "n = 0\ndef act(o):\n  global n\n  n += 1\n  return n == 3",
    "closure": "def make():\n  n = 0\n  def act(o):\n    nonlocal n\n    n += 1\n"
    "    return n == 3\n  return act\nact = make()",
    "default": "def act(o, seen=[]):\n  seen.append(o)\n  return len(seen) == 3",
    "array": "import numpy\nn = numpy.zeros(1)\ndef act(o):\n  n[0] += 1\n  return n[0] == 3",
    "compiled object": "import io\nlog = io.StringIO()\n"
    "def act(o):\n  log.write('x')\n  return log.tell() == 3",
    "tensor": "import torch\nn = torch.zeros(1)\ndef act(o):\n  return n.add_(1).item() == 3",
    "iterator": "import itertools\nn = itertools.count(1)\ndef act(o):\n  return next(n) == 3",
    "helper": "from notes import seen\ndef act(o):\n  seen.append(o)\n  return len(seen) == 3",
    "late import": "def act(o):\n  from notes import seen\n"
    "  seen.append(o)\n  return len(seen) == 3",
    "object": "class A:\n  n = 0\n  def __call__(self, o):\n    self.n += 1\n"
    "    return self.n == 3\nact = A()",
    "method": "class A:\n  def reset(self):\n    self.n = 0\n"
    "  def act(self, o):\n    self.n += 1\n    return self.n == 3\nact = A().act",
    "class": "class act:\n  def reset(self):\n    self.n = 0\n"
    "  def act(self, o):\n    self.n += 1\n    return self.n == 3",
    "class attribute": "class act:\n  seen = []\n"
    "  def __call__(self, o):\n    self.seen.append(o)\n    return len(self.seen) == 3",
}
DRAWS = {
    "numpy": "import numpy as np\nact = lambda o: np.random.randint(2)",
    "random": "from random import choice\nact = lambda o: choice([0, 1])",
    "torch": "import torch\nact = lambda o: torch.randint(2, ()).item()",
    "its own": "import numpy as np\ng = np.random.default_rng(0)\nact = lambda o: g.integers(2)",
    "a space's": "import gymnasium\ns = gymnasium.spaces.Discrete(2)\nact = lambda o: s.sample()",
    "an instance's": "import random\nclass act:\n  def __init__(self):\n"
    "    self.rng = random.Random()\n  def act(self, o):\n    return self.rng.randrange(2)",
}


@pytest.fixture
def expert(tmp_path):
    def load(pool, source):
        (tmp_path / "notes.py").write_text("seen = []")
        (tmp_path / "mine.py").write_text(source)
        return FunctionPolicy(pool.observation_space, pool.action_space, f"{tmp_path}/mine.py:act")

    return load


@pytest.mark.parametrize("form", COUNTERS)
def test_each_episode_has_a_memory_of_its_own(expert, form):
    with EnvPool(probe("Tally")) as pool:
        for num_envs in (2, 1):  # the second is loaded after the first has played
            policy = expert(pool, COUNTERS[form])
            assert evaluate(pool, policy, range(5), num_envs).returns == [1] * 5


def test_a_controller_that_keeps_its_last_observation_balances_the_pole(expert):
    source = (
        "last = None\ndef act(now):\n  global last\n"
        "  speed, last = (now - (now if last is None else last)) / 0.02, now\n"
        "  return int(0.1 * now[0] + 0.5 * speed[0] + 10 * now[2] + 2 * speed[2] > 0)"
    )
    with EnvPool(EnvConfig(id="CartPole-v1")) as pool:
        assert evaluate(pool, expert(pool, source), range(6), 4).returns == [500] * 6


def test_a_stateless_expert_is_loaded_once(expert, capsys):
    with EnvPool(probe("Tally")) as pool:
        source = "print('loading')\nact = lambda o: 1\nact.stateless = True"
        evaluate(pool, expert(pool, source), range(5), 2)
    assert capsys.readouterr().out == "loading\n"


def test_copies_that_would_fill_the_memory_are_refused(expert, monkeypatch, request):
    gc.freeze()  # as a worker does, or a collection searches all that the tests have imported
    request.addfinalizer(gc.unfreeze)
    monkeypatch.setattr(expert_copies, "SLOW_LOAD_SECONDS", -1)
    monkeypatch.setattr(expert_copies, "usable_memory", lambda: 1000)
    with EnvPool(probe("Tally")) as pool, pytest.raises(StageError, match=r"act\.stateless = True"):
        evaluate(pool, expert(pool, "act = lambda o: 1"), [0])


@pytest.mark.parametrize("form", DRAWS)
def test_random_draws_depend_on_the_episodes_seed_alone(expert, form):
    with EnvPool(probe("Tally")) as pool:
        together = evaluate(pool, expert(pool, DRAWS[form]), range(12), 5).returns
        np.random.rand()
        later = evaluate(pool, expert(pool, DRAWS[form]), range(6, 12), 1).returns
    assert later == together[6:] and len(set(together)) > 2
