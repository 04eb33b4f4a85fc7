"""Rank 0 gives an order for each use of a cache, and the other ranks carry it out with it.

Strategies, sampling and text exist on rank 0 alone, so all of them work here without knowing.
"""

import gc
import hashlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend, cache_shape
from kvchat.backends.cache import Cache
from kvchat.core.errors import UsageError
from kvchat.core.plan import Plan
from kvchat.models.llama import Llama
from kvchat.models.load_weights import load_llama
from kvchat.models.shard import Shard, cache_parts
from kvchat.system.machine import format_bytes
from kvchat_weights import Checkpoint
from kvchat_weights.arrays import Array

from . import wire
from .cache_shard import CacheShard
from .group import Group, joined
from .sequence import SequenceCacheShard
from .tensor import TensorCacheShard


class Rank:
    """One rank's weights and caches. Each `_do_` method is an order that all ranks carry out together."""

    def __init__(
        self, group: Group, mode: str, checkpoint: Checkpoint, backend: AnyBackend, quantize: str, shard: Shard
    ) -> None:
        self.group = group
        self.mode = mode
        self._shard = shard
        self._read = Counter[str]()
        backend.has_collectives = True
        group.compute_on(backend.device)
        self.model = load_llama(checkpoint, backend, quantize, shard=shard, read=self._read)
        self._caches: dict[int, CacheShard] = {}
        self.unused: list[int] = []  # on rank 0: caches to free before the next order

    def carry_out(self, name: str, *arguments: Any) -> Any:
        return getattr(self, f"_do_{name}")(*arguments)

    def _do_free(self, number: int) -> None:
        del self._caches[number]
        gc.collect()

    def _do_room(self) -> float:
        """The bytes of the largest cache whose every part would fit."""
        backend = self.model.backend
        rooms = torch.zeros(self.group.ranks)
        # All have loaded once this returns, and NCCL has taken its buffers.
        self.group.sum(torch.zeros(1, device=backend.device)).item()
        parts = cache_parts(self._shard, self.mode, self.group.ranks)
        rooms[self.group.rank] = self.model.room_for_cache() * parts
        return float(self.group.total(rooms).min())

    def _do_allocate(self, number: int, slots: int, kv_dtype: str, slabs: int) -> CacheShard:
        kind = TensorCacheShard if self.mode == "tensor" else SequenceCacheShard
        shape = cache_shape(self.model.config, self.model.backend, kv_dtype)
        self._caches[number] = kind(self.model, self.group, shape, slots, slabs)
        return self._caches[number]

    def _do_run(self, number: int, plan: list[Any]) -> Tensor:
        return self._caches[number].run(wire.decode(plan, self._caches[number].heads))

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
        table = torch.zeros(3, self.group.ranks, dtype=torch.int64)
        cached = sum(each.local.slots * each.local.shape.slot_bytes for each in self._caches.values())
        table[:, self.group.rank] = torch.tensor([self._read["layers"], self._read["embeddings"], cached])
        return self.group.total(table)

    def order(self, *order: Any, unsent: tuple[Any, ...] = ()) -> Any:
        while self.unused and order[0] != "free":
            self.order("free", self.unused.pop())
        with self.group.ordering(*order):
            return self.carry_out(*order, *unsent)

    def follow(self) -> NoReturn:
        """The group ends the process when rank 0 is done."""
        while True:
            self.carry_out(*self.group.next_order())


class SplitCache(Cache):
    """The cache that a strategy on rank 0 sees. Each call becomes an order to all ranks."""

    def __init__(self, rank: Rank, number: int, own: CacheShard) -> None:
        super().__init__(own.shape, own.slots)
        self._rank = rank
        self._number = number

    def run(self, plan: Plan) -> Tensor:
        logits: Tensor = self._rank.order("run", self._number, wire.encode(plan))
        return logits

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        content: Tensor = self._rank.order("read", self._number, start, stop, *layers.indices(self.shape.layers)[:2])
        return content

    def write(self, start: int, content: Array) -> None:
        self._rank.order("write", self._number, start, len(content), unsent=(content,))

    def clear(self, start: int, stop: int) -> None:
        if self._rank.group.in_step:  # else this is the clean-up after a failed pass, whose own error matters
            self._rank.order("clear", self._number, start, stop)

    def copy(self, source: int, target: int, count: int) -> None:
        self._rank.order("copy", self._number, source, target, count)


class SplitLlama(Llama[Any, Any]):
    """Rank 0's weights, with caches that reach over all ranks."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(**vars(rank.model))
        self._rank = rank
        self._numbers = itertools.count()

    def with_cache(self, slots: int, kv_dtype: str, sequences: int = 1) -> tuple[Cache, Callable[[Plan], Tensor]]:
        number = next(self._numbers)
        cache = SplitCache(self._rank, number, self._rank.order("allocate", number, slots, kv_dtype, sequences))
        # A finaliser may run in the middle of an order, so it only notes the cache, to be freed before the next.
        weakref.finalize(cache, self._rank.unused.append, number)
        return cache, cache.run

    def room_for_cache(self) -> float:
        return float(self._rank.order("room"))

    def describe(self) -> str:
        table = zip(("layers", "embeddings", "cache"), self._rank.order("measure").tolist())
        sizes = "; ".join(f"{name} {' + '.join(map(format_bytes, row))}" for name, row in table)
        return f"{self._rank.group.ranks} ranks, split by {self._rank.mode}: {sizes}."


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
