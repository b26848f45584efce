"""How long a policy takes for one decision, on one core: from raw observations to a chunk."""

import time
from statistics import median

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from measuring import print_heading, print_row

from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import Episode, fit
from demoflow.rl_core.base.spaces import stack, take

POSITION = Box(0, 512, (2,))
SPACES = {
    "pusht": Box(0, 512, (5,)),
    "pusht-pixels": Dict(pixels=Box(0, 255, (96, 96, 3), np.uint8), agent_pos=POSITION),
}


def milliseconds(recipe):
    """The weights do not matter, so it trains for one update, on noise."""
    space, config = SPACES[recipe], load_experiment(recipe).students["flow"]
    observations, actions = (stack([s.sample() for _ in range(200)]) for s in (space, POSITION))
    episode = Episode(observations, actions, None)
    settings = config.model_dump(exclude_unset=True, exclude={"algo"})
    settings |= {"updates": 1, "execute": 1, "validation": {"fraction": 0}}
    spaces = {"observation_space": space, "action_space": POSITION}
    policy, times = fit(config.algo, [episode], progress=False, **spaces, **settings), []
    for step in range(len(episode)):
        started = time.process_time()
        policy.act(take(episode.observations, slice(step, step + 1)))
        times.append(time.process_time() - started)
    return 1000 * median(times)


def main():
    torch.set_num_threads(1)
    print_heading("Policy", "One decision", "Decisions a second")
    for recipe in SPACES:
        took = milliseconds(recipe)
        print_row(f"`{recipe}`'s flow matching", f"{took:.1f} ms", f"{1000 / took:.0f}")


if __name__ == "__main__":
    main()
