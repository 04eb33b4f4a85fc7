"""A cache of which each rank holds a part."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvchat.backends.cache import Cache, CacheGroup
from kvchat.backends.torch_cache import DTYPES
from kvchat_weights.arrays import Array, as_tensor

from .world import World


class Piece(NamedTuple):
    """A rank's part of a range of slots."""

    within: slice  # of the range
    local: range  # the slots of its own cache


class CacheShard(Cache):
    """The whole cache, as every rank sees it. All must make the same calls; rank 0 gives and gets the contents."""

    local: Cache
    heads = kv_heads = slice(None)  # the heads that this rank holds
    has_own_heads = True  # False if an earlier rank holds the same

    def __init__(self, group: CacheGroup, slots: int, world: World) -> None:
        super().__init__(group, slots)
        self.world = world

    @abstractmethod
    def pieces(self, start: int, stop: int) -> Iterator[Piece]: ...

    def blank(self, slots: int, layers: slice = slice(None)) -> Tensor:
        group = self.group
        dtype = DTYPES.get(group.dtype, torch.float32)
        return torch.zeros(slots, len(list(group.layers)[layers]), 2, group.kv_heads, group.head_dim, dtype=dtype)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        content = self.blank(stop - start, layers)
        for within, local in self.pieces(start, stop) if self.has_own_heads else ():
            content[within, :, :, self.kv_heads] = self.local.read(local.start, local.stop, layers)
        return self.world.total(content)

    def write(self, start: int, content: Array) -> None:
        content = self.world.broadcast(self.blank(len(content)).copy_(as_tensor(content)))
        for within, local in self.pieces(start, start + len(content)):
            self.local.write(local.start, content[within, :, :, self.kv_heads])

    def clear(self, start: int, stop: int) -> None:
        for _, local in self.pieces(start, stop):
            self.local.clear(local.start, local.stop)
