"""Film a policy's first evaluation episode as docs/images/RECIPE.gif. Give RECIPE and its URI."""

import itertools
import sys
from pathlib import Path

from PIL import Image

from demoflow.artifacts import load_policy
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import roll_out

recipe, policy = sys.argv[1:]
experiment = load_experiment(recipe)
env = experiment.env.for_student().with_kwargs({"render_mode": "rgb_array"})
with EnvPool(env) as pool:
    steps = roll_out(pool, load_policy(policy), [experiment.evaluation.seed])
    frames = [Image.fromarray(pool.env.render()) for _ in itertools.islice(steps, 500)]
frames = [frame.resize((320, 320), Image.Resampling.NEAREST) for frame in frames]
path = Path(__file__).parent / "images" / f"{recipe}.gif"
frames[0].save(path, save_all=True, append_images=frames[1:], duration=40, loop=0, optimize=True)
