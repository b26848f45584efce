"""A simulated robot, and a script in place of its operator.

A two-joint arm must put a peg into a socket in a table, from above. It fails if it hits the table,
or runs out of time. Each episode has another table, socket and start, and the motors are noisy.
"""

import numpy as np

RATE, MAX_STEPS = 20, 100  # Hz, and ticks
JOINTS = ["shoulder", "elbow"]
LINK, MAX_TURN = 0.5, 0.06  # metres; radians in a tick, at an action of 1
SOCKET_RADIUS = 0.015  # metres


class Arm:
    def __init__(self, generator):
        self.generator, self.steps = generator, 0
        self.joints = generator.uniform([1.0, -1.8], [1.6, -1.0])
        self.socket = generator.uniform([0.2, -0.55], [0.75, -0.05])  # its distance and its height

    def observe(self):
        return {"joints": self.joints.copy(), "socket": self.socket.copy()}

    def move(self, velocities):
        noise = self.generator.normal(0, 0.05, 2)
        self.joints = self.joints + MAX_TURN * (np.clip(velocities, -1, 1) + noise)
        self.steps += 1

    @property
    def peg(self):
        angles = self.joints.cumsum()
        return LINK * np.array([np.cos(angles).sum(), np.sin(angles).sum()])

    @property
    def ending(self):
        """None while the episode goes on."""
        if self.peg[1] <= self.socket[1]:
            return "terminated"
        return "truncated" if self.steps >= MAX_STEPS else None

    @property
    def success(self):
        across, height = self.peg - self.socket
        return bool(height <= 0 and abs(across) < SOCKET_RADIUS)


def teleoperate(arm):
    """What the operator would do: move over the socket, and lower the peg as it lines up."""
    across, height = arm.socket[0] - arm.peg[0], arm.peg[1] - arm.socket[1]
    hover = min(2 * abs(across), 0.2) - 0.03
    wanted = np.clip([0.4 * across, 0.2 * (hover - height)], -0.02, 0.02)
    angles = arm.joints.cumsum()
    jacobian = LINK * np.array([-np.sin(angles), np.cos(angles)]) @ [[1, 0], [1, 1]]
    velocities = np.linalg.lstsq(jacobian, wanted, rcond=0.01)[0] / MAX_TURN
    return velocities / max(1, abs(velocities).max())


class Operator:
    """Takes over for a while, once the arm has gone wrong for a few ticks or is about to miss."""

    TOLERANCE, REACTION, HOLD = 0.15, 3, 10  # of the actions; ticks; ticks

    def __init__(self):
        self.wrong_for = self.holds_for = 0

    def correct(self, arm, proposed):
        """Their own action, or None if they let the policy's through."""
        own = teleoperate(arm)
        wrong = abs(own - proposed).max() > self.TOLERANCE
        self.wrong_for = self.wrong_for + 1 if wrong else 0
        across, height = arm.peg - arm.socket
        about_to_miss = height < 0.04 and abs(across) > SOCKET_RADIUS / 2
        if self.wrong_for > self.REACTION or about_to_miss:
            self.holds_for, self.wrong_for = self.HOLD, 0
        self.holds_for -= 1
        return own if self.holds_for >= 0 else None
