"""Models whose behaviour is known, put into a registry without any training."""

import tempfile
from pathlib import Path

import numpy as np

from demoflow.artifacts.store.outputs import Output
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.registering import Candidate, register
from demoflow.artifacts.tracking.runs import Tracker
from demoflow.flows.compare.entries import Entry
from demoflow.rl_core.envs.config import EnvConfig


def publish(project, name, policy, env=None, experiment="made", tasks=(), **known):
    """Registers it as a version of `<experiment>-<name>`, and gives its URI."""
    from demoflow.artifacts.policies.storage import save_policy

    tracker = Tracker(Workspace(project.workspace))
    run_id = tracker.start_parent(experiment, {}, "test", {}).run_id
    with tempfile.TemporaryDirectory() as scratch:
        digest = save_policy(
            policy, Path(scratch) / "policy", env and EnvConfig(**env), tasks=tasks
        )
        about = {"kind": "student", "key": digest, "digest": digest, "side_digests": {}}
        output = Output(Path(scratch), about | {"metrics": {}, "reads": []})
        return register(tracker, experiment, Candidate(name, output, run_id, **known))


def scored(returns, scores=None, measure="return"):
    """A score's record, for these episodes."""
    scores = returns if scores is None else scores
    evaluation = {"episodes": len(returns), "seed": 0, "score": measure}
    return {
        "returns": list(returns),
        "mean_return": float(np.mean(returns)),
        "score_name": measure,
        "scores": list(scores),
        "mean_score": float(np.mean(scores)),
        "episodes": len(returns),
        "success_rate": None,
        "random_score": 0.0,
        "expert_score": 200.0,
        "reference": None,
        "conditions": {"protocol": "default", "env": {"id": "Made-v0"}, "evaluation": evaluation},
    }


def made_up(name, returns, **more):
    """A row of a comparison, from returns of shape [seeds, episodes]."""
    return Entry(name, [scored(episodes) for episodes in returns], **more)


def files_of(project, uri):
    from demoflow.artifacts.tracking.registry import model_folder

    with model_folder(uri, Workspace(project.workspace)) as folder:
        return folder


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def small_dt(observation_space, action_space):
    """With weights large enough that every input sways its actions."""
    import torch

    from demoflow.rl_core.students.dt import DecisionTransformer

    torch.manual_seed(0)
    sizes = {"context": 4, "width": 8, "blocks": 2, "heads": 2, "times": 5, "dropout": 0.1}
    returns = {"return_scale": 5.0, "default_return": 6.0}
    policy = DecisionTransformer(
        observation_space, action_space, norm_first=True, **sizes, **returns
    )
    for embedding in (policy.slot_embedding, policy.time_embedding, policy.embed_action.weight):
        torch.nn.init.normal_(embedding, std=0.3)
    for block in policy.blocks:
        torch.nn.init.normal_(block.mix.weight, std=1.0)
    return policy.eval()
