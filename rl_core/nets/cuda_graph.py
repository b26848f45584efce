"""One recording of a tape on a GPU, which launches all of its kernels in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from .recording import Tensors


def capture(function: Callable[[Tensors], Tensors], inputs: Tensors) -> "CudaGraph | None":
    """None for a function that waits for the GPU, which a graph cannot hold."""
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            return CudaGraph(function, inputs)
    except RuntimeError:  # a fault of the function's own comes again when it is simply called
        torch.cuda.synchronize()
        return None


class CudaGraph:
    def __init__(self, function: Callable[[Tensors], Tensors], inputs: Tensors) -> None:
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self.graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            function(self.inputs)  # libraries choose their kernels and workspaces
            # A wait is found here, as one within the capture would leave the GPU's state unsound.
            with waits_refused():
                function(self.inputs)
        # The thread that reads batches ahead goes on meanwhile.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = {name: x.detach() for name, x in function(self.inputs).items()}

    def replay(self, inputs: Tensors) -> Tensors:
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.outputs


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all captures, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def waits_refused() -> Iterator[None]:
    """Whatever makes the host wait for the GPU raises RuntimeError."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
