"""The robot's own program: `python robot.py ws://127.0.0.1:8000 --episodes 20 --correct`.

It needs no demoflow, but only the file that `demoflow client > robot_client.py` prints.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from arm import RATE, Arm, Operator
from robot_client import Client


def run_episode(client, arm, operator):
    """Gives the steps that the operator took over."""
    taken_over = 0
    while not arm.ending:
        action = client.act(arm.observe())
        correction = operator.correct(arm, action) if operator else None
        if intervention := correction is not None:
            action, taken_over = correction, taken_over + 1
        arm.move(action)
        client.report(action, intervention=intervention)
    return taken_over


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--key-file", default="robot.key")
    parser.add_argument("--episodes", type=int, default=20, help="an A/B test may end sooner")
    parser.add_argument("--correct", action="store_true", help="the operator may take over")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    generator, key = np.random.default_rng(options.seed), Path(options.key_file).read_text().strip()
    counts, answer = {"episodes": 0, "unaided_successes": 0, "steps_taken_over": 0}, {}
    # A simulator can wait for each chunk, which makes it repeatable. A real robot overlaps them.
    with Client(options.url, key, overlap=False, timeout=60, rate=RATE) as client:
        while counts["episodes"] < options.episodes and not answer.get("decided"):
            arm = Arm(generator)
            taken_over = run_episode(client, arm, Operator() if options.correct else None)
            answer = client.end(arm.success, arm.observe(), arm.ending)
            counts["episodes"] += 1
            counts["unaided_successes"] += arm.success and not taken_over
            counts["steps_taken_over"] += taken_over
    print(json.dumps(counts))
