"""Steps an expert's training envs, starting a new episode wherever one ends."""

import numpy as np

from ..base import seeds
from ..base.errors import InputError
from ..base.expert_config import ExpertConfig
from ..base.spaces import leaf_at
from ..base.state import State, Stateful
from ..data.replay import Ring, Transitions
from ..envs.pool import EnvPool, Step
from ..nets.network_policy import NetworkPolicy

MAX_HISTORY_STEPS = 2_000_000


class Collector(Stateful):
    saved = (
        "generator",
        "seeds",
        "past_steps",
        "past_episodes",
        "returns",
        "lives",
        "observations",
    )

    def __init__(
        self, pool: EnvPool, policy: NetworkPolicy, config: ExpertConfig, seed: int
    ) -> None:
        num_envs = config.num_envs
        self.pool, self.policy, self.config, self.envs = pool, policy, config, range(num_envs)
        self.lives = np.zeros(num_envs, np.int64)  # 0 until an episode's first step tells
        self.generator = np.random.default_rng([seed, seeds.TRAINING.start])
        self.seeds = np.zeros(num_envs, np.int64)
        self.actions: list[list[np.ndarray]] = [[] for _ in self.envs]  # since each env's reset
        # A seed and the actions are enough to replay an episode.
        kept = min(config.max_steps + num_envs, MAX_HISTORY_STEPS)
        self.past_steps, self.past_episodes = Ring(kept), Ring(kept)
        self.returns = np.zeros(num_envs)
        self.observations = np.zeros((num_envs, policy.packer.size), policy.packer.dtype)
        self.lost: list[int] = []  # the envs that a resume could not bring back as they were
        self._restart(list(self.envs))

    def step(self, actions: np.ndarray) -> tuple[Transitions, list[float]]:
        """Also gives the returns of the episodes that ended."""
        result = self.pool.step(self.envs, self.policy.to_env(actions))
        before, after = self.observations, self.policy.packer.pack(result.observations)
        self.observations = after
        self.returns += result.rewards
        for taken, action in zip(self.actions, np.array(actions), strict=True):
            taken.append(action)
        ended = result.ended.nonzero()[0].tolist()
        returns = self.returns[ended].tolist()
        terminated, return_ended = result.terminated, result.ended
        if self.config.return_ends_at != "episode":
            cut = self._return_ends(result)
            terminated, return_ended = terminated | cut, return_ended | cut
        if ended:
            self._note_episodes(ended)
            self._restart(ended)
        rewards = result.rewards.astype(np.float32)
        rewards = np.sign(rewards) if self.config.clip_rewards else rewards
        return Transitions(before, actions, rewards, after, terminated, return_ended), returns

    def history(self) -> dict[str, np.ndarray]:
        """The newest finished episodes' `seeds`, `lengths`, `returns` and flat `actions`."""
        episodes, steps = self.past_episodes, self.past_steps
        if not episodes.added:
            return {}
        rows = np.arange(episodes.added - len(episodes), episodes.added)
        rows = rows[episodes.get("lengths", rows)[::-1].cumsum()[::-1] <= len(steps)]
        history = {name: episodes.get(name, rows) for name in episodes.columns}
        taken = steps.get("actions", np.arange(steps.added - history["lengths"].sum(), steps.added))
        actions, parts = self.policy.to_env(taken), self.policy.action_codec.parts
        columns = [leaf_at(actions, part.path).reshape(len(taken), -1) for part in parts]
        return history | {"actions": np.concatenate(columns, axis=1)}

    def _note_episodes(self, envs: list[int]) -> None:
        lengths = np.array([len(self.actions[env]) for env in envs])
        self.past_episodes.add(seeds=self.seeds[envs], lengths=lengths, returns=self.returns[envs])
        for env in envs:
            self.past_steps.add(actions=np.array(self.actions[env]))

    def _return_ends(self, result: Step) -> np.ndarray:
        """Where the learner is told of an ending although the env goes on."""
        if self.config.return_ends_at == "reward":
            return result.rewards != 0
        if any(info.get("lives") is None for info in result.infos):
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
        return super().state_dict() | {"actions": [np.array(taken) for taken in self.actions]}

    def load_state_dict(self, state: State) -> None:
        """Gymnasium cannot save an env, so each one replays its episode up to here."""
        super().load_state_dict(state)
        self.actions = [list(taken) for taken in state["actions"]]
        self.lost = [env for env in self.envs if not self._replay(env)]
        if self.lost:
            self._restart(self.lost)

    def _replay(self, env: int) -> bool:
        observation = self.pool.reset([env], [int(self.seeds[env])])
        for action in self.actions[env]:
            result = self.pool.step([env], self.policy.to_env(action[None]))
            if result.ended[0]:
                return False
            observation = result.observations
        return np.array_equal(self.policy.packer.pack(observation)[0], self.observations[env])
