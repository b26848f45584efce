"""Film a policy's first evaluation game as docs/images/pong.gif: give its URI or folder."""

import itertools
import sys
from pathlib import Path

from PIL import Image

from demoflow.artifacts import load_policy
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.play.rollouts import play

experiment = load_experiment("pong")
env = experiment.env.for_student()
with EnvPool(env) as pool:
    moments = play(pool, load_policy(sys.argv[1]), [experiment.evaluation.seed])
    frames = [Image.fromarray(pool.env.render()) for _ in itertools.islice(moments, 20, 520)]
frames = [frame.resize((320, 315), Image.Resampling.NEAREST) for frame in frames]
path = Path(__file__).parent / "images" / "pong.gif"
frames[0].save(path, save_all=True, append_images=frames[1:], duration=40, loop=0, optimize=True)
