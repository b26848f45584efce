"""For DAgger: the expert labels the observations of a student's rollouts."""

import numpy as np
import torch

from ..base import seeds
from ..base.alignment import align
from ..base.policy import Policy
from ..base.spaces import Tree, concatenate, take
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.adapter import AlignedPolicy, adapt, schema_of_view, view
from ..rollout.rollouts import roll_out
from .validation import eval_mode


class ExpertLabeler:
    def __init__(self, pool: EnvPool, expert: Policy) -> None:
        self.pool, self.expert = pool, adapt(pool, expert, pool.config.expert_observe)

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree]:
        """So many packed observations that the student met, and the expert's actions for them."""
        pool, keys = self.pool, self.pool.config.student_keys
        alignment = align(schema_of_view(pool, keys), student.schema, ("the env", "the student"))
        to_student = AlignedPolicy(student, alignment).convert
        policy, rows, labels, count = adapt(pool, student, keys), [], [], 0
        # It is called within an update, whose mixed precision would round the expert's actions.
        with eval_mode(student), torch.autocast(student.action_scale.device.type, enabled=False):
            while count < steps:
                starts = generator.integers(seeds.TRAINING.start, seeds.TRAINING.stop, num_envs)
                self.expert.reset(None, starts.tolist())
                for step in roll_out(pool, policy, starts.tolist()):
                    observations = to_student(view(pool, step.observations, keys))
                    rows.append(student.packer.pack(observations))
                    labels.append(self.expert.act(step.observations, step.episodes))
                    self.expert.observe(step.actions, step.result.rewards, step.episodes)
                    count += len(step.episodes)
                    if count >= steps:
                        break
        actions = alignment.actions(take(concatenate(labels), slice(steps)))
        return np.concatenate(rows)[:steps], actions
