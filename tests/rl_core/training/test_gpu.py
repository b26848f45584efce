"""What a GPU relies on. The tests marked `cuda` need one; the others show it on a CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from small_runs import (
    EXPERT_CASES,
    Checkpoints,
    cue_demos,
    mean_return,
    probe,
    random_demos,
    small,
    train_expert,
    train_student,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from demoflow.artifacts import DatasetWriter, load_policy, open_dataset, save_policy
from demoflow.rl_core.algorithms import learner_of
from demoflow.rl_core.base.episode import Episode, stack_frames
from demoflow.rl_core.data import resident
from demoflow.rl_core.data.training_data import TrainingData
from demoflow.rl_core.nets.cuda_graph import CudaGraph, waits_refused
from demoflow.rl_core.nets.images import StridedConv2d
from demoflow.rl_core.nets.networks import TwinMLP
from demoflow.rl_core.nets.tape import Tape

DISCRETE, CONTINUOUS = ("bc", "distill", "dt", "iql", "cql"), ("bc", "dt", "iql", "cql", "td3bc")
STUDENTS = [(algo, False) for algo in DISCRETE] + [(algo, True) for algo in CONTINUOUS]
STUDENTS += [("flow-matching", True)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def camera_demos(path, with_state):
    """Stacks of three frames, which the dataset stores singly."""
    generator, camera = np.random.default_rng(0), Box(0, 255, (3, 12, 12), np.uint8)
    space = Dict(camera=camera, mode=Discrete(4), state=Box(-9, 9, (2,))) if with_state else camera
    with DatasetWriter(path, space, Box(-1, 1, (2,)), frame_stack=3) as writer:
        for steps in (1, 7, 2, 12, 5):
            seen = stack_frames(generator.integers(256, size=(steps + 1, 12, 12), dtype="u1"), 3)
            if with_state:
                state = generator.random((steps + 1, 2), np.float32)
                seen = {"camera": seen, "mode": np.arange(steps + 1) % 4, "state": state}
            actions, rewards = generator.random((steps, 2), np.float32), generator.random(steps)
            writer.add(Episode(seen, actions, rewards, "truncated"))
    return open_dataset(path).table()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("algo", ["dt", "iql", "flow-matching"])
def test_resident_demos_give_the_batches_that_streamed_ones_do(
    algo, with_state, device, tmp_path, monkeypatch
):
    table, config = camera_demos(tmp_path / "demos", with_state), small(algo)
    streamed = TrainingData(table, config, 3)
    monkeypatch.setattr(resident, "free_bytes", lambda device: 10**9)
    monkeypatch.setattr(resident, "PIECE_BYTES", 1000)
    kept = TrainingData(table, config, 3, device)
    assert kept.resident and not streamed.resident
    frames = next(iter(kept.resident.columns.values()))
    assert (frames.shape, frames.dtype) == ((32, 12 * 12), torch.uint8)
    ours, theirs = (
        [*data.batches(range(5), slice(1, None, 2)), *data.held_out_batches()]
        for data in (kept, streamed)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("free", "fits"), [(2 * 32 * 144, True), (2 * 32 * 144 - 1, False)])
def test_demos_stay_on_the_device_if_they_take_half_of_what_is_free(
    free, fits, tmp_path, monkeypatch
):
    monkeypatch.setattr(resident, "free_bytes", lambda device: free)
    data = TrainingData(camera_demos(tmp_path / "demos", False), small("bc"), 0)
    assert bool(data.resident) == fits


class HostTensors(TorchDispatchMode):
    """Notes the kernels that take an array from the host, which a GPU would wait for."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.seen += [op for tensor in tensors if tensor.is_cpu and tensor.dim()]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("algo", "continuous"), STUDENTS)
def test_an_update_takes_nothing_from_the_host_and_reads_no_value(algo, continuous):
    """Meta tensors have no values, so to read one raises."""
    config = small(algo)
    data = TrainingData(cue_demos(continuous), config, 0)
    batch = {name: column.to("meta") for name, column in data.batch(0).items()}
    data.device = torch.device("meta")
    learner = learner_of(config)(config, data)
    with HostTensors() as host:
        for _ in range(2):  # TD3+BC's actor moves at every second update
            metrics = learner.update(batch)
    assert not host.seen
    assert all(value.is_meta for value in metrics.values() if isinstance(value, torch.Tensor))


