"""For DAgger: the expert labels the observations of a student's rollouts."""

from collections.abc import Sequence

import numpy as np
import torch

from ..base import seeds
from ..base.alignment import align
from ..base.policy import Envs, Policy, Tasks
from ..base.spaces import Tree, concatenate, take
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.adapter import AlignedPolicy, PolicyWrapper, schema_of_view, view
from ..rollout.instructing import instructed
from ..rollout.rollouts import roll_out
from ..rollout.tasks import instruction_for
from .validation import eval_mode


class WatchedPolicy(PolicyWrapper):
    """The student acts, and the expert is asked too: before the step, as it may read the env."""

    def __init__(self, student: Policy, expert: Policy, pool: EnvPool) -> None:
        super().__init__(student, pool.schema)
        self.expert, self.labels = expert, list[Tree]()

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self.expert.reset(envs, seeds)
        super().reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        self.labels.append(self.expert.act(observations, envs))
        return super().act(observations, envs, tasks)

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        self.expert.observe(actions, rewards, envs)
        super().observe(actions, rewards, envs)


class ExpertLabeler:
    def __init__(self, pool: EnvPool, expert: Policy, instructions: Sequence[str] = ()) -> None:
        self.pool, self.instructions = pool, instructions
        self.expert = instructed(pool, expert, instructions, pool.config.expert_observe)

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree, np.ndarray]:
        """So many packed observations that the student met, and the expert's actions for them.

        They are in the order of time. The third array numbers the episode of each.
        """
        pool, keys = self.pool, self.pool.config.student_keys
        alignment = align(schema_of_view(pool, keys), student.schema, ("the env", "the student"))
        to_student = AlignedPolicy(student, alignment).convert
        policy = WatchedPolicy(
            instructed(pool, student, self.instructions, keys), self.expert, pool
        )
        rows, episodes = [], []
        # It is called within an update, whose mixed precision would round the expert's actions.
        with eval_mode(student), torch.autocast(student.action_scale.device.type, enabled=False):
            while (first := len(episodes)) < steps:
                starts = generator.integers(seeds.TRAINING.start, seeds.TRAINING.stop, num_envs)
                for step in roll_out(pool, policy, starts.tolist()):
                    observations = to_student(view(pool, step.observations, keys))
                    rows.append(student.pack(observations, self._tasks(starts[step.episodes])))
                    episodes += [first + i for i in step.episodes]
                    if len(episodes) >= steps:
                        break
        actions = alignment.actions(take(concatenate(policy.labels), slice(steps)))
        return np.concatenate(rows)[:steps], actions, np.array(episodes[:steps])

    def _tasks(self, reset_seeds: np.ndarray) -> Tasks:
        told = [instruction_for(int(seed), self.instructions) for seed in reset_seeds]
        return [sentence for sentence in told if sentence is not None] or None
