"""A two-joint arm that must end with its tip on a target, which it sees through a camera."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

STEPS, MAX_TURN, TOLERANCE = 15, 0.3, 0.06
LOW, HIGH = np.array([-1.2, 0.5]), np.array([1.2, 2.3])  # of the shoulder and the elbow, in radians


def tip(joints):
    links = np.cumsum(joints)
    return np.array([np.cos(links).mean(), np.sin(links).mean()])


class Arm(gym.Env):
    """`camera_offset` is how far the camera has moved, in arm's lengths."""

    action_space = Box(-MAX_TURN, MAX_TURN, (2,))
    observation_space = Dict(
        joints=Box(-9, 9, (2,)), seen=Box(-9, 9, (2,)), target=Box(-1, 1, (2,))
    )

    def __init__(self, camera_offset=(0.0, 0.0)):
        self.camera_offset = np.array(camera_offset)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints, pose = self.np_random.uniform(LOW, HIGH, (2, 2))
        self.target, self.steps = tip(pose), 0
        return self.observe(), {}

    def step(self, action):
        self.joints, self.steps = self.joints + action, self.steps + 1
        distance, over = float(np.linalg.norm(tip(self.joints) - self.target)), self.steps == STEPS
        return self.observe(), -distance, False, over, {"is_success": over and distance < TOLERANCE}

    def observe(self):
        seen = self.target - self.camera_offset
        parts = {"joints": self.joints, "seen": seen, "target": self.target}
        return {name: values.astype(np.float32) for name, values in parts.items()}


def expert(observation):
    """Inverse kinematics. Like a person who guides the arm, it needs no camera."""
    x, y = observation["target"]
    elbow = 2 * np.arccos(min(np.hypot(x, y), 1))
    pose = np.array([np.arctan2(y, x) - elbow / 2, elbow])
    return np.clip(0.5 * (pose - observation["joints"]), -MAX_TURN, MAX_TURN)
