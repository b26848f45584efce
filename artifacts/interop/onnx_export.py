"""Write a policy as an ONNX file, once that file is seen to act as the policy does."""

import contextlib
import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...rl_core.base.actions import ActionRules
from ...rl_core.base.episode import Episode
from ...rl_core.base.errors import InputError, StageError, missing_extra
from ...rl_core.base.language import TASK, Source
from ...rl_core.base.packing import PackedPart
from ...rl_core.base.policy import EpisodeGenerators, Policy, act_on
from ...rl_core.base.spaces import Tree, build_tree, leaf_at, space_to_json, stack, take
from ...rl_core.nets.memory import has_memory
from ...rl_core.nets.network_policy import NetworkPolicy
from ...rl_core.standalone import Standalone
from ..store.files import write_atomically

OPSET = 20
CHECKED_STEPS = 100
MAX_LISTED_SENTENCES = 1000  # whose codes the file's metadata holds
TOLERANCE = 1e-4  # of an action's half range; rounding differs from one runtime to another


def export_onnx(policy: Policy, path: Path) -> dict[str, Any]:
    """Returns the file's inputs and outputs, and how far its actions were from the policy's."""
    if not isinstance(policy, NetworkPolicy):
        raise InputError("This policy is Python code and not a network, so it cannot be exported.")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise missing_extra("Exporting", "onnx") from error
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

    return {
        "inputs": [_describe(port) for port in session.get_inputs()],
        "outputs": [_describe(port) for port in session.get_outputs()],
        "largest_difference": largest,
    }


def _describe(port: Any) -> dict[str, Any]:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(name, name)
    return {"name": port.name, "dtype": dtype, "shape": port.shape}


def _convert(policy: NetworkPolicy) -> bytes:
    episode = _episode(policy, 4, sentence=0)
    feed = _feed(policy, episode)
    rows = torch.export.Dim("seen" if has_memory(policy) else "batch")
    steps = torch.export.Dim("steps")
    lengths = {"observations": {0: rows}, "actions": {0: steps}, "rewards": {0: steps}, "noise": {}}
    lengths["instruction"] = lengths["observations"]
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                Standalone(policy).eval(),
                ([torch.from_numpy(values) for values in feed.values()],),
                input_names=list(feed),
                output_names=list(_ports("action", policy.action_codec.parts, episode.actions)),
                dynamic_shapes=([lengths[name.partition(".")[0]] for name in feed],),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise StageError(f"torch cannot express this policy in ONNX: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    about = {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "schema": policy.schema.to_json(),
        "sample": policy.sample,
    } | (policy.describe() if has_memory(policy) else {})
    if policy.language.inputs:
        about["instructions"] = _instructions(policy)
    program.model.metadata_props["demoflow"] = json.dumps(about)
    return program.model_proto.SerializeToString()


def _instructions(policy: NetworkPolicy) -> dict[str, Any]:
    """For each input of codes: those of the sentences that it trained on, and any words' own."""
    described = {}
    for source, tokenizer in policy.language.inputs.items():
        sentences = tokenizer.sentences[:MAX_LISTED_SENTENCES]
        described[_instruction_port(source)] = {
            "sentences": dict(zip(sentences, tokenizer.encode(sentences).tolist(), strict=True)),
            "words": {word: code for code, word in enumerate(getattr(tokenizer, "words", ()), 1)},
        }
    return described


def _instruction_port(source: Source) -> str:
    return (
        "instruction.task"
        if source is None
        else ".".join(["instruction", "observations", *map(str, source)])
    )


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
    """Runs both through one episode, so that a policy with a memory of its own is found out."""
    episode, codec = _episode(policy, CHECKED_STEPS, sentence=-1), policy.action_codec
    wanted, given = [], []
    policy.reset(None, [0])
    noise = EpisodeGenerators(stream=1)  # repeats the draws that `act` makes
    noise.reset(None, [0])
    for t in range(CHECKED_STEPS):
        now = slice(t, t + 1)
        wanted.append(
            codec.flatten(act_on(policy, take(episode.observations, now), None, episode.task))
        )
        policy.observe(take(episode.actions, now), np.asarray(episode.rewards)[now])
        if has_memory(policy) and t == sum(map(len, given)):
            so_far = Episode(
                take(episode.observations, slice(max(0, t + 1 - policy.history.length), t + 1)),
                take(episode.actions, slice(t)),
                np.asarray(episode.rewards)[:t],
                task=episode.task,
            )
            given.append(_run(session, policy, _feed(policy, so_far, noise.of(None, 1)[0])))
    policy.reset()
    given = given or [_run(session, policy, _feed(policy, episode))]
    ours, theirs = (
        np.concatenate(flat)[:CHECKED_STEPS].reshape(CHECKED_STEPS, -1).astype(float)
        for flat in (wanted, given)
    )
    errors = np.abs(theirs - ours)
    floats = np.concatenate([[np.dtype(p.space.dtype).kind == "f"] * p.size for p in codec.parts])
    close = errors <= TOLERANCE * (policy.action_scale.numpy() + np.abs(ours))
    ties = errors[:, ~floats] > 0  # which rounding may settle the other way
    if not close[:, floats].all() or ties.sum() > 0.01 * ties.size:
        raise StageError(
            "The ONNX model acts differently from the policy, so it was not written. A policy "
            "that has its own `act` or `observe` cannot be exported."
        )
    return float(errors.max())


def _run(session: Any, policy: NetworkPolicy, feed: dict[str, np.ndarray]) -> np.ndarray:
    return policy.action_codec.join(list(map(torch.from_numpy, session.run(None, feed)))).numpy()


def _episode(policy: NetworkPolicy, steps: int, sentence: int) -> Episode:
    """Random observations, actions and rewards, with this one of the sentences that it knows."""
    generator = np.random.default_rng(0)
    observe, act = ActionRules(policy.observation_space), ActionRules(policy.action_space)
    drawn = stack([observe.random(generator) for _ in range(steps + 1)])
    actions = stack([act.random(generator) for _ in range(steps)])
    told = {source: each.sentences[sentence] for source, each in policy.language.inputs.items()}
    observations = build_tree(
        policy.observation_space,
        lambda path: np.full(steps + 1, told[path]) if path in told else leaf_at(drawn, path),
    )
    return Episode(observations, actions, generator.random(steps, np.float32), task=told.get(TASK))


def _feed(
    policy: NetworkPolicy, episode: Episode, generator: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    feed = _ports("observations", policy.packer.parts, episode.observations)
    for source, codes in policy.language.encode(episode.observations, episode.task).items():
        feed[_instruction_port(source)] = codes
    if has_memory(policy) and policy.reads_actions_and_rewards:
        feed |= _ports("actions", policy.action_codec.parts, episode.actions)
        feed["rewards"] = np.asarray(episode.rewards)
    if has_memory(policy) and policy.noise_shape:
        generator = generator or np.random.default_rng(0)
        feed["noise"] = generator.standard_normal(policy.noise_shape, np.float32)
    return feed


def _ports(name: str, parts: Sequence[PackedPart], tree: Tree) -> dict[str, np.ndarray]:
    return {".".join([name, *map(str, part.path)]): leaf_at(tree, part.path) for part in parts}
