"""Rank 0 gives an order for each use of a cache, and the other ranks carry it out with it.

Strategies, sampling and text exist on rank 0 alone, so all of them work here without knowing.
"""

import gc
import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.backends.cache import Cache, CacheGroup
from kvchat.core.errors import UsageError
from kvchat.core.plan import Plan
from kvchat.models.llama import Llama
from kvchat.models.load_weights import load_llama
from kvchat.models.shard import Shard, cache_parts
from kvchat.system.machine import format_bytes
from kvchat_weights import Checkpoint
from kvchat_weights.arrays import Array

from . import sequence, tensor, wire
from .cache_shard import CacheShard
from .world import World, joined

# For each --parallel: what makes a rank's part of a cache, and what captures a pass over such parts.
_MODES: dict[str, tuple[Callable[..., CacheShard], Callable[..., Callable[[Plan], Tensor]]]] = {
    "tensor": (tensor.TensorCacheShard, tensor.capture),
    "sequence": (sequence.SequenceCacheShard, sequence.capture),
}


class Rank:
    """One rank's weights and caches. Each `_do_` method is an order that all ranks carry out together."""

    def __init__(
        self, world: World, mode: str, checkpoint: Checkpoint, backend: AnyBackend, quantize: str, shard: Shard
    ) -> None:
        self.world = world
        self.mode = mode
        self._allocate, self._capture = _MODES[mode]
        self._cache_parts = cache_parts(shard, mode, world.ranks)
        self._read = Counter[str]()
        backend.has_collectives = True
        world.compute_on(backend.device)
        self.model = load_llama(checkpoint, backend, quantize, shard=shard, read=self._read)
        self._caches: dict[int, CacheShard] = {}
        self._forwards: dict[int, Callable[[list[Any]], Tensor]] = {}
        self._numbers = itertools.count()
        self._unused: list[int] = []  # on rank 0: what to free before the next order

    def number_for(self, handle: object) -> int:
        """On rank 0. Names a cache or a forward pass in orders, until its handle is dropped."""
        number = next(self._numbers)
        # A finaliser may run in the middle of an order, so it only notes the number.
        weakref.finalize(handle, self._unused.append, number)
        return number

    def carry_out(self, name: str, *arguments: Any) -> Any:
        return getattr(self, f"_do_{name}")(*arguments)

    def _do_free(self, number: int) -> None:
        self._caches.pop(number, None)
        self._forwards.pop(number, None)
        gc.collect()

    def _do_room(self) -> float:
        """The bytes of the largest cache whose every part would fit."""
        backend = self.model.backend
        rooms = torch.zeros(self.world.ranks)
        # All have loaded once this returns, and NCCL has taken its buffers.
        self.world.sum(torch.zeros(1, device=backend.device)).item()
        rooms[self.world.rank] = self.model.room_for_cache() * self._cache_parts
        return float(self.world.total(rooms).min())

    def _do_allocate(self, number: int, layers: list[int], kv_dtype: str, slots: int, slabs: int) -> None:
        group = CacheGroup({layer: self.model.config.attention_layers[layer] for layer in layers}, kv_dtype)
        self._caches[number] = self._allocate(self.model, self.world, group, slots, slabs)

    def _do_capture(self, number: int, cache_numbers: list[int]) -> None:
        caches = [self._caches[each] for each in cache_numbers]
        forward = self._capture(self.model, self.world, caches)
        self._forwards[number] = lambda plan: forward(wire.decode(plan, [cache.heads for cache in caches]))

    def _do_run(self, number: int, plan: list[Any]) -> Tensor:
        return self._forwards[number](plan)

    def _do_read(self, number: int, start: int, stop: int, first_layer: int, last_layer: int) -> Tensor:
        return self._caches[number].read(start, stop, slice(first_layer, last_layer))

    def _do_write(self, number: int, start: int, count: int, content: Tensor | None = None) -> None:
        self._caches[number].write(start, self._caches[number].blank(count) if content is None else content)

    def _do_clear(self, number: int, start: int, stop: int) -> None:
        self._caches[number].clear(start, stop)

    def _do_copy(self, number: int, source: int, target: int, count: int) -> None:
        self._caches[number].copy(source, target, count)

    def _do_measure(self) -> Tensor:
        """Bytes, as [layers, embeddings and cache, ranks]."""
        table = torch.zeros(3, self.world.ranks, dtype=torch.int64)
        cached = sum(each.local.slots * each.local.group.slot_bytes for each in self._caches.values())
        table[:, self.world.rank] = torch.tensor([self._read["layers"], self._read["embeddings"], cached])
        return self.world.total(table)

    def order(self, *order: Any, unsent: tuple[Any, ...] = ()) -> Any:
        while self._unused and order[0] != "free":
            self.order("free", self._unused.pop())
        with self.world.ordering(*order):
            return self.carry_out(*order, *unsent)

    def follow(self) -> NoReturn:
        """The world ends the process when rank 0 is done."""
        while True:
            self.carry_out(*self.world.next_order())


