"""The peers' side of peers.py, which runs in their own environment."""

import logging
import time

import d3rlpy
import gymnasium
import numpy as np
import peers_common as common
import structlog
import torch
from d3rlpy.dataset import Episode, FrameStackTransitionPicker, InfiniteBuffer, ReplayBuffer
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))


def versions():
    import stable_baselines3

    return f"Stable-Baselines3 {stable_baselines3.__version__}, d3rlpy {d3rlpy.__version__}"


def sb3(algorithm, env, envs, layers, steps, **settings):
    model = algorithm(
        "MlpPolicy", make_vec_env(env, envs, 0), policy_kwargs={"net_arch": layers}, **settings
    )
    return common.cpu_seconds(lambda: model.learn(steps))


def dqn(count):
    rhythm = {"learning_starts": 64, "train_freq": 1, "gradient_steps": 5, "batch_size": 64}
    return sb3(DQN, "Acrobot-v1", 8, [128, 128], 64 + count * 8 // 5, **rhythm)


def sac(count):
    return sb3(SAC, "Pendulum-v1", 1, [128, 128], 128 + count, learning_starts=128, batch_size=128)


def ppo(count):
    return sb3(PPO, "Pendulum-v1", 8, [64, 64], count, n_steps=128, n_epochs=4, batch_size=256)


def buffer(observations, actions, rewards, **settings):
    episodes = [
        Episode(seen, played.reshape(len(played), -1), paid[:, None], terminated=False)
        for seen, played, paid in zip(observations, actions, rewards, strict=True)
    ]
    return ReplayBuffer(InfiniteBuffer(), episodes=episodes, **settings)


def fit(config, data, count):
    model = config.create(device="cpu:0")
    model.build_with_dataset(data)
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    return common.cpu_seconds(lambda: model.fit(data, count, count, **quiet)), model


def bc(count):
    encoder = d3rlpy.models.VectorEncoderFactory([128, 128, 64])
    config = d3rlpy.algos.DiscreteBCConfig(batch_size=64, encoder_factory=encoder)
    return fit(config, buffer(*common.vector_demos(False)), count)[0]


def offline(kind, count, parts=("actor", "critic"), **settings):
    encoder = d3rlpy.models.VectorEncoderFactory([128, 128])
    encoders = {f"{part}_encoder_factory": encoder for part in parts}
    config = kind(batch_size=256, **encoders, **settings)
    return fit(config, buffer(*common.vector_demos(True)), count)[0]


def iql(count):
    return offline(d3rlpy.algos.IQLConfig, count, ("actor", "critic", "value"))


def td3bc(count):
    return offline(d3rlpy.algos.TD3PlusBCConfig, count)


def cql(count):
    """With a fixed alpha, as ours has: learning it would compute the penalty twice."""
    return offline(d3rlpy.algos.CQLConfig, count, n_action_samples=4, alpha_learning_rate=0)


def dt_vectors(count):
    config = d3rlpy.algos.DecisionTransformerConfig(
        batch_size=64,
        context_size=20,
        num_layers=3,
        num_heads=1,
        attn_dropout=0,  # ours has none on the attention's weights
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True),
    )
    return fit(config, buffer(*common.vector_demos(True)), count)[0]


def pong_dt(count, batch_size):
    config = d3rlpy.algos.DiscreteDecisionTransformerConfig(
        batch_size=batch_size,
        context_size=30,
        num_layers=6,
        num_heads=8,
        attn_dropout=0,
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(),
        encoder_factory=d3rlpy.models.PixelEncoderFactory(
            feature_size=128, exclude_last_activation=True
        ),
    )
    frames, actions, rewards = common.frame_demos()
    stacking = {
        "transition_picker": FrameStackTransitionPicker(4),
        "trajectory_slicer": d3rlpy.dataset.FrameStackTrajectorySlicer(4),
    }
    return fit(config, buffer(frames[:, :, None], actions, rewards, **stacking), count)


def dt_pong(count):
    return pong_dt(count, 128)[0]


def dt_acting(count):
    actor = pong_dt(1, 1)[1].as_stateful_wrapper(target_return=20)
    frames, _, rewards = common.frame_demos()

    def play(steps):
        for step in steps:
            actor.predict(frames[0, step : step + 4], float(rewards[0, step]))

    play(range(30))  # fills the context
    return common.cpu_seconds(lambda: play(range(30, 30 + count)))


