"""Steps an expert's training envs, starting a new episode wherever one ends."""

from typing import Any

import numpy as np

from ..base import seeds
from ..base.errors import InputError
from ..base.expert_config import ExpertConfig
from ..base.state import State
from ..data.replay import Transitions
from ..envs.pool import EnvPool, Step
from ..nets.network_policy import NetworkPolicy


class Collector:
    def __init__(
        self, pool: EnvPool, policy: NetworkPolicy, config: ExpertConfig, seed: int
    ) -> None:
        num_envs = config.num_envs
        self.pool, self.policy, self.config, self.envs = pool, policy, config, range(num_envs)
        self.lives = np.zeros(num_envs, np.int64)  # 0 until an episode's first step tells
        self.generator = np.random.default_rng([seed, seeds.TRAINING.start])
        self.seeds = np.zeros(num_envs, np.int64)
        self.actions: list[list[Any]] = [[] for _ in self.envs]  # since each env's reset
        self.returns = np.zeros(num_envs)
        self.observations = np.zeros((num_envs, policy.packer.size), policy.packer.dtype)
        self.exact = True  # false if a restored env did not come back as it was
        self._restart(list(self.envs))

    def step(self, actions: np.ndarray) -> tuple[Transitions, list[float]]:
        """Also gives the returns of the episodes that ended."""
        played = self.policy.to_env(actions)
        result = self.pool.step(self.envs, played)
        before, after = self.observations, self.policy.packer.pack(result.observations)
        self.observations = after
        self.returns += result.rewards
        for history, action in zip(self.actions, played.tolist(), strict=True):
            history.append(action)
        ended = result.ended.nonzero()[0].tolist()
        returns = [float(self.returns[env]) for env in ended]
        cut = self._return_ends(result)
        if ended:
            self._restart(ended)
        rewards = result.rewards.astype(np.float32)
        rewards = np.sign(rewards) if self.config.clip_rewards else rewards
        endings = result.terminated, result.ended
        endings = endings if cut is False else (endings[0] | cut, endings[1] | cut)
        return Transitions(before, actions, rewards, after, *endings), returns

    def _return_ends(self, result: Step) -> np.ndarray | bool:
        """Where the learner is told of an ending although the env plays on."""
        if self.config.return_ends_at != "life":
            return self.config.return_ends_at == "reward" and result.rewards != 0
        if any("lives" not in info for info in result.infos):
            raise InputError("expert.return_ends_at: 'life' needs an env with 'lives' in its info.")
        before, self.lives = self.lives, np.array([info["lives"] for info in result.infos])
        return self.lives < before

    def _restart(self, envs: list[int]) -> None:
        self.seeds[envs] = self.generator.integers(
            seeds.TRAINING.start, seeds.TRAINING.stop, len(envs)
        )
        self.observations = self.observations.copy()  # the last transition still holds the old
        first = self.pool.reset(envs, self.seeds[envs].tolist())
        self.observations[envs] = self.policy.packer.pack(first)
        self.returns[envs] = self.lives[envs] = 0
        for env in envs:
            self.actions[env] = []

    def state_dict(self) -> State:
        return {
            "generator": self.generator.bit_generator.state,
            "seeds": self.seeds,
            "actions": [np.array(history) for history in self.actions],
            "returns": self.returns,
            "lives": self.lives,
            "observations": self.observations,
        }

    def load_state_dict(self, state: State) -> None:
        """Gymnasium cannot save an env, so each one plays its episode again up to here."""
        self.generator.bit_generator.state = state["generator"]
        self.seeds, self.returns = state["seeds"].copy(), state["returns"].copy()
        self.observations, self.lives = state["observations"].copy(), state["lives"].copy()
        self.actions = [history.tolist() for history in state["actions"]]
        lost = [env for env in self.envs if not self._replay(env)]
        if lost:
            self.exact = False
            self._restart(lost)

    def _replay(self, env: int) -> bool:
        observation = self.pool.reset([env], [int(self.seeds[env])])
        for action in self.actions[env]:
            result = self.pool.step([env], np.array([action], self.pool.action_space.dtype))
            if result.ended[0]:
                return False
            observation = result.observations
        return np.array_equal(self.policy.packer.pack(observation)[0], self.observations[env])
