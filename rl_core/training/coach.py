"""An expert that watches a student play, and says what it would have done."""

import numpy as np
import torch

from ..base import seeds
from ..base.policy import Policy
from ..base.spaces import Tree, concatenate, take
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..play.rollouts import play
from ..play.views import expert_in, student_in, student_view
from .validation import eval_mode


class Coach:
    def __init__(self, pool: EnvPool, expert: Policy) -> None:
        self.pool, self.expert = pool, expert_in(pool, expert)

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree]:
        """So many packed observations that the student met, and the expert's actions for them."""
        pool, player = self.pool, student_in(self.pool, student)
        rows, labels, count = [], [], 0
        # It is called within an update, whose mixed precision would round the expert's actions.
        with eval_mode(student), torch.autocast(student.action_scale.device.type, enabled=False):
            while count < steps:
                starts = generator.integers(seeds.TRAINING.start, seeds.TRAINING.stop, num_envs)
                self.expert.reset(None, starts.tolist())
                for moment in play(pool, player, starts.tolist()):
                    rows.append(student.packer.pack(student_view(pool, moment.observations)))
                    labels.append(self.expert.act(moment.observations, moment.episodes))
                    self.expert.observe(moment.actions, moment.result.rewards, moment.episodes)
                    if (count := count + len(moment.episodes)) >= steps:
                        break
        return np.concatenate(rows)[:steps], take(concatenate(labels), slice(steps))
