"""A goal-conditioned env with continuous actions: bring a two-joint arm's tip to a point."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

TOLERANCE = 0.05


def tip(angles):
    bones = np.cumsum(angles)
    return np.array([np.cos(bones).mean(), np.sin(bones).mean()], np.float32)


class Reach(gym.Env):
    action_space = Box(-0.3, 0.3, (2,))  # each joint's turn, in radians
    observation_space = Dict(
        observation=Box(-1, 1, (4,)), achieved_goal=Box(-1, 1, (2,)), desired_goal=Box(-1, 1, (2,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, goal_angles = self.np_random.uniform(-np.pi, np.pi, (2, 2))
        self.goal = tip(goal_angles)
        return self.observe(), {}

    def step(self, action):
        self.angles = self.angles + action
        goals = tip(self.angles), self.goal
        reached = bool(self.compute_terminated(*goals, {}))
        reward = self.compute_reward(*goals, {})
        return self.observe(), reward, reached, False, {"is_success": reached}

    def observe(self):
        bones = np.cumsum(self.angles)
        pose = np.concatenate([np.cos(bones), np.sin(bones)], dtype=np.float32)
        return {"observation": pose, "achieved_goal": tip(self.angles), "desired_goal": self.goal}

    # Hindsight replay calls these two on batches of goals.

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.linalg.norm(achieved_goal - desired_goal, axis=-1) < TOLERANCE

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0