class SplitCache(Cache):
    """The cache that a strategy on rank 0 sees. Each call becomes an order to all ranks."""

    def __init__(self, rank: Rank, group: CacheGroup, slots: int, sequences: int) -> None:
        super().__init__(group, slots)
        self._rank = rank
        self.number = rank.number_for(self)
        rank.order("allocate", self.number, list(group.layers), group.dtype, slots, sequences)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        first_layer, last_layer, _ = layers.indices(len(self.group.layers))
        content: Tensor = self._rank.order("read", self.number, start, stop, first_layer, last_layer)
        return content

    def write(self, start: int, content: Array) -> None:
        self._rank.order("write", self.number, start, len(content), unsent=(content,))

    def clear(self, start: int, stop: int) -> None:
        if self._rank.world.in_step:  # else this is the clean-up after a failed pass, whose own error matters
            self._rank.order("clear", self.number, start, stop)

    def copy(self, source: int, target: int, count: int) -> None:
        self._rank.order("copy", self.number, source, target, count)


class SplitLlama(Llama[Any, Any]):
    """Rank 0's weights, with caches that reach over all ranks."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(**vars(rank.model))
        self._rank = rank

    def allocate(self, group: CacheGroup, slots: int, sequences: int = 1) -> SplitCache:
        return SplitCache(self._rank, group, slots, sequences)

    def capture(self, caches: Sequence[Any]) -> Callable[[Plan], Tensor]:
        rank = self._rank

        def run(plan: Plan) -> Tensor:
            logits: Tensor = rank.order("run", number, wire.encode(plan))
            return logits

        number = rank.number_for(run)
        rank.order("capture", number, [cache.number for cache in caches])
        return run

    def room_for_cache(self) -> float:
        return float(self._rank.order("room"))

    def describe(self) -> str:
        table = zip(("layers", "embeddings", "cache"), self._rank.order("measure").tolist())
        sizes = "; ".join(f"{name} {' + '.join(map(format_bytes, row))}" for name, row in table)
        return f"{self._rank.world.ranks} ranks, split by {self._rank.mode}: {sizes}."


def lead(mode: str, checkpoint: Checkpoint, backend: AnyBackend, quantize: str, shard: Shard) -> SplitLlama:
    """Has the other ranks load their shards, while it loads its own."""
    with joined().ordering(checkpoint.name, checkpoint.config.reach, agreement(checkpoint, backend, quantize, mode)):
        pass  # loading needs no collective, so Ctrl-C may stop it
    return SplitLlama(Rank(joined(), mode, checkpoint, backend, quantize, shard))


def agreement(checkpoint: Checkpoint, backend: AnyBackend, quantize: str, mode: str) -> dict[str, str]:
    """What must be the same on every rank. One small tensor tells a fine-tuned model from its base."""
    norm = checkpoint.tensors.floats("model.norm.weight").tobytes()
    return {
        "--model": hashlib.sha256(repr(checkpoint.config).encode() + norm).hexdigest(),
        "--parallel": mode,
        "--quantize": quantize,
        "--device": backend.device.type,
    }


def require_agreement(own: dict[str, str], first: dict[str, str]) -> None:
    if differing := [flag for flag in own if own[flag] != first[flag]]:
        raise UsageError(f"This rank's {differing[0]} differs from rank 0's. Give every node the same.")
