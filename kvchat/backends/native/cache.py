"""The kernels' tiled cache (HeadCache in kernels.h), seen from Python as plain slots."""

import math
from collections.abc import Iterator

import numpy as np

from kvchat.backends.cache import KV_STORAGE, Cache, CacheGroup
from kvchat.backends.memory import lazy_zeros
from kvchat.core.kv_formats import KV_BITS, KV_SCALES, dequantize_heads, quantize_heads
from kvchat_weights.arrays import Array, Numpy, as_numpy, convert, pad_to

from . import _core

PANEL = _core.PANEL


class NativeCache(Cache):
    def __init__(self, group: CacheGroup, slots: int) -> None:
        super().__init__(group, slots)
        layers = len(group.layers)
        dtype = KV_STORAGE[group.dtype]
        self._dim_multiple = 2 * PANEL if group.dtype == "q4" else PANEL
        padded_dim = group.head_dim + -group.head_dim % self._dim_multiple
        key_width, value_width = (padded_dim * bits // 8 for bits in KV_BITS.get(group.dtype, (8, 8)))
        # A tile's parts, each with its type, its shape, and which axis of that counts slots.
        parts = [(dtype, (1, key_width, PANEL), 2), (dtype, (value_width // PANEL, PANEL, PANEL), 1)]
        if group.is_quantized:
            parts += [(np.dtype(KV_SCALES[group.dtype]), (1, 1, PANEL), 2)] * 2
        sizes = [kind.itemsize * math.prod(size) for kind, size, _ in parts]
        tiles = -(-slots // PANEL)
        used = layers * group.kv_heads * sum(sizes)
        # The padding keeps the stride off a power of two, so that a head's tiles fall in different cache sets.
        stride = used + 320
        self._tiles = lazy_zeros(tiles * stride, huge_pages=True).reshape(tiles, stride)
        self.handle = _core.Cache(self._tiles, _core.Format[group.dtype], layers, group.kv_heads, group.head_dim)
        each_head = (tiles, layers, group.kv_heads)
        blocks = np.split(self._tiles[:, :used].reshape(*each_head, -1), np.cumsum(sizes), axis=-1)
        # Keys, values and, if quantised, their scales; each as [tile, slot, layer, head, panel, lane].
        self._planes = [
            np.moveaxis(block.view(kind).reshape(*each_head, *size), 3 + slot_axis, 1)
            for block, (kind, size, slot_axis) in zip(blocks, parts)
        ]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tile in a range of slots: its number, its part of the range, and where that part is in it."""
        if not 0 <= start <= stop <= self.slots:
            raise IndexError(f"slots {start} to {stop} are outside the cache")
        for tile in range(start // PANEL, -(-stop // PANEL)):
            first = max(start, tile * PANEL)
            last = min(stop, (tile + 1) * PANEL)
            yield tile, slice(first - start, last - start), slice(first - tile * PANEL, last - tile * PANEL)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Numpy:
        group = self.group
        parts = [np.empty((stop - start, *plane[0, 0, layers].shape), plane.dtype) for plane in self._planes]
        for tile, within, lanes in self._pieces(start, stop):
            for part, plane in zip(parts, self._planes):
                part[within] = plane[tile, lanes, layers]
        keys, values, *scales = (part.reshape(*part.shape[:3], math.prod(part.shape[3:])) for part in parts)
        if group.is_quantized:
            halves = zip((keys, values), scales, KV_BITS[group.dtype])
            keys, values = (dequantize_heads(*half, group.head_dim) for half in halves)
        return np.stack((keys[..., : group.head_dim], values[..., : group.head_dim]), axis=2)

    def write(self, start: int, content: Array) -> None:
        parts = self._as_stored(as_numpy(content))
        parts = [part.reshape(len(content), *plane.shape[2:]) for part, plane in zip(parts, self._planes)]
        for tile, within, lanes in self._pieces(start, start + len(content)):
            for part, plane in zip(parts, self._planes):
                plane[tile, lanes] = part[within]

    def _as_stored(self, content: Numpy) -> list[Numpy]:
        """An array for each plane."""
        group = self.group
        if group.is_quantized:
            halves = zip(np.moveaxis(convert(content, np.float32), 2, 0), KV_BITS[group.dtype])
            codes, scales = zip(*(quantize_heads(half, bits, self._dim_multiple) for half, bits in halves))
            return [*codes, *scales]
        if group.head_dim % PANEL:
            content = pad_to(convert(content, np.float32), PANEL)
        return list(np.moveaxis(convert(content, KV_STORAGE[group.dtype]), 2, 0))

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
