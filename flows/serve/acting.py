"""A model acting for one episode of one robot."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ...rl_core.base.alignment import align
from ...rl_core.base.errors import InputError
from ...rl_core.base.policy import act_on, needs_tasks
from ...rl_core.base.schema import Schema
from ...rl_core.base.spaces import Tree, concatenate, take
from .models import Model


class Actor:
    """Observations and actions are batches in the robot's layout.

    A policy that reads earlier observations must see every tick's. So a client that does not send
    `every_tick` gets one action at a time from it, and has to ask at every tick. Replies are as
    long as those of the `peers`, the models that it must not be told from.
    """

    def __init__(
        self, model: Model, peers: Sequence[Model], robot: Schema, every_tick: bool
    ) -> None:
        self.model = model
        self.alignment = align(robot, model.schema, ("the client", "the policy"))
        self.has_history = any(peer.history > 1 for peer in peers)
        self.steps = min(peer.horizon for peer in peers)
        if self.has_history and not every_tick:
            self.steps = 1
        self.execute = min(self.steps, *(peer.execute for peer in peers))
        self._peers = peers
        self._seen: deque[Tree] = deque(maxlen=model.history)
        self._proposed: Tree = None  # at the previous tick, where it acts at every one
        self._env = model.begin_episode()

    def observe(self, action: Tree, reward: float | None) -> None:
        """What followed the previous tick. Without an `action`, the robot took the one proposed."""
        if self._proposed is None:
            return
        needed = any(getattr(p.policy, "reads_actions_and_rewards", False) for p in self._peers)
        if reward is None and needed:
            raise InputError(
                "The policy reads its episode's rewards. Give each one to the client's `report`, "
                'or add it to the next request, as "demoflow": {"reward": 1.0}.'
            )
        taken = self._proposed if action is None else self.alignment.actions(action)
        rewards = np.array([np.nan if reward is None else reward])
        with self.model.lock:
            self.model.policy.observe(taken, rewards, [self._env])

    def act(self, observation: Tree, task: str | None, wanted: bool) -> Tree:
        """The next `steps` actions, or None if they are not `wanted`."""
        self._check_task(task)
        model, seen = self.model, self.alignment.observations(observation)
        tasks = task if needs_tasks(model.policy) else None
        if self.steps == 1:
            with model.lock:
                actions = self._proposed = act_on(model.policy, seen, [self._env], tasks)
        elif model.recurrent:  # its state moves on, and it plans, at every tick
            with model.lock:
                model.planner.act(seen, [self._env], tasks)
                (plan,) = model.planner.history.held("plan", np.array([self._env]))
            actions = model.planner.best_actions(plan)
        else:
            self._seen.append(seen)
            if not wanted:
                return None
            actions = model.planner.act_after(concatenate(self._seen), tasks=tasks)
        return self.alignment.source_actions(take(actions, slice(self.steps))) if wanted else None

    def close(self) -> None:
        self.model.end_episode(self._env)

    def _check_task(self, task: str | None) -> None:
        for policy in (peer.policy for peer in self._peers):
            if task is None and needs_tasks(policy):
                example = f"such as '{policy.instructions[0]}'"
                raise InputError(f"The policy has several tasks. Give a `prompt`, {example}.")
            if task and needs_tasks(policy):
                policy.check_tasks([task])
