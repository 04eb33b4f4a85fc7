"""Records the forward pass once as a list of kernel calls, and replays it for any plan in one call."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvchat.backends.base import Backend, BackendOps, Forward, SampleKernels
from kvchat.backends.cache import CacheGroup, layer_places
from kvchat.backends.memory import Arena
from kvchat.backends.threads import OneTorchThread
from kvchat.core.formats import Panels, Weight
from kvchat.core.plan import Plan
from kvchat.core.wording import counted
from kvchat_weights.arrays import Array, as_numpy, as_tensor
from kvchat_weights.config import Gain

from . import _core
from .cache import NativeCache
from .packing import Parts, lay_out, pack_parts
from .variants import VARIABLE, choose_variant

if TYPE_CHECKING:
    from torch import Tensor

Activation = _core.Activation
Vector = _core.Vector


class Recorder(BackendOps[Activation, Parts, Vector]):
    def __init__(self, program: _core.Program, caches: Sequence[NativeCache]) -> None:
        self.program = program
        self.caches = caches
        self.places = layer_places(caches)
        self.functions: list[Callable[[Tensor], Tensor]] = []  # held here, where the garbage collector sees them

    def embed(self, table: Parts) -> Activation:
        return self.program.embed(table[0])

    def angles(self, frequencies: Vector, amplitude: float) -> Activation:
        return self.program.angles(frequencies, amplitude)

    def norm(self, x: Activation, weight: Vector, eps: float) -> Activation:
        return self.program.norm(x, weight, eps)

    def add_norm(self, x: Activation, weight: Vector, eps: float, residual: Activation) -> Activation:
        return self.program.norm(x, weight, eps, residual)

    def scale(self, x: Activation, gain: Gain) -> Activation:
        return self.program.scale(x, *gain)

    def cap(self, x: Activation, limit: float) -> Activation:
        return self.program.cap(x, limit)

    def linear(self, x: Activation, matrix: Parts, residual: Activation | None = None) -> Activation:
        return self.program.linear(x, matrix, residual, _core.Gate.none)

    def gated_linear(self, x: Activation, matrix: Parts, activation: str = "silu") -> Activation:
        return self.program.linear(x, matrix, None, _core.Gate[activation])

    def rotate_and_store(
        self, qkv: Activation, angles: Activation | None, layer: int, norms: tuple[Vector, Vector] | None, eps: float
    ) -> Activation:
        q_norm, k_norm = norms or (None, None)
        group, within, _ = self.places[layer]
        cache = self.caches[group].handle
        return self.program.rotate_and_store(qkv, angles, cache, group, within, q_norm, k_norm, eps)

    def attend(self, q: Activation, layer: int, partly: bool = False) -> Activation:
        group, within, window = self.places[layer]
        cache = self.caches[group]
        return self.program.attend(q, cache.handle, group, within, cache.group.windows.index(window), partly)

    def attend_partly(self, q: Activation, layer: int) -> Activation:
        return self.attend(q, layer, partly=True)

    def select_outputs(self, x: Activation) -> Activation:
        return self.program.select_outputs(x)

    def call(self, function: "Callable[[Tensor], Tensor]", x: Activation, width: int) -> Activation:
        self.functions.append(function)
        return self.program.call(len(self.functions) - 1, x, width)

    def on_call(self, number: int, x: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        out[:] = self.functions[number](as_tensor(x)).numpy()


class NativeBackend(Backend[Parts, Vector, NativeCache]):
    name = "native"

    def __init__(self, threads: int, variant: str | None = None) -> None:
        self.threads = threads
        self.variant = variant or choose_variant()
        self.sample_kernels = SampleKernels(_masked, partial(_core.sample, self.variant))
        self._pool = _core.Pool(threads)
        self.lay_out: Callable[[Weight], Panels] = partial(lay_out, Arena(), self._pool)

    def describe(self) -> str:
        forced = f"; {VARIABLE} is set" if os.environ.get(VARIABLE) else ""
        return f"{self.variant} kernels, {counted(self.threads, 'thread')}{forced}"

    def pack_matrix(self, parts: list[Weight], bias: Array | None, gated: bool) -> Parts:
        return pack_parts([self.lay_out(part) for part in parts], bias)

    def pack_vector(self, values: Array) -> Vector:
        return Vector(as_numpy(values))

    def allocate(self, group: CacheGroup, slots: int) -> NativeCache:
        return NativeCache(group, slots)

    def capture(self, forward: Forward[Parts, Vector], caches: Sequence[NativeCache]) -> Callable[[Plan], Array]:
        one_torch_thread = OneTorchThread()
        one_torch_thread.set_if_imported()
        recorder = Recorder(_core.Program(self._pool, self.variant), caches)
        result = forward(recorder)

        def replay(plan: Plan) -> Array:
            one_torch_thread.set_if_imported()
            inputs = _core.Pass(_int64(plan.tokens), _int64(plan.positions), _int64(plan.outputs))
            for group, cache in zip(plan.groups, caches, strict=True):
                inputs.add_group(_int64(group.slots))
                for window in cache.group.windows:
                    inputs.add_view()
                    for segment in group.views[window].segments():
                        inputs.add_segment(*segment)
                if group.observed:
                    inputs.observe(_int64(group.observed.rows), group.observed.queries)
            logits = np.empty((len(plan.outputs), result.width), dtype=np.float32)
            recorder.program.run(inputs, result, logits, recorder.on_call)
            return logits

        return replay


def _int64(values: list[int]) -> NDArray[np.int64]:
    return np.array(values, dtype=np.int64)


def _masked(scores: NDArray[np.float32], bits: bytearray) -> NDArray[np.float32]:
    out = np.empty_like(scores)
    _core.mask(scores, bits, out)
    return out
