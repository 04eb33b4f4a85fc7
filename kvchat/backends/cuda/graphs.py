"""CUDA graphs for decode: one for each bucket of shapes, over buffers that are updated in place."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from kvchat.backends.reference import Inputs
from kvchat.core.plan import Plan

from .decode import Staged


class Graph:
    def __init__(
        self,
        indices: Tensor,
        staged: dict[int | None, Staged],
        run: Callable[[Inputs], Tensor],
        device: torch.device,
        pool: Any,
    ) -> None:
        own = {window: [each.to(device, copy=True) for each in view.tensors] for window, view in staged.items()}
        attention = {window: view.bind(own[window]) for window, view in staged.items()}
        inputs = Inputs(indices.to(device, copy=True), torch.arange(indices.shape[1], device=device), attention)
        self.buffers = [inputs.indices, *(each for tensors in own.values() for each in tensors)]
        self.function = lambda: run(inputs)  # also keeps alive every tensor that the graph reads
        self._replay = _capture(self.function, pool) if device.type == "cuda" else None

    def __call__(self, tensors: list[Tensor]) -> Tensor:
        for buffer, tensor in zip(self.buffers, tensors, strict=True):
            # From pinned memory the host does not wait for the copy.
            buffer.copy_(tensor.pin_memory() if buffer.is_cuda else tensor, non_blocking=True)
        return (self._replay or self.function)()


def _capture(function: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    # Compiling and autotuning cannot be captured, so run first. A step may be repeated: it stores the same keys.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        logits = function()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class Graphs:
    def __init__(self, run: Callable[[Inputs], Tensor], scratch_slot: int, device: torch.device) -> None:
        self._run = run
        self._scratch_slot = scratch_slot
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.captured: dict[Hashable, Graph] = {}

    def step(self, plan: Plan, rows: int, staged: dict[int | None, Staged]) -> Tensor:
        padding = [0] * (rows - len(plan.tokens))
        slots = plan.slots + [self._scratch_slot] * len(padding)
        indices = torch.tensor([plan.tokens + padding, plan.positions + padding, slots])
        tensors = [indices, *(each for view in staged.values() for each in view.tensors)]
        key = (*(each.shape for each in tensors), *(view.constants for view in staged.values()))
        if key not in self.captured:
            self.captured[key] = Graph(indices, staged, self._run, self._device, self._pool)
        return self.captured[key](tensors)[: len(plan.tokens)].clone()  # the next replay overwrites its output
