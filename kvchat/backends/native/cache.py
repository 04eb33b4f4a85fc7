"""The kernels' tiled cache (HeadCache in kernels.h), seen from Python as plain slots."""

from collections.abc import Iterator
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.base import KV_STORAGE, Cache, CacheShape
from kvchat.backends.memory import lazy_zeros
from kvchat.core.formats import quantize_heads

from . import _core
from ._core import PANEL


class NativeCache(Cache):
    def __init__(self, shape: CacheShape, slots: int) -> None:
        super().__init__(shape, slots)
        dtype = KV_STORAGE[shape.dtype]
        tiles = -(-slots // PANEL)
        panels = -(-shape.head_dim // PANEL)
        codes = 2 * panels * PANEL * PANEL * dtype.itemsize
        used = shape.layers * shape.heads * (codes + (2 * PANEL * 4 if shape.dtype == "q8" else 0))
        # Off a power of two, so that one head's tiles do not compete for the same cache sets.
        stride = used + 320
        self._tiles = lazy_zeros(tiles * stride, huge_pages=True).view(tiles, stride)
        self.handle = _core.Cache(
            self._tiles.numpy(), _core.Format[shape.dtype], shape.layers, shape.heads, shape.head_dim
        )
        heads = self._tiles[:, :used].view(tiles, shape.layers, shape.heads, -1)
        halves = torch.unflatten(heads[..., :codes].view(dtype), 3, (2, panels, PANEL, PANEL))
        # Keys, values and, for q8, their scales; each as [tile, slot, layer, head, panel, lane].
        self._planes = [halves[:, :, :, 0].movedim(5, 1), halves[:, :, :, 1].movedim(4, 1)]
        if shape.dtype == "q8":
            scales = torch.unflatten(heads[..., codes:].view(torch.float32), 3, (2, PANEL, 1, 1))
            self._planes += scales.movedim(4, 1).unbind(4)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tile in a range of slots: its number, its part of the range, and where that part is in it."""
        if not 0 <= start <= stop <= self.slots:
            raise IndexError(f"slots {start} to {stop} are outside the cache")
        for tile in range(start // PANEL, -(-stop // PANEL)):
            first = max(start, tile * PANEL)
            last = min(stop, (tile + 1) * PANEL)
            yield tile, slice(first - start, last - start), slice(first - tile * PANEL, last - tile * PANEL)

    def read(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        slots = [plane[0, 0, layers] for plane in self._planes[::2]]
        pairs = [slot.new_empty(stop - start, len(slot), 2, *slot.shape[1:]) for slot in slots]
        for tile, part, lanes in self._pieces(start, stop):
            for index, plane in enumerate(self._planes):
                pairs[index // 2][part, :, index % 2] = plane[tile, lanes, layers]
        return reduce(torch.mul, pairs).flatten(4)[..., : self.shape.head_dim]

    def write(self, start: int, content: Tensor) -> None:
        if padding := -self.shape.head_dim % PANEL:
            content = F.pad(content, (0, padding))
        stored = quantize_heads(content) if self.shape.dtype == "q8" else [content]
        pairs = [torch.unflatten(each, 4, plane.shape[4:]) for each, plane in zip(stored, self._planes[::2])]
        for tile, part, lanes in self._pieces(start, start + len(content)):
            for index, plane in enumerate(self._planes):
                plane[tile, lanes] = pairs[index // 2][part, :, index % 2]

    def clear(self, start: int, stop: int) -> None:
        for tile, _, lanes in self._pieces(start, stop):
            if lanes == slice(0, PANEL):
                self._tiles[tile].zero_()
            else:
                for plane in self._planes:
                    plane[tile, lanes].zero_()

    def copy(self, source: int, target: int, count: int) -> None:
        if source % PANEL or target % PANEL or abs(target - source) < count:
            return super().copy(source, target, count)
        tiles, rest = divmod(count, PANEL)
        self._tiles.narrow(0, target // PANEL, tiles).copy_(self._tiles.narrow(0, source // PANEL, tiles))
        return super().copy(source + count - rest, target + count - rest, rest)
