"""A cache in a strategy's own RowFormat. No kernel reads it, so it lies on the host."""

import math

import numpy as np

from kvchat.core.errors import blaming
from kvchat_weights.arrays import Array, Numpy, as_numpy, convert

from .cache import Cache, CacheGroup
from .memory import give_back, lazy_zeros


class EncodedCache(Cache):
    def __init__(self, group: CacheGroup, slots: int) -> None:
        super().__init__(group, slots)
        assert group.row_format
        self._format = group.row_format
        shape = (slots, *group.slot_shape, self._format.size(group.head_dim))
        self._codes = lazy_zeros(math.prod(shape)).reshape(shape)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Numpy:
        return self.take(np.arange(start, stop), layers)

    def take(self, slots: Numpy, layers: slice = slice(None)) -> Numpy:
        codes = self._codes[slots, layers]
        head_dim = self.group.head_dim
        with blaming(type(self._format).__name__, "decode", f"[rows, 2, {head_dim}] numbers"):
            rows = np.asarray(self._format.decode(codes.reshape(-1, codes.shape[3]), head_dim), dtype=np.float32)
            return rows.reshape(*codes.shape[:3], 2, head_dim).swapaxes(2, 3)

    def write(self, start: int, content: Array) -> None:
        self.put(np.arange(start, start + len(content)), content)

    def put(self, slots: Numpy, content: Array, layers: slice = slice(None)) -> None:
        rows = convert(as_numpy(content), np.float32).swapaxes(2, 3)
        size = self._codes.shape[3]
        with blaming(type(self._format).__name__, "encode", f"[rows, {size}] of uint8"):
            codes = np.asarray(self._format.encode(rows.reshape(-1, *rows.shape[3:])))
            self._codes[slots, layers] = codes.astype(np.uint8, casting="no").reshape(*rows.shape[:3], size)

    def clear(self, start: int, stop: int) -> None:
        self._codes[start:stop] = 0

    def copy(self, source: int, target: int, count: int) -> None:
        self._codes[target : target + count] = self._codes[source : source + count]

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        heads = np.arange(len(sources))[:, None]
        self._codes[targets, layer, heads] = self._codes[sources, layer, heads]

    def give_back(self, start: int) -> None:
        give_back(self._codes[start:])