class StopAtTarget(BaseCallback):
    """Our stopping rule, on the same episodes. Its own time is left out of the peer's."""

    def __init__(self, env, target):
        super().__init__()
        self.envs, self.target = make_vec_env(env, common.VALIDATION_EPISODES), target
        self.seconds, self.reached = 0.0, False

    def _on_step(self):
        if self.num_timesteps % common.VALIDATION_EVERY == 0:
            started = time.process_time()
            self.envs.seed(common.FIRST_VALIDATION_SEED)
            observations, returns = self.envs.reset(), np.zeros(self.envs.num_envs)
            playing = np.ones(self.envs.num_envs, bool)
            while playing.any():
                actions, _ = self.model.predict(observations, deterministic=True)
                observations, rewards, ended, _ = self.envs.step(actions)
                returns += rewards * playing
                playing &= ~ended
            self.reached = returns.mean() >= self.target
            self.seconds += time.process_time() - started
        return not self.reached


def race(algorithm, env, target, seed, **settings):
    torch.manual_seed(seed)
    model, rule = algorithm("MlpPolicy", env, seed=seed, **settings), StopAtTarget(env, target)
    seconds = common.cpu_seconds(lambda: model.learn(common.MAX_STEPS, rule))
    return seconds - rule.seconds if rule.reached else None


def dqn_race(seed):
    """The RL Zoo's settings. It explores for 0.16 of its 50,000 steps."""
    return race(
        *(DQN, "CartPole-v1", 475, seed),
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=8_000 / common.MAX_STEPS,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
    )


def sac_race(seed):
    return race(SAC, "Pendulum-v1", -200, seed, learning_rate=1e-3)  # as in the RL Zoo


def score(algo, env, file, updates, target, seed):
    """For peer_scores.py: the mean return on our evaluation episodes, with our batch sizes."""
    arrays, discrete, algos = np.load(file), env.startswith("CartPole"), d3rlpy.algos
    episodes = [
        Episode(
            arrays[f"observations{i}"][:-1].astype(np.float32),
            arrays[f"actions{i}"].reshape(-1, 1),
            arrays[f"rewards{i}"][:, None].astype(np.float32),
            bool(arrays[f"terminated{i}"]),
        )
        for i in range(arrays["count"])
    ]
    d3rlpy.seed(seed)
    scaling = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
    scaling |= {} if discrete else {"action_scaler": d3rlpy.preprocessing.MinMaxActionScaler()}
    if algo == "bc":
        config = (algos.DiscreteBCConfig if discrete else algos.BCConfig)(128, **scaling)
    elif algo == "dt":
        kind = algos.DecisionTransformerConfig
        config = (algos.DiscreteDecisionTransformerConfig if discrete else kind)(
            batch_size=32,
            context_size=10,
            num_layers=2,
            num_heads=2,
            learning_rate=1e-3,
            encoder_factory=d3rlpy.models.VectorEncoderFactory([64], exclude_last_activation=True),
            reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(1 / abs(target)),
            **({"final_tokens": updates * 320} if discrete else {}),
            **scaling,
        )
    elif discrete:
        return None
    else:
        encoder = d3rlpy.models.VectorEncoderFactory([128, 128])
        encoders = {f"{part}_encoder_factory": encoder for part in ("actor", "critic", "value")}
        rewards = d3rlpy.preprocessing.StandardRewardScaler()
        config = algos.IQLConfig(128, reward_scaler=rewards, **encoders, **scaling)
    model = fit(config, ReplayBuffer(InfiniteBuffer(), episodes=episodes), updates)[1]
    return float(np.mean([play(model, env, 1_000_000 + i, target) for i in range(100)]))


def play(model, name, seed, target):
    env, rewards, ended = gymnasium.make(name), [0.0], False
    observation, _ = env.reset(seed=seed)
    sampler = d3rlpy.algos.GreedyTransformerActionSampler() if "CartPole" in name else None
    actor = hasattr(model, "as_stateful_wrapper") and model.as_stateful_wrapper(target, sampler)
    while not ended:
        if actor:
            action = actor.predict(observation, rewards[-1])
        else:
            action = model.predict(observation[None])[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        ended = terminated or truncated
    return sum(rewards)


if __name__ == "__main__":
    common.serve(globals())
