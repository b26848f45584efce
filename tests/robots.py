"""Policies to serve, a server in this process, and a client that speaks only openpi's protocol."""

import contextlib
import shutil
import socket

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from demoflow.artifacts import save_policy
from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.serve.client import Client, pack, unpack
from demoflow.flows.serve.models import Loader
from demoflow.flows.serve.server import serving
from demoflow.rl_core import Episode, Schema, fit
from demoflow.rl_core.base.spaces import stack
from demoflow.rl_core.nets.mlp_policy import MLPPolicy

KEY = "the-key-of-these-tests"
JOINTS = ["pan", "lift", "gripper"]
VECTOR, ACTION = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (3,))
ARM = Schema.of(
    Dict({"observation.state": VECTOR}),
    ACTION,
    names={"observation.state": JOINTS, "action": JOINTS},
    rate=30,
)
PLAIN = Schema.of(VECTOR, ACTION)


def trained(schema=PLAIN, algo="bc", tasks=(None, None), **settings):
    """After one update, so that every input sways its actions."""
    spaces = schema.observation_space, schema.action_space
    for space in spaces:
        space.seed(0)
    episodes = [
        Episode(
            *(stack([space.sample() for _ in range(12)]) for space in spaces),
            np.ones(12),
            "truncated",
            task=task,
            schema=schema,
        )
        for task in tasks
    ]
    return fit(algo, episodes, updates=1, batch_size=4, progress=False, **settings)


def constant(value, schema=PLAIN):
    policy = MLPPolicy(schema.observation_space, schema.action_space, hidden=())
    weight, bias = policy.network.parameters()
    torch.nn.init.zeros_(weight)
    torch.nn.init.constant_(bias, value)
    policy.schema = schema
    return policy


def states(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)


@contextlib.contextmanager
def served(folder, *models, record=None):
    """Gives its URL. A model is a policy, or a URI in the `folder`'s workspace."""
    names = []
    for number, model in enumerate(models):
        if not isinstance(model, str):
            shutil.rmtree(folder / f"policy{number}", ignore_errors=True)
            save_policy(model, model := folder / f"policy{number}")
        names.append(str(model))
    loader = Loader(Workspace(folder / ".demoflow"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        with serving(names, loader, listener, KEY, record):
            yield url


class Plain:
    def __init__(self, connection):
        self.connection, self.metadata = connection, unpack(connection.recv())

    def infer(self, request):
        self.connection.send(pack(request))
        reply = self.connection.recv()
        assert isinstance(reply, bytes), reply
        return unpack(reply)

    def refusal(self, request):
        """The error's text. Nothing but the close code 1011 may follow it."""
        self.connection.send(request if isinstance(request, bytes | str) else pack(request))
        text = self.connection.recv()
        assert isinstance(text, str)
        with pytest.raises(ConnectionClosed, match="received 1011"):
            self.connection.recv()
        return text


@contextlib.contextmanager
def plain(url, key=KEY):
    with connect(url, additional_headers={"Authorization": f"Api-Key {key}"}, proxy=None) as opened:
        yield Plain(opened)


def robot(url, key=KEY, **settings):
    """The printed client. It waits for each chunk, so nothing depends on timing."""
    return Client(url, key, **{"overlap": False, "timeout": 120} | settings)


def run_episode(client, observations, success=None, taken_over=()):
    """Gives the actions that the robot took, and the server's answer to the end."""
    actions = []
    for step, observation in enumerate(observations):
        action = client.act(observation)
        actions.append(np.full(3, 2, np.float32) if step in taken_over else action)
        client.report(actions[-1], intervention=step in taken_over)
    return np.array(actions), client.end(success)
