"""An expert that watches a student play, and says what it would have done."""

import numpy as np
import torch

from ..base import seeds
from ..base.policy import Policy
from ..base.spaces import Tree, concatenate, take
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.adapter import adapt, view
from ..rollout.rollouts import play
from .validation import eval_mode


class ExpertLabeler:
    def __init__(self, pool: EnvPool, expert: Policy) -> None:
        self.pool, self.expert = pool, adapt(pool, expert, pool.config.expert_observe)

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree]:
        """So many packed observations that the student met, and the expert's actions for them."""
        pool, keys = self.pool, self.pool.config.student_keys
        player = adapt(pool, student, keys)
        rows, labels, count = [], [], 0
        # It is called within an update, whose mixed precision would round the expert's actions.
        with eval_mode(student), torch.autocast(student.action_scale.device.type, enabled=False):
            while count < steps:
                starts = generator.integers(seeds.TRAINING.start, seeds.TRAINING.stop, num_envs)
                self.expert.reset(None, starts.tolist())
                for step in play(pool, player, starts.tolist()):
                    rows.append(student.packer.pack(view(pool, step.observations, keys)))
                    labels.append(self.expert.act(step.observations, step.episodes))
                    self.expert.observe(step.actions, step.result.rewards, step.episodes)
                    if (count := count + len(step.episodes)) >= steps:
                        break
        return np.concatenate(rows)[:steps], take(concatenate(labels), slice(steps))
