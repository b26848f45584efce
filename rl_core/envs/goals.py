"""The goal interface that hindsight replay needs of an env. Imports no torch."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import map_tree
from ..usercode.references import user_line


class Goals:
    """An env's goal interface, on packed observations. Refuses an env that lacks it."""

    def __init__(self, env: gym.Env) -> None:
        space, keys = env.observation_space, ("achieved_goal", "desired_goal")
        if not isinstance(space, Dict) or not all(key in space.spaces for key in keys):
            raise InputError("it needs Dict observations with achieved_goal and desired_goal.")
        for method in ("compute_reward", "compute_terminated"):
            if not env.has_wrapper_attr(method):
                raise InputError(f"it needs an env with {method}(achieved, desired, info).")
        self._reward = env.get_wrapper_attr("compute_reward")
        self._terminated = env.get_wrapper_attr("compute_terminated")
        self._space, self._packer, parts = (
            space[keys[0]],
            Packer(space[keys[0]]),
            Packer(space).parts,
        )
        self.achieved, self.desired = (
            slice(own[0].columns.start, own[-1].columns.stop)
            for own in ([part for part in parts if part.path[0] == key] for key in keys)
        )
        if self.desired.stop - self.desired.start != self._packer.size:
            raise InputError("it needs achieved_goal and desired_goal to have one shape.")
        self._check_batches()

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards [B] and terminations [B]."""
        goals = [self._packer.unpack(rows, typed=True) for rows in (achieved, desired)]
        infos = np.full(len(achieved), {})
        rewards, terminated = self._reward(*goals, infos), self._terminated(*goals, infos)
        return (
            np.asarray(rewards, np.float32).reshape(len(achieved)),
            # Envs that never terminate give one False for any batch.
            np.broadcast_to(np.ravel(terminated).astype(bool), len(achieved)),
        )

    def _check_batches(self) -> None:
        """A method written for one goal often runs on a batch, and gives one wrong answer."""
        self._space.seed(0)
        samples = [self._space.sample() for _ in range(4)]
        achieved = self._packer.pack(map_tree(lambda *parts: np.array(parts), *samples))
        desired = achieved[[0, 2, 3, 1]]
        need = "it needs compute_reward and compute_terminated to take batches of goals"
        try:
            together = self.judge(achieved, desired)
            alone = [self.judge(achieved[[i]], desired[[i]]) for i in range(len(achieved))]
        except Exception as error:
            raise InputError(f"{need}, but they raised {error!r}{user_line(error)}.") from error
        if not np.allclose(together, np.concatenate(alone, axis=1)):
            raise InputError(f"{need}, but they answer differently for one goal at a time.")