@pytest.mark.cuda
@pytest.mark.parametrize(("algo", "continuous"), [*STUDENTS, ("dagger", False)])
def test_each_student_learns_on_a_gpu_and_loads_on_a_cpu(algo, continuous, tmp_path):
    env, demos = probe("Cue", continuous=continuous), cue_demos(continuous)
    teacher = train_student(small("bc"), demos, 0).policy
    expert = teacher if algo == "dagger" else None
    config = small(algo, updates=400, **({"labels_per_round": 20} if expert else {}))
    policy = train_student(config, demos, 0, env, "cuda", expert=expert).policy
    save_policy(policy, tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy")
    assert loaded.action_scale.is_cpu and policy.action_scale.is_cuda
    halfway = (random_demos(env, 40).returns().mean() + mean_return(env, teacher)) / 2
    assert min(mean_return(env, policy), mean_return(env, loaded)) > halfway


@pytest.mark.cuda
@pytest.mark.parametrize(("algo", "continuous"), EXPERT_CASES)
def test_each_expert_learns_on_a_gpu(algo, continuous):
    scaled = {"scale_values": True, "normalize_every": 500} if algo in ("dqn", "sac") else {}
    env, config = probe("Cue", continuous=continuous), small(algo, max_steps=3000, **scaled)
    on_cpu, on_gpu = (
        mean_return(env, train_expert(config, env, 0, d).policy) for d in ("cpu", "cuda")
    )
    assert on_gpu > (random_demos(env, 40).returns().mean() + on_cpu) / 2


@pytest.mark.cuda
def test_a_recurrent_student_which_no_graph_holds_learns_on_a_gpu():
    env, demos, config = probe("Cue"), cue_demos(), small("bc", recurrent=True, updates=300)
    on_cpu, on_gpu = (
        mean_return(env, train_student(config, demos, 0, device=d).policy) for d in ("cpu", "cuda")
    )
    assert on_gpu > (random_demos(env, 40).returns().mean() + on_cpu) / 2


@pytest.mark.cuda
def test_a_student_resumes_on_a_gpu():
    config, first = small("dt", dropout=0.1, precision="float32"), Checkpoints(save_at=37)
    unbroken = train_student(config, cue_demos(), 0, device="cuda", monitor=first)
    second = Checkpoints(state=first.state)
    resumed = train_student(config, cue_demos(), 0, device="cuda", monitor=second)
    assert resumed.metrics["resumed_from"] == 37
    weights = resumed.policy.state_dict(), unbroken.policy.state_dict()
    torch.testing.assert_close(*weights, rtol=0.05, atol=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize(("algo", "continuous"), STUDENTS)
def test_an_update_never_waits_for_the_gpu(algo, continuous):
    config = small(algo)
    data = TrainingData(cue_demos(continuous), config, 0, "cuda")
    learner = learner_of(config)(config, data)
    for batch in data.batches(range(4)):
        learner.update(batch)
    with waits_refused():
        metrics = [learner.update(batch) for batch in data.batches(range(4, 8))]
    assert all(np.isfinite(float(value)) for value in metrics[-1].values())


@pytest.mark.parametrize(("variable", "graphs"), [(None, 1), ("0", 0), ("1", 1)])
def test_cuda_graphs_are_captured_unless_switched_off(variable, graphs, monkeypatch):
    captured = []
    monkeypatch.setattr("demoflow.rl_core.nets.tape.capture", lambda *_: captured.append(1))
    monkeypatch.delenv("DEMOFLOW_CUDA_GRAPHS", raising=False)
    if variable:
        monkeypatch.setenv("DEMOFLOW_CUDA_GRAPHS", variable)
    on_gpu = SimpleNamespace(is_cuda=True, shape=())
    assert Tape(dict)({"x": on_gpu}) == {"x": on_gpu}
    assert len(captured) == graphs


@pytest.mark.cuda
@pytest.mark.parametrize("waits", [False, True])
def test_a_tape_is_a_cuda_graph_unless_its_function_waits(waits):
    tape = Tape(lambda batch: {"y": batch["x"] * (batch["x"].item() if waits else batch["x"])})
    squares = [tape({"x": torch.tensor([x], device="cuda")})["y"].item() for x in (2.0, 3.0)]
    assert squares == [4, 9]
    assert [isinstance(r, CudaGraph) for r in tape._recordings.values()] == [not waits]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("bc", {"shift": 2, "pooling": "spatial-softmax"}),
        ("bc", {"horizon": 3, "history": 2, "residual": True, "hidden": [32, 32], "jitter": 0.1}),
        ("flow-matching", {"shift": 2, "average_weights": 0.1}),
        ("dt", {"dropout": 0.1}),
        ("iql", {}),
        ("cql", {}),
        ("td3bc", {}),
    ],
)
def test_graphs_train_the_weights_that_plain_torch_does(algo, settings, tmp_path, monkeypatch):
    table, weights = camera_demos(tmp_path / "demos", True), {}
    config = small(algo, updates=20, precision="float32", **settings)
    for graphs in "01":
        monkeypatch.setenv("DEMOFLOW_CUDA_GRAPHS", graphs)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            weights[graphs] = train_student(config, table, 0, device="cuda").policy.state_dict()
    torch.testing.assert_close(weights["1"], weights["0"], rtol=1e-3, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [(84, 84), (96, 128), (50, 84)])
def test_a_strided_convolution_gives_on_a_gpu_what_it_does_on_a_cpu(size):
    torch.manual_seed(0)
    layer, images, results = StridedConv2d(3, 8, 8, 4).double(), torch.rand(2, 3, *size), []
    for device in ("cpu", "cuda"):
        maps = layer.to(device)(images.to(device, torch.float64))
        results.append([maps, *torch.autograd.grad(maps.square().sum(), layer.weight)])
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hidden", [(), (8,)])
def test_mixed_precision_does_not_round_values_whose_last_inputs_are_float32(hidden, device):
    """On CUDA, LayerNorm's outputs are."""
    critics = TwinMLP(3, hidden, layer_norm=True).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert critics(torch.ones(4, 3, device=device)).dtype == torch.float32
