"""Records the forward pass once as a list of kernel calls, and replays it for any plan in one call."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvchat.backends.base import Backend, BackendOps, Forward, SampleKernels
from kvchat.backends.cache import CacheGroup, layer_places
from kvchat.backends.memory import Arena
from kvchat.backends.threads import OneTorchThread
from kvchat.core.formats import Panels, Weight
from kvchat.core.plan import GroupPlan, Plan, RaggedView
from kvchat.core.wording import counted
from kvchat_weights.arrays import Array, as_numpy, as_tensor

from . import _core
from .cache import NativeCache
from .packing import Parts, lay_out, pack_parts
from .variants import VARIABLE, choose_variant

if TYPE_CHECKING:
    from torch import Tensor

Activation = _core.Activation
Vector = _core.Vector


class Recorder(_core.Program):
    """The operations are inherited, from csrc/operations.cpp."""

    def __init__(self, pool: _core.Pool, variant: str, caches: Sequence[NativeCache]) -> None:
        in_float32 = all(cache.group.dtype == "f32" for cache in caches)
        super().__init__(pool, variant, in_float32)
        self.functions: list[Callable[[Tensor], Tensor]] = []  # held here, where the garbage collector sees them
        for number, (group, layer, window) in layer_places(caches).items():
            cache = caches[group]
            view = layer if cache.group.is_pool else cache.group.windows.index(window)
            self.place(number, cache.handle, group, layer, view)

    def call(self, function: "Callable[[Tensor], Tensor]", x: Activation, width: int) -> Activation:
        self.functions.append(function)
        return self.call_back(len(self.functions) - 1, x, width)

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

    def pack_matrix(self, parts: Iterable[Weight], bias: Array | None) -> Parts:
        return pack_parts([self.lay_out(part) for part in parts], bias)

    def pack_vector(self, values: Array) -> Vector:
        return Vector(as_numpy(values))

    def allocate(self, group: CacheGroup, slots: int) -> NativeCache:
        return NativeCache(group, slots)

    def capture(self, forward: Forward[Parts, Vector], caches: Sequence[NativeCache]) -> Callable[[Plan], Array]:
        one_torch_thread = OneTorchThread()
        one_torch_thread.set_if_imported()
        recorder = Recorder(self._pool, self.variant, caches)
        ops: BackendOps[Activation, Parts, Vector] = recorder  # here mypy names any operation that is missing
        result = forward(ops)

        def replay(plan: Plan) -> Array:
            one_torch_thread.set_if_imported()
            inputs = _core.Pass(_int64(plan.tokens), _int64(plan.positions), _int64(plan.outputs))
            for group, cache in zip(plan.groups, caches, strict=True):
                _add_group(inputs, group, cache.group)
            if plan.recurrent:
                rows, journal = map(as_numpy, plan.recurrent.states)
                inputs.set_states(rows, journal, plan.recurrent.table())
            if plan.looked_up is not None:
                inputs.set_looked_up(plan.looked_up)
            logits = np.empty((len(plan.outputs), result.width), dtype=np.float32)
            recorder.run(inputs, result, logits, recorder.on_call)
            return logits

        return replay


def _add_group(inputs: _core.Pass, plan: GroupPlan, group: CacheGroup) -> None:
    """A pool has a view for each layer, and any other cache one for each window."""
    inputs.add_group(_int64(plan.slots))
    windows = [spec.window for spec in group.layers.values()] if group.is_pool else group.windows
    for layer, window in enumerate(windows):
        view = plan.views[window]
        if isinstance(view, RaggedView):
            inputs.add_head_pages(view.page_size, view.table[layer], view.lengths[layer], view.counts, view.window or 0)
            continue
        inputs.add_view()
        for segment in view.segments():
            inputs.add_segment(*segment)
    if plan.observed:
        inputs.observe(_int64(plan.observed.rows), plan.observed.queries)
    if plan.weighed:
        inputs.weigh(_int64(plan.weighed.first_rows), plan.weighed.greatest)


def _int64(values: list[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(values, dtype=np.int64).ravel()


def _masked(scores: NDArray[np.float32], bits: bytearray) -> NDArray[np.float32]:
    out = np.empty_like(scores)
    _core.mask(scores, np.frombuffer(bits, dtype=np.uint8), out)
    return out
