"""CUDA graphs: a function is recorded once for each shape of its inputs, which are then updated in place."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], object]
Outside = Callable[[Step], None]  # runs a step that no graph may hold, in its place between two
Function = Callable[[Outside], Tensor]


class Buffers:
    """Copies of host tensors on the device, which one transfer updates."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        sizes = [each.nbytes + -each.nbytes % 128 for each in tensors]  # kernels are compiled for aligned pointers
        self._starts = [0, *accumulate(sizes)]
        self._bytes = torch.empty(self._starts[-1], dtype=torch.uint8, device=device)
        self.tensors = self._views(self._bytes, tensors)

    def _views(self, block: Tensor, like: list[Tensor]) -> list[Tensor]:
        pieces = [block[start : start + each.nbytes] for start, each in zip(self._starts, like)]
        return [piece.view(each.dtype).view(each.shape) for piece, each in zip(pieces, like)]

    def upload(self, tensors: list[Tensor]) -> None:
        # From pinned memory the host does not wait, and torch does not reuse the block until it has been read.
        staging = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
        for place, tensor in zip(self._views(staging, tensors), tensors, strict=True):
            place.copy_(tensor)
        self._bytes.copy_(staging, non_blocking=True)


class Graphs:
    """They share one pool of memory, so running any of them overwrites the results of all."""

    def __init__(self, device: torch.device) -> None:
        self._is_real = can_capture(device)
        self._stream: Any = None
        self._pool: Any = None
        self._recorded: dict[Hashable, tuple[list[Step], Tensor]] = {}

    def run(self, key: Hashable, function: Function) -> Tensor:
        """Under one key, `function` must always do the same to the same tensors, and keep them alive."""
        if not self._is_real:
            return function(_at_once)
        if key in self._recorded:
            steps, result = self._recorded[key]
            for step in steps:
                step()
            return result
        with self._on_own_stream():
            result = function(_at_once)  # also compiles, which no capture allows
            try:
                self._recorded[key] = self._record(function)
            except BaseException:
                # Whenever the broken graph is destroyed, it takes its stream's cuBLAS workspace with it.
                self._recorded.clear()
                self._pool = None
                self._stream = None
                raise
        return result

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """It is always the same stream, since a pool is reused only on one, and each costs a cuBLAS workspace.

        No other Graphs shares it, because destroying a graph frees the workspace of its stream.
        """
        own = self._stream = self._stream or torch.cuda.Stream()
        usual = torch.cuda.current_stream()
        own.wait_stream(usual)
        try:
            with torch.cuda.stream(own):
                yield
        finally:
            usual.wait_stream(own)

    def _record(self, function: Function) -> tuple[list[Step], Tensor]:
        steps: list[Step] = []
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with _collector_paused(), ExitStack() as capturing:

            def begin() -> None:
                graph = torch.cuda.CUDAGraph()
                steps.append(graph.replay)
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                capturing.callback(graph.capture_end)

            def outside(step: Step) -> None:
                capturing.close()
                steps.append(step)
                begin()

            begin()
            result = function(outside)
        return steps, result


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _at_once(step: Step) -> None:
    step()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage collector might destroy some unreachable graph, and that breaks a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
