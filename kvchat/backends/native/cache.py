"""The kernels' tiled cache (HeadCache in kernels.h), seen from Python as plain slots."""

import math

import numpy as np

from kvchat.backends.cache import KV_STORAGE, Cache, CacheGroup
from kvchat.backends.memory import give_back, lazy_zeros
from kvchat.core.formats import RUN
from kvchat.core.kv_formats import KV_BITS, KV_SCALES, dequantize_heads, pack_codes, quantize_heads, unpack_codes
from kvchat_weights.arrays import Array, Numpy, as_numpy, convert, pad_to

from . import _core

PANEL = _core.PANEL
_PACKS = {"q8": 2, "q4": 4}  # the codes that a dot-product instruction takes together
_Index = tuple[Numpy, Numpy, Numpy]  # of tiles, packs and slots


class NativeCache(Cache):
    def __init__(self, group: CacheGroup, slots: int) -> None:
        super().__init__(group, slots)
        layers, heads = group.slot_shape
        dtype = KV_STORAGE[group.dtype]
        pack = self._pack = _PACKS.get(group.dtype, 1)
        self._dim_multiple = RUN if group.dtype == "q4" else PANEL
        padded_dim = group.head_dim + -group.head_dim % self._dim_multiple
        key_width, value_width = (padded_dim * bits // 8 for bits in KV_BITS.get(group.dtype, (8, 8)))
        # A tile's parts, each with its type, its shape, and the two axes of that which count packs and their slots.
        parts = [
            (dtype, (key_width // pack, PANEL // pack, pack, pack), (1, 2)),
            (dtype, (value_width // PANEL, PANEL // pack, PANEL, pack), (1, 3)),
        ]
        if group.is_quantized:
            parts += [(np.dtype(KV_SCALES[group.dtype]), (1, PANEL // pack, pack, 1), (1, 2))] * 2
        sizes = [kind.itemsize * math.prod(size) for kind, size, _ in parts]
        tiles = -(-slots // PANEL)
        used = layers * heads * sum(sizes)
        # The padding keeps the stride off a power of two, so that a head's tiles fall in different cache sets.
        stride = used + (64 if group.is_pool else 320)
        self._tiles = lazy_zeros(tiles * stride, huge_pages=True).reshape(tiles, stride)
        shape = (len(group.layers), group.kv_heads, group.head_dim)
        self.handle = _core.Cache(self._tiles, _core.Format[group.dtype], *shape, is_pool=group.is_pool)
        each_head = (tiles, layers, heads)
        blocks = np.split(self._tiles[:, :used].reshape(*each_head, -1), np.cumsum(sizes), axis=-1)
        # Keys, values and, if quantised, their scales; each as [tile, pack, slot, layer, head, two axes of dims].
        self._planes = [
            np.moveaxis(block.view(kind).reshape(*each_head, *size), np.add(3, slot_axes), (1, 2))
            for block, (kind, size, slot_axes) in zip(blocks, parts)
        ]

    def _index(self, slots: Numpy) -> _Index:
        """Where these are in a plane."""
        return slots // PANEL, *np.divmod(slots % PANEL, self._pack)

    def _range(self, start: int, stop: int) -> Numpy:
        if not 0 <= start <= stop <= self.slots:
            raise IndexError(f"slots {start} to {stop} are outside the cache")
        return np.arange(start, stop)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Numpy:
        return self.take(self._range(start, stop), layers)

    def take(self, slots: Numpy, layers: slice = slice(None)) -> Numpy:
        group = self.group
        index = self._index(slots)
        parts = [plane[*index, layers] for plane in self._planes]
        keys, values, *scales = (part.reshape(*part.shape[:3], math.prod(part.shape[3:])) for part in parts)
        if group.is_quantized:
            keys, values = (
                dequantize_heads(_unpack_runs(codes, bits), scale, bits, group.head_dim)
                for codes, scale, bits in zip((keys, values), scales, KV_BITS[group.dtype])
            )
        return np.stack((keys[..., : group.head_dim], values[..., : group.head_dim]), axis=2)

    def write(self, start: int, content: Array) -> None:
        self.put(self._range(start, start + len(content)), content)

    def put(self, slots: Numpy, content: Array, layers: slice = slice(None)) -> None:
        index = self._index(slots)
        for part, plane in zip(self._as_stored(as_numpy(content)), self._planes):
            own = plane[:, :, :, layers]
            own[index] = part.reshape(len(slots), *own.shape[3:])

    def _as_stored(self, content: Numpy) -> list[Numpy]:
        """An array for each plane."""
        group = self.group
        if group.is_quantized:
            halves = zip(np.moveaxis(convert(content, np.float32), 2, 0), KV_BITS[group.dtype])
            codes, scales = zip(*(quantize_heads(half, bits, self._dim_multiple) for half, bits in halves))
            return [*map(_pack_runs, codes, KV_BITS[group.dtype]), *scales]
        if group.head_dim % PANEL:
            content = pad_to(convert(content, np.float32), PANEL)
        return list(np.moveaxis(convert(content, KV_STORAGE[group.dtype]), 2, 0))

    def clear(self, start: int, stop: int) -> None:
        tiles, *within = self._index(self._range(start, stop))
        whole = range(-(-start // PANEL), stop // PANEL)
        self._tiles[whole.start : whole.stop] = 0
        is_left = (tiles < whole.start) | (tiles >= whole.stop)
        for plane in self._planes:
            plane[tuple(axis[is_left] for axis in (tiles, *within))] = np.zeros((), plane.dtype)

    def give_back(self, start: int) -> None:
        give_back(self._tiles[-(-start // PANEL) :])

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        heads, moved = np.nonzero(sources != targets)
        source = self._index(sources[heads, moved])
        target = self._index(targets[moved])
        for plane in self._planes:
            plane[*target, layer, heads] = plane[*source, layer, heads]

    def copy(self, source: int, target: int, count: int) -> None:
        if source % PANEL or target % PANEL or abs(target - source) < count:
            return super().copy(source, target, count)
        tiles, rest = divmod(count, PANEL)
        if min(source, target) < 0 or max(source, target) + count > self.slots:
            raise IndexError(f"{count} slots from {source} or {target} are outside the cache")
        self._tiles[target // PANEL :][:tiles] = self._tiles[source // PANEL :][:tiles]
        return super().copy(source + count - rest, target + count - rest, rest)


def _pack_runs(codes: Numpy, bits: int) -> Numpy:
    """Short codes are made unsigned, by flipping their sign bits."""
    if bits == 8:
        return codes
    return pack_codes(codes.reshape(-1, RUN) ^ -(1 << bits - 1), bits)


def _unpack_runs(packed: Numpy, bits: int) -> Numpy:
    if bits == 8:
        return packed
    codes = unpack_codes(packed.reshape(-1, RUN * bits // 8), bits) ^ -(1 << bits - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
