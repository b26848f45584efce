"""SBX's side of peers.py, which runs in the peers' own environment."""

import time
from functools import cache

import jax
import peers_common as common
import sbx
from peers_theirs import StopAtTarget
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env

# As in peers_ours.py: the algorithm, env, number of envs, hidden layers, and other settings.
DQN_RHYTHM = {"learning_starts": 64, "train_freq": 1, "gradient_steps": 5, "batch_size": 64}
MODELS = {
    "dqn": (sbx.DQN, "Acrobot-v1", 8, [128, 128], DQN_RHYTHM),
    "sac": (sbx.SAC, "Pendulum-v1", 1, [128, 128], {"learning_starts": 128, "batch_size": 128}),
    "ppo": (
        sbx.PPO,
        "Pendulum-v1",
        8,
        [64, 64],
        {"n_steps": 128, "n_epochs": 4, "batch_size": 256},
    ),
}


def versions():
    return f"SBX {sbx.__version__}, JAX {jax.__version__}"


def build(algorithm, env, envs, layers, settings, seed=0):
    envs, network = make_vec_env(env, envs, seed), {"net_arch": layers}
    return algorithm("MlpPolicy", envs, policy_kwargs=network, seed=seed, **settings)


class Compiling:
    """Sums the CPU seconds between calls, wherever JAX compiled between them."""

    def __init__(self):
        self.seconds, self.last, self.compiled = 0.0, time.process_time(), False
        jax.monitoring.register_event_duration_secs_listener(self.note)

    def note(self, event, *_, **__):
        self.compiled |= "compile" in event

    def __call__(self, *_):
        self.seconds += (time.process_time() - self.last) * self.compiled
        return self.skip()

    def skip(self, *_):
        self.last, self.compiled = time.process_time(), False
        return True


compiling = Compiling()


def compile_seconds():
    """Since the last call."""
    seconds, compiling.seconds = compiling.seconds, 0.0
    return seconds


def learn(model, steps, *callbacks):
    """The CPU seconds that it takes, without those of compiling."""
    compiling()
    before = compiling.seconds
    callbacks = [ConvertCallback(compiling), *callbacks]
    seconds = common.cpu_seconds(lambda: model.learn(steps, callbacks, reset_num_timesteps=False))
    compiling()
    return seconds - (compiling.seconds - before)


@cache
def model(name):
    """One for all turns, as a new one would compile again."""
    compiling()
    return build(*MODELS[name])


def sbx_dqn(count):
    return learn(model("dqn"), count * 8 // 5)


def sbx_sac(count):
    return learn(model("sac"), count)


def sbx_ppo(count):
    return learn(model("ppo"), count)


def race(algorithm, env, target, seed, **settings):
    """With the networks, batches and rhythm of our recipe. None if it never gets there."""
    shared = {"learning_rate": 1e-3, "batch_size": 128, "learning_starts": 1_000, "train_freq": 4}
    compiling()
    model = build(algorithm, env, 8, [128, 128], shared | settings, seed)
    rule = StopAtTarget(env, target)
    # The rule's time is left out whole, with whatever it compiles.
    seconds = learn(model, common.MAX_STEPS, rule, ConvertCallback(compiling.skip))
    return seconds - rule.seconds if rule.reached else None


def sbx_dqn_race(seed):
    rhythm = {"gradient_steps": 16, "n_steps": 5, "target_update_interval": 12}  # of 8 envs' steps
    return race(sbx.DQN, "CartPole-v1", 475, seed, **rhythm)


def sbx_sac_race(seed):
    settings = {"gradient_steps": 16, "gamma": 0.98, "tau": 0.01, "ent_coef": "auto_0.2"}
    return race(sbx.SAC, "Pendulum-v1", -200, seed, n_steps=3, **settings)


if __name__ == "__main__":
    common.serve(globals())
