"""The kernels' tiled cache (HeadCache in kernels.h), seen from Python as plain slots."""

from collections.abc import Iterator

import numpy as np

from kvchat.backends.cache import KV_STORAGE, Cache, CacheShape
from kvchat.backends.memory import lazy_zeros
from kvchat.core.kv_formats import dequantize_heads, quantize_heads
from kvchat_weights.arrays import Array, Numpy, as_numpy, convert, pad_to

from . import _core
from ._core import PANEL


class NativeCache(Cache):
    def __init__(self, shape: CacheShape, slots: int) -> None:
        super().__init__(shape, slots)
        dtype = KV_STORAGE[shape.dtype]
        tiles = -(-slots // PANEL)
        panels = -(-shape.stored_width // PANEL)
        codes = 2 * panels * PANEL * PANEL * dtype.itemsize
        used = shape.layers * shape.heads * (codes + (2 * PANEL * 4 if shape.is_quantized else 0))
        # Off a power of two, so that one head's tiles do not compete for the same cache sets.
        stride = used + 320
        self._tiles = lazy_zeros(tiles * stride, huge_pages=True).reshape(tiles, stride)
        self.handle = _core.Cache(self._tiles, _core.Format[shape.dtype], shape.layers, shape.heads, shape.head_dim)
        each_head = (tiles, shape.layers, shape.heads)
        heads = self._tiles[:, :used].reshape(*each_head, -1)
        halves = heads[..., :codes].view(dtype).reshape(*each_head, 2, panels, PANEL, PANEL)
        # Keys, values and, if quantised, their scales; each as [tile, slot, layer, head, panel, lane].
        self._planes = [np.moveaxis(halves[:, :, :, 0], 5, 1), np.moveaxis(halves[:, :, :, 1], 4, 1)]
        if shape.is_quantized:
            scales = heads[..., codes:].view(np.float32).reshape(*each_head, 2, PANEL, 1, 1)
            self._planes += [np.moveaxis(scales[:, :, :, half], 3, 1) for half in range(2)]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tile in a range of slots: its number, its part of the range, and where that part is in it."""
        if not 0 <= start <= stop <= self.slots:
            raise IndexError(f"slots {start} to {stop} are outside the cache")
        for tile in range(start // PANEL, -(-stop // PANEL)):
            first = max(start, tile * PANEL)
            last = min(stop, (tile + 1) * PANEL)
            yield tile, slice(first - start, last - start), slice(first - tile * PANEL, last - tile * PANEL)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Numpy:
        slots = [plane[0, 0, layers] for plane in self._planes[::2]]
        pairs = [np.empty((stop - start, len(slot), 2, *slot.shape[1:]), slot.dtype) for slot in slots]
        for tile, part, lanes in self._pieces(start, stop):
            for index, plane in enumerate(self._planes):
                pairs[index // 2][part, :, index % 2] = plane[tile, lanes, layers]
        content, *scales = (pair.reshape(*pair.shape[:4], pair.shape[4] * pair.shape[5]) for pair in pairs)
        if scales:
            content = dequantize_heads(content, scales[0], self.shape.head_dim)
        return content[..., : self.shape.head_dim]

    def write(self, start: int, content: Array) -> None:
        content = as_numpy(content)
        if self.shape.is_quantized:
            stored = list(quantize_heads(convert(content, np.float32), self.shape.dtype, PANEL))
        else:
            if self.shape.head_dim % PANEL:
                content = pad_to(convert(content, np.float32), PANEL)
            stored = [convert(content, KV_STORAGE[self.shape.dtype])]
        pairs = [each.reshape(each.shape[:4] + plane.shape[4:]) for each, plane in zip(stored, self._planes[::2])]
        for tile, part, lanes in self._pieces(start, start + len(content)):
            for index, plane in enumerate(self._planes):
                plane[tile, lanes] = pairs[index // 2][part, :, index % 2]

    def clear(self, start: int, stop: int) -> None:
        for tile, _, lanes in self._pieces(start, stop):
            if lanes == slice(0, PANEL):
                self._tiles[tile] = 0
            else:
                for plane in self._planes:
                    plane[tile, lanes] = np.zeros((), plane.dtype)

    def _gather_layer(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        heads, moved = np.nonzero(sources != targets)
        from_tiles, from_lanes = np.divmod(sources[heads, moved], PANEL)
        to_tiles, to_lanes = np.divmod(targets[moved], PANEL)
        for plane in self._planes:
            plane[to_tiles, to_lanes, layer, heads] = plane[from_tiles, from_lanes, layer, heads]

    def copy(self, source: int, target: int, count: int) -> None:
        if source % PANEL or target % PANEL or abs(target - source) < count:
            return super().copy(source, target, count)
        tiles, rest = divmod(count, PANEL)
        if min(source, target) < 0 or max(source, target) + count > self.slots:
            raise IndexError(f"{count} slots from {source} or {target} are outside the cache")
        self._tiles[target // PANEL :][:tiles] = self._tiles[source // PANEL :][:tiles]
        return super().copy(source + count - rest, target + count - rest, rest)
