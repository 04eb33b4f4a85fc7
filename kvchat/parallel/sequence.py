"""--parallel sequence: every rank has all the weights, and one slice of each sequence's fixed cache.

    slab    | rank 0: a a a a a a | rank 1: a a A . . . | rank 2: . . . . . . |

Only the owner of a position writes it. Each rank attends over its slice, which gives a result and the log-sum-exp of
its scores; weighting the results by those is exactly softmax over all keys. An empty slice has the weight 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvchat.backends.attention import merge_partial
from kvchat.backends.base import Activation, Matrix, Vector
from kvchat.backends.cache import CacheGroup
from kvchat.backends.torch_cache import DTYPES
from kvchat.core.plan import GroupPlan, PartialView, Plan, Segment, View
from kvchat.models.llama import Model
from kvchat.models.shard import part
from kvchat_weights.arrays import as_tensor

from .cache_shard import CacheShard, Piece
from .world import World
from .wrapped import Wrapped


class SequenceOps(Wrapped[Activation, Matrix, Vector]):
    def attend(self, q: Activation, layer: int, sinks: Vector | None = None) -> Activation:
        assert sinks is None
        mixer = self.model.config.attention_layers[layer]
        own = self.ops.attend_partly(q, layer)
        return self.ops.call(partial(self._merge, mixer.heads), own, mixer.heads * mixer.head_dim)

    def _merge(self, heads: int, own: Tensor) -> Tensor:
        merged = merge_partial(self.world.stack(own).unflatten(2, (heads, -1)))
        return merged[..., :-1].flatten(1).to(DTYPES[self.model.backend.precision])


class SequenceCacheShard(CacheShard):
    def __init__(self, model: Model, world: World, group: CacheGroup, slots: int, slabs: int) -> None:
        super().__init__(group, slots, world)
        self._capacity = -(-slots // slabs)
        self._columns = part(self._capacity, world.ranks, world.rank)
        self.local = model.backend.allocate(group, max(slabs * len(self._columns), 1))

    def _locate(self, slots: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which of them this rank owns, and where it would keep each."""
        slab, column = np.divmod(slots, self._capacity)
        owned = (column >= self._columns.start) & (column < self._columns.stop)
        return owned, slab * len(self._columns) + column - self._columns.start

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        for slab in range(start // self._capacity, -(-stop // self._capacity)):
            begins = slab * self._capacity + self._columns.start
            first = max(start, begins)
            last = min(stop, begins + len(self._columns))
            if first < last:
                shift = slab * len(self._columns) - begins
                yield Piece(slice(first - start, last - start), range(first + shift, last + shift))

    def own_part(self, plan: GroupPlan) -> GroupPlan:
        owned, local = self._locate(np.array(plan.slots))
        slots = np.where(owned, local, self.local.nowhere).tolist()
        return GroupPlan(slots, {window: self._own_view(cast(View, view)) for window, view in plan.views.items()})

    def _own_view(self, view: View) -> PartialView:
        return PartialView([*map(self._own_keys, view.segments())])

    def _own_keys(self, segment: Segment) -> Segment:
        owned, local = self._locate(segment.slots)
        masked = owned[len(owned) - segment.mask.shape[2] :]
        return Segment(local[owned], np.ascontiguousarray(segment.mask[:, :, masked]))


def capture(model: Model, world: World, caches: list[SequenceCacheShard]) -> Callable[[Plan], Tensor]:
    """The function that gives rank 0 a plan's logits."""
    local = [cache.local for cache in caches]
    forward = model.backend.capture(lambda ops: SequenceOps(ops, model, world).forward(), local)

    def run(plan: Plan) -> Tensor:
        groups = [cache.own_part(whole) for cache, whole in zip(caches, plan.groups)]
        return as_tensor(forward(replace(plan, groups=groups, outputs=[] if world.rank else plan.outputs)))

    return run
