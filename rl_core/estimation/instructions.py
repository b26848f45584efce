"""Logs with instructions: the model sees each as a category, and a policy is told its words."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, Tuple

from ..base.episode import EpisodeTable
from ..base.policy import Envs, Tasks, act_on
from ..base.spaces import Tree, TreePath, build_tree, leaf_at, text_paths
from ..rollout.adapter import PolicyWrapper


@dataclass(frozen=True)
class LoggedInstructions:
    """The distinct combinations of an episode's task and a step's Text parts."""

    space: Space
    tasks: np.ndarray  # [C]
    texts: dict[TreePath, np.ndarray]  # each [C]
    categories: np.ndarray  # [rows] each observation's combination

    @classmethod
    def of(cls, table: EpisodeTable) -> "LoggedInstructions":
        rows, paths = np.arange(table.observation_offsets[-1]), text_paths(table.observation_space)
        tasks = np.array([task or "" for task in table.tasks or [""] * len(table.endings)], object)
        columns = [tasks.repeat(np.diff(table.observation_offsets))]
        columns += [leaf_at(table.observations, path)[rows] for path in paths]
        places = {each: i for i, each in enumerate(sorted(set(zip(*columns, strict=True))))}
        tasks, *texts = np.array(list(places), object).T
        categories = np.array([places[each] for each in zip(*columns, strict=True)])
        return cls(table.observation_space, tasks, dict(zip(paths, texts, strict=True)), categories)

    def observed_in(self, table: EpisodeTable) -> EpisodeTable:
        space = Tuple([self.space, Discrete(len(self.tasks))])
        observations = table.observations, self.categories
        return replace(table, observation_space=space, observations=observations, schema=None)


class ToldPolicy(PolicyWrapper):
    """Takes observations as `observed_in` has them."""

    def __init__(self, policy: PolicyWrapper, instructions: LoggedInstructions) -> None:
        super().__init__(policy, policy.schema)
        self.told = instructions

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        (parts, categories), texts = observations, self.told.texts
        parts = build_tree(
            self.told.space,
            lambda path: texts[path][categories] if path in texts else leaf_at(parts, path),
        )
        return act_on(self.policy, parts, envs, self.told.tasks[categories].tolist())
