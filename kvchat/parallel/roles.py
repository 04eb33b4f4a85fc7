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

from kvchat_weights import Checkpoint

from ..assemble import load_llama
from ..backends.base import AnyBackend, Cache, cache_shape
from ..errors import UsageError
from ..llama import Llama
from ..machine import format_bytes
from ..plan import Plan
from ..share import Share
from . import wire
from .group import Group
from .sequence import SequenceShard
from .shard import Shard
from .tensor import TensorShard


class Rank:
    """One rank's weights and shards. Each `_do_` method is an order that all ranks carry out together."""

    def __init__(self, group: Group, mode: str, checkpoint: Checkpoint, backend: AnyBackend, share: Share) -> None:
        self.group, self.mode, self._read = group, mode, Counter[str]()
        backend.has_collectives = True
        group.compute_on(backend.device)
        self.model = load_llama(checkpoint, backend, share=share, read=self._read)
        self._shards: dict[int, Shard] = {}

    def carry_out(self, name: str, *arguments: Any) -> Any:
        return getattr(self, f"_do_{name}")(*arguments)

    def _do_allocate(self, number: int, unused: list[int], slots: int, kv_dtype: str, slabs: int) -> Shard:
        for each in unused:
            del self._shards[each]
        if unused:
            gc.collect()
        kind = TensorShard if self.mode == "tensor" else SequenceShard
        shape = cache_shape(self.model.config, self.model.backend, kv_dtype)
        self._shards[number] = kind(self.model, self.group, shape, slots, slabs)
        return self._shards[number]

    def _do_run(self, number: int, plan: list[Any]) -> Tensor:
        return self._shards[number].run(wire.decode(plan, self._shards[number].heads))

    def _do_read(self, number: int, start: int, stop: int, first_layer: int, last_layer: int) -> Tensor:
        return self._shards[number].read(start, stop, slice(first_layer, last_layer))

    def _do_write(self, number: int, start: int, count: int, content: Tensor | None = None) -> None:
        self._shards[number].write(start, self._shards[number].blank(count) if content is None else content)

    def _do_clear(self, number: int, start: int, stop: int) -> None:
        self._shards[number].clear(start, stop)

    def _do_copy(self, number: int, source: int, target: int, count: int) -> None:
        self._shards[number].copy(source, target, count)

    def _do_measure(self, number: int) -> Tensor:
        """Bytes, as [layers, embeddings and cache, ranks]."""
        local, table = self._shards[number].local, torch.zeros(3, self.group.ranks, dtype=torch.int64)
        sizes = self._read["layers"], self._read["embeddings"], local.slots * local.shape.slot_bytes
        table[:, self.group.rank] = torch.tensor(sizes)
        return self.group.total(table)

    def order(self, *order: Any, unsent: tuple[Any, ...] = ()) -> Any:
        with self.group.ordering(*order):
            return self.carry_out(*order, *unsent)

    def follow(self) -> NoReturn:
        """The group ends the process when rank 0 is done."""
        while True:
            self.carry_out(*self.group.next_order())


class SplitCache(Cache):
    """What a strategy on rank 0 has for a cache."""

    def __init__(self, rank: Rank, number: int, shard: Shard) -> None:
        super().__init__(shard.shape, shard.slots)
        self._rank, self._number = rank, number
        self.local_fraction = shard.local.slots * shard.local.shape.slot_bytes / (self.slots * self.shape.slot_bytes)

    def run(self, plan: Plan) -> Tensor:
        logits: Tensor = self._rank.order("run", self._number, wire.encode(plan))
        return logits

    def read(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        content: Tensor = self._rank.order("read", self._number, start, stop, *layers.indices(self.shape.layers)[:2])
        return content

    def write(self, start: int, content: Tensor) -> None:
        self._rank.order("write", self._number, start, len(content), unsent=(content,))

    def clear(self, start: int, stop: int) -> None:
        self._rank.order("clear", self._number, start, stop)

    def copy(self, source: int, target: int, count: int) -> None:
        self._rank.order("copy", self._number, source, target, count)

    def describe(self) -> str:
        table = zip(("layers", "embeddings", "cache"), self._rank.order("measure", self._number).tolist())
        sizes = "; ".join(f"{name} {' + '.join(map(format_bytes, row))}" for name, row in table)
        return f"{self._rank.group.ranks} ranks, split by {self._rank.mode}: {sizes}."


class SplitLlama(Llama[Any, Any]):
    """Rank 0's weights, with caches that reach over all ranks."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(**vars(rank.model))
        self._rank, self._numbers, self._unused = rank, itertools.count(), list[int]()

    def with_cache(self, slots: int, kv_dtype: str, sequences: int = 1) -> tuple[Cache, Callable[[Plan], Tensor]]:
        number, unused = next(self._numbers), [self._unused.pop() for _ in range(len(self._unused))]
        cache = SplitCache(self._rank, number, self._rank.order("allocate", number, unused, slots, kv_dtype, sequences))
        weakref.finalize(cache, self._unused.append, number)  # an order from here could land inside another
        return cache, cache.run


def agreement(checkpoint: Checkpoint, backend: AnyBackend, mode: str) -> dict[str, str]:
    """What must be the same on every rank. One small tensor tells a fine-tuned model from its base."""
    norm = checkpoint.tensors.read("model.norm.weight").float().numpy().tobytes()
    return {
        "--model": hashlib.sha256(repr(checkpoint.config).encode() + norm).hexdigest(),
        "--parallel": mode,
        "--quantize": backend.quantize,
        "--device": backend.device.type,
    }


def require_agreement(own: dict[str, str], first: dict[str, str]) -> None:
    if differing := [flag for flag in own if own[flag] != first[flag]]:
        raise UsageError(f"This rank's {differing[0]} differs from rank 0's. Give every node the same.")
