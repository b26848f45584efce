"""Small envs with known answers. Name one as "probe_envs:Cue-v0"."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Cue(gym.Env):
    """Shows one of two cues, and pays for the answer one step later. The best return is 1.

    The right answer is the cue, or with `continuous`, 3 or 5 in [2, 6]. `swapped` exchanges them.
    """

    observation_space = Box(-1, 1, (3,))  # the cue, the second step's flag, the reward to come

    def __init__(self, continuous=False, swapped=False):
        self.action_space = Box(2, 6, (1,)) if continuous else Discrete(2)
        self.continuous, self.swapped = continuous, swapped

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.owed = int(self.np_random.integers(2)), None
        return np.array([2 * self.cue - 1, 0, 0], np.float32), {}

    def step(self, action):
        if self.owed is not None:
            return np.zeros(3, np.float32), self.owed, True, False, {"is_success": self.owed > 0.8}
        right = self.cue ^ self.swapped
        miss = abs(action[0] - (3 + 2 * right)) / 2 if self.continuous else action != right
        self.owed = 1 - float(miss)
        return np.array([0, 1, self.owed], np.float32), 0.0, False, False, {}


class Constant(gym.Env):
    """Pays the same at each step, and never ends unless it `terminates`."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, continuous=False, terminates=False, pay=1.0):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.terminates, self.pay = terminates, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.pay, self.terminates, False, {}


class Drift(gym.Env):
    """Shows how many steps it has taken."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), 0.0, False, False, {}


class Counter(gym.Env):
    """Observes the step's number and pays the next, for `lengths[seed % len(lengths)]` steps."""

    observation_space = Box(0, 1000, (1,))

    def __init__(self, lengths=(3, 5), continuous=False):
        self.action_space = Box(-2, 2, (2,)) if continuous else Discrete(3, start=1)
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.lengths[(seed or 0) % len(self.lengths)]
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1  # in place, as envs that reuse a buffer do
        return self.count, float(self.count[0]), self.count[0] == self.length, False, {}


class Tally(gym.Env):
    """Pays each of four actions, 0 or 1, and shows nothing."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == 4, False, {}


class Lottery(gym.Env):
    """One step that pays `payouts[action][seed % len(payouts[action])]`, and reports the action."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, payouts=((0,), (1,))):
        self.action_space, self.payouts = Discrete(len(payouts)), payouts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ticket = seed or 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        payouts = self.payouts[action]
        reward = payouts[self.ticket % len(payouts)]
        return np.zeros(1, np.float32), reward, True, False, {"action": int(action)}


class AnySpaces(gym.Env):
    """Three random observations from any space. Raises on an action that its space lacks."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = (
            Box(-1, 1, (2,)) if observation_space is None else observation_space
        )
        self.action_space = Discrete(2) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.future = [self.observation_space.sample() for _ in range(4)]
        return self.future.pop(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        observation = self.future.pop()
        return observation, float(self.np_random.random()), not self.future, False, {}


class Faulty(gym.Env):
    """With seed 7, its second step gives this `observation` or `reward`, or raises."""

    action_space = Discrete(2)

    def __init__(self, space=None, raises_in=None, **fault):
        self.observation_space = Box(-1, 1, (2,)) if space is None else space
        self.raises_in, self.fault = raises_in, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.chosen, self.steps = seed == 7, 0
        if self.chosen and self.raises_in == "reset":
            raise RuntimeError("no table")
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        due = self.chosen and self.steps == 2
        if due and self.raises_in == "step":
            raise RuntimeError("the arm fell off")
        fault = self.fault if due else {}
        observation = fault.get("observation", self.observation_space.sample())
        return observation, fault.get("reward", 0.0), self.steps == 3, False, {}


class Unseeded(Constant):
    """Ignores its seed: no two resets in a process look alike."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        Unseeded.resets += 1
        self.observation = np.array([1 / Unseeded.resets], np.float32)
        return self.observation, {}

    def step(self, action):
        return self.observation, 1.0, False, False, {}


class Reporting(Tally):
    """Pays 1, 3 and 2. The last info is `infos[seed]`, with an entry that cannot be pickled."""

    def __init__(self, infos):
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        self.info = self.infos[seed] | {"opaque": lambda: None}
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        ended = self.steps == 3
        reward = [1, 3, 2][self.steps - 1]
        return np.zeros(1, np.float32), reward, ended, False, self.info if ended else {}


