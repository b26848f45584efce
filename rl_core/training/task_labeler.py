"""For DAgger with tasks: each task's expert labels an equal share of a round."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..base.policy import Policy
from ..base.spaces import Tree, concatenate
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..rollout.tasks import Task
from .expert_labeler import ExpertLabeler


class TaskLabeler:
    def __init__(self, tasks: Sequence[Task], experts: Mapping[str, Policy]) -> None:
        self.tasks, self.experts = tasks, experts

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree, np.ndarray]:
        """As `ExpertLabeler.correct`, task by task."""
        count, parts, first = len(self.tasks), [], 0
        shares = steps // count + (generator.permutation(count) < steps % count)
        for task, share in zip(self.tasks, shares.tolist(), strict=True):
            if share == 0:
                continue
            with EnvPool(task.env) as pool:
                labeler = ExpertLabeler(pool, self.experts[task.name], task.instructions)
                envs = max(1, num_envs // count)
                rows, actions, episodes = labeler.correct(student, share, envs, generator)
            parts.append((rows, actions, first + episodes))
            first += int(episodes.max()) + 1
        return concatenate(parts)
