"""One task of Meta-World, with a new layout from each seed, and its scripted expert.

Meta-World's own `MT1` ignores the reset seed, and draws from 50 layouts. So a policy would be
scored on the layouts of its demos.
"""

import copy
import warnings
from functools import lru_cache
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.spaces import Box
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

from ..base.errors import InputError, suggest

POSE = ("x", "y", "z", "q0", "q1", "q2", "q3")  # tasks differ in the order of a quaternion
STATE = ("hand_x", "hand_y", "hand_z", "gripper", *(f"object{i}_{n}" for i in (1, 2) for n in POSE))
OBSERVED = (*STATE, *(f"previous_{name}" for name in STATE), "goal_x", "goal_y", "goal_z")
ACTIONS = ("move_x", "move_y", "move_z", "grip")


class MetaWorld(gym.Env):
    """The arguments are described in docs/envs.md."""

    def __init__(
        self,
        env_name: str = "",
        terminate_on_success: bool = False,
        seed: int | None = None,  # chose MT1's 50 layouts
        **settings: Any,
    ) -> None:
        if env_name not in ALL_V3_ENVIRONMENTS:
            raise InputError(
                f"env.kwargs.env_name should be one of its tasks, such as 'reach-v3', not "
                f"'{env_name}'. {suggest(str(env_name), ALL_V3_ENVIRONMENTS)}".strip()
            )
        self.terminate_on_success = terminate_on_success
        task: Any = type(env_name, (CopiesModel, ALL_V3_ENVIRONMENTS[env_name]), {})(**settings)
        task._set_task_called = task.seeded_rand_vec = True
        task._freeze_rand_vec = task._partially_observable = False
        del task.sawyer_observation_space  # cached while the goal was hidden, and clips it to 0
        self._task, self._script = task, ENV_POLICY_MAP[env_name]()
        # Without bounds: Meta-World's differ between tasks, and objects leave them.
        self.observation_space = Box(-np.inf, np.inf, (len(OBSERVED),), np.float64)
        self.action_space = Box(-1, 1, (len(ACTIONS),), np.float32)
        names = {"observation": OBSERVED, "action": ACTIONS}
        schema = {"names": names, "rate": round(1 / task.dt, 6), "robot": "sawyer"}
        self.metadata, self.render_mode = task.metadata | {"schema": schema}, task.render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._task.np_random, self._succeeded = self.np_random, False
        self._observation, info = self._task.reset()
        return self._observation.copy(), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._observation, reward, _, truncated, info = self._task.step(action)
        self._succeeded |= bool(info["success"])  # at any step, as the benchmark counts it
        terminated = self._succeeded and self.terminate_on_success
        info["success"] = self._succeeded
        return self._observation.copy(), reward, terminated, truncated, info

    def expert_action(self) -> np.ndarray:
        """Some scripts change the observation. All exceed the bounds, and warn of that."""
        with warnings.catch_warnings(action="ignore"):
            action = self._script.get_action(self._observation.copy())
        return action.clip(-1, 1).astype(np.float32)

    def render(self) -> Any:
        return self._task.render()

    def close(self) -> None:
        self._task.close()


class CopiesModel:
    """Compiling a model takes as long as several demos, and copying it a twentieth of that."""

    fullpath: str
    width: int
    height: int

    def _initialize_simulation(self) -> tuple[Any, Any]:
        model = copy.copy(_compiled(self.fullpath))  # not shared, as a reset moves its bodies
        model.vis.global_.offwidth, model.vis.global_.offheight = self.width, self.height
        return model, mujoco.MjData(model)  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _compiled(path: str) -> Any:
    return mujoco.MjModel.from_xml_path(path)  # type: ignore[attr-defined]
