"""Policies whose returns are known, to be promoted."""

import contextlib

import probe_envs
import torch
from projects import call

from demoflow.rl_core.nets.mlp_policy import MLPPolicy

# What each action pays, by the episode's seed modulo 4. Any 100 seeds in a row give each 25 times.
PAYOUTS = {
    "base": [0, 100, 200, 300],
    "lucky": [300, 200, 100, 20],  # 5 more on average, which is nothing beside its spread
    "slight": [1, 101, 201, 301],  # surely better, by under 1%
    "better": [4, 106, 204, 306],  # 5 more, which only a paired test can see
    "best": [50, 150, 250, 350],
}
LOTTERY = {"id": "Lottery-v0", "kwargs": {"payouts": list(PAYOUTS.values())}}


def always(name):
    env = probe_envs.Lottery(**LOTTERY["kwargs"])
    policy = MLPPolicy(env.observation_space, env.action_space, [])
    with torch.no_grad():
        policy.network.linears[0].weight.zero_()
        policy.network.linears[0].bias.copy_(torch.eye(len(PAYOUTS))[list(PAYOUTS).index(name)])
    return policy


def promote(project, *arguments):
    """The decision, made with no Prefect server, as a page there takes longer than deciding."""
    with contextlib.chdir(project.folder):
        return call("promote", *arguments, "--json").json


def champion(project, name="made-bet"):
    number = project.mlflow.get_registered_model(name).aliases.get("champion")
    return number and f"models:/{name}/{number}"