class Doors(gym.Env):
    """Three steps. Each shows which of four doors is open, and pays 1 for it or 5 for any other.

    The mask allows that door and the next, which pays 0. `place` says how the mask is given.
    """

    action_space = Discrete(4, start=1)

    def __init__(self, place="info", mask=None):
        parts = {"door": Discrete(4), "secret": Box(-1, 1, (1,))}
        self.place, self.fixed = place, mask
        self.observation_space = {
            "observation": Dict(parts | {"action_mask": Box(0, 1, (4,), bool)}),
            "dict": Dict(parts),
        }.get(place, Discrete(4))
        if place == "method":
            self.action_masks = self.mask

    def mask(self):
        opened = np.isin(range(4), [self.door, (self.door + 1) % 4]) & (self.steps < 3)
        return opened if self.fixed is None else self.fixed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        reward = [1.0, 0.0, 5.0, 5.0][(action - 1 - self.door) % 4]
        self.steps += 1
        observation, info = self.look()
        return observation, reward, self.steps == 3, False, info

    def look(self):
        self.door = int(self.np_random.integers(4))
        parts = {"door": self.door, "secret": np.zeros(1, np.float32), "action_mask": self.mask()}
        space = self.observation_space
        observation = {key: parts[key] for key in space} if isinstance(space, Dict) else self.door
        return observation, {"action_mask": self.mask()} if self.place in ("info", "dict") else {}


class Panel(gym.Env):
    """Four steps with a mixed Dict action. Each part that matches the cue pays 1, so 16 is best.

    The mask is in Gymnasium's form. It forbids the lever's last option, which raises.
    """

    observation_space = Box(-1, 1, (1,))
    action_space = Dict(
        dial=Box(-2, 2, (1,)),
        lever=Discrete(3, start=1),
        pad=MultiDiscrete([2, 3]),
        switch=MultiBinary(1),
    )
    info = {  # noqa: RUF012
        "action_mask": {
            "dial": None,
            "lever": np.array([1, 1, 0], np.int8),
            "pad": (np.ones(2, np.int8), np.ones(3, np.int8)),
            "switch": np.ones(2, np.int8),
        }
    }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), self.info

    def step(self, action):
        if not self.action_space.contains(action) or action["lever"] == 3:
            raise ValueError(f"{action!r} is not allowed")
        best = panel_expert(self.cue)
        reward = sum(np.allclose(action[key], best[key], atol=0.5) for key in best)
        self.steps += 1
        return self.look(), reward, self.steps == 4, False, self.info

    def look(self):
        self.cue = self.np_random.choice([-1, 1], 1).astype(np.float32)
        return self.cue


class Arm(gym.Env):
    """Three steps. Each pays 1 for turning towards the sign of the joint `pan`.

    `joints` and `actions` give their order, and `allowed` is the action mask.
    """

    observation_space = Dict(joints=Box(-1, 1, (2,)), load=Box(0, 1, (1,)))
    action_space = Discrete(3)

    def __init__(
        self, joints=("pan", "lift"), actions=("left", "right", "rest"), allowed=None, rate=10
    ):
        self.joints, self.actions = list(joints), list(actions)
        self.mask = np.isin(actions, allowed or actions)
        declared = {"names": {"joints": joints}, "categories": {"action": actions}}
        self.metadata = {"schema": declared | {"rate": rate, "robot": "arm"}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.total = 0
        return self.look(), {"action_mask": self.mask}

    def step(self, action):
        reward = self.actions[action] == ("right" if self.pan > 0 else "left")
        self.steps, self.total = self.steps + 1, self.total + reward
        info = {"action_mask": self.mask, "is_success": self.total == 3}
        return self.look(), float(reward), self.steps == 3, False, info

    def look(self):
        self.pan, other = self.np_random.choice([-1, 1], 2)
        joints = [self.pan if name == "pan" else other for name in self.joints]
        return {"joints": np.array(joints, np.float32), "load": np.zeros(1, np.float32)}


def panel_expert(cue):
    on = int(cue[0] > 0)
    return {"dial": cue, "lever": 1 + on, "pad": [on, 2 * on], "switch": [on]}


for env in (
    Arm,
    Reporting,
    Doors,
    Panel,
    Cue,
    Constant,
    Drift,
    Counter,
    Tally,
    Lottery,
    AnySpaces,
    Faulty,
    Unseeded,
):
    gym.register(f"{env.__name__}-v0", entry_point=env)
