"""Write a policy as an ONNX file, once that file is seen to act as the policy does."""

import contextlib
import json
import logging
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from ...rl_core.base.actions import random_action
from ...rl_core.base.errors import InputError, StageError
from ...rl_core.base.policy import Policy
from ...rl_core.base.spaces import Leaf, Tree, bounds, build_tree, leaf_at, space_to_json, take
from ...rl_core.nets.network_policy import NetworkPolicy
from ...rl_core.standalone import Standalone, StandaloneDT
from ...rl_core.students.dt import DecisionTransformer
from ..store.files import write_atomically

OPSET = 20
CHECKED_STEPS = 100
TOLERANCE = 1e-4  # of an action's half range; rounding differs from one runtime to another


def export_onnx(policy: Policy, path: Path) -> dict[str, Any]:
    """Returns the file's inputs and outputs, and how far its actions were from the policy's."""
    if not isinstance(policy, NetworkPolicy):
        raise InputError("This policy is Python code and not a network, so it cannot be exported.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"Exporting needs {error.name}. Install demoflow with its `onnx` extra."
        ) from error
    if not math.isfinite(getattr(policy, "target_return", 0)):
        raise InputError("The target return must be a finite number.")

    # Random draws cannot be compared, so the check is of the best actions.
    sample, policy.sample = policy.sample, False
    try:
        model = _convert(policy)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        largest = _check(policy, session)
    finally:
        policy.sample = sample
    write_atomically(path, _convert(policy) if sample else model)

    def describe(ports: Any, dtypes: list[Any]) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "dtype": np.dtype(dtype).name, "shape": port.shape}
            for port, dtype in zip(ports, dtypes, strict=True)
        ]

    feed = _feed(policy, *_episode(policy, 1))
    return {
        "inputs": describe(session.get_inputs(), [values.dtype for values in feed.values()]),
        "outputs": describe(session.get_outputs(), [policy.action_space.dtype]),
        "largest_difference": largest,
    }


def _convert(policy: NetworkPolicy) -> bytes:
    recurrent = isinstance(policy, DecisionTransformer)
    feed = _feed(policy, *_episode(policy, 4))
    tensors, count = [torch.from_numpy(v) for v in feed.values()], len(policy.packer.parts)
    rows, steps = torch.export.Dim("seen" if recurrent else "batch"), torch.export.Dim("steps")
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                (StandaloneDT if recurrent else Standalone)(policy).eval(),
                (tensors[:count], *tensors[count:]),
                input_names=list(feed),
                output_names=["action"],
                dynamic_shapes=([{0: rows}] * count, *[{0: steps}] * (len(tensors) - count)),
                opset_version=OPSET,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise StageError(f"torch cannot express this policy in ONNX: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    about = {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "sample": policy.sample,
    }
    if isinstance(policy, DecisionTransformer):
        about |= {"context": policy.context, "target_return": policy.target_return}
    program.model.metadata_props["demoflow"] = json.dumps(about)
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks of its own internals, and of libraries that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _check(policy: NetworkPolicy, session: Any) -> float:
    """Plays both through one episode, so that a policy with a memory of its own is found out."""
    observations, actions, rewards = _episode(policy, CHECKED_STEPS)
    wanted, given = [], []
    policy.reset()
    for t in range(CHECKED_STEPS):
        wanted.append(policy.act(take(observations, slice(t, t + 1))))
        policy.observe(actions[t : t + 1], rewards[t : t + 1])
        if isinstance(policy, DecisionTransformer):
            window = take(observations, slice(max(0, t + 1 - policy.context), t + 1))
            given += session.run(None, _feed(policy, window, actions[:t], rewards[:t]))
    policy.reset()
    given = given or session.run(None, _feed(policy, observations, actions, rewards))
    errors = np.abs(np.concatenate(given)[:CHECKED_STEPS] - np.concatenate(wanted).astype(float))
    if np.dtype(policy.action_space.dtype).kind == "f":
        scale = policy.action_scale.numpy() + np.abs(np.concatenate(wanted)).reshape(
            len(errors), -1
        )
        alike = (errors.reshape(len(errors), -1) <= TOLERANCE * scale).all()
    else:  # rounding may settle a near tie the other way
        alike = (errors > 0).mean() <= 0.01
    if not alike:
        raise StageError(
            "The ONNX model acts differently from the policy, so it was not written. A policy "
            "that has its own `act` or `observe` cannot be exported."
        )
    return float(errors.max())


def _episode(policy: NetworkPolicy, steps: int) -> tuple[Tree, np.ndarray, np.ndarray]:
    """Random observations, actions and rewards."""
    generator = np.random.default_rng(0)

    def draw(space: Leaf, count: int) -> np.ndarray:
        if isinstance(space, Discrete) or (isinstance(space, Box) and space.dtype != np.uint8):
            return np.stack([random_action(space, generator) for _ in range(count)])
        low, high = (bound.astype(int) for bound in bounds(space))
        return generator.integers(low, high + 1, (count, *space.shape)).astype(space.dtype)

    parts = {part.path: draw(part.space, steps + 1) for part in policy.packer.parts}
    observations = build_tree(policy.observation_space, parts.__getitem__)
    actions = draw(policy.action_space, steps)  # type: ignore[arg-type]
    return observations, actions, generator.random(steps, np.float32)


def _feed(
    policy: NetworkPolicy, observations: Tree, actions: np.ndarray, rewards: np.ndarray
) -> dict[str, np.ndarray]:
    feed = {
        ".".join(["observations", *map(str, part.path)]): leaf_at(observations, part.path)
        for part in policy.packer.parts
    }
    recurrent = isinstance(policy, DecisionTransformer)
    return feed | ({"actions": actions, "rewards": rewards} if recurrent else {})
