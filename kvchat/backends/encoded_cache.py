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
        shape = (math.prod(codes.shape[:3]), 2, self.group.head_dim)
        with blaming(type(self._format).__name__, "decode"):
            rows = _of_shape(shape, self._format.decode(codes.reshape(shape[0], codes.shape[3]), shape[2]))
            by_head = rows.reshape(*codes.shape[:3], *shape[1:])
            return np.array(by_head.swapaxes(2, 3), dtype=np.float32, order="C")

    def write(self, start: int, content: Array) -> None:
        self.put(np.arange(start, start + len(content)), content)

    def put(self, slots: Numpy, content: Array, layers: slice = slice(None)) -> None:
        rows = convert(as_numpy(content), np.float32).swapaxes(2, 3)
        shape = (math.prod(rows.shape[:3]), self._codes.shape[3])
        with blaming(type(self._format).__name__, "encode"):
            codes = _of_shape(shape, self._format.encode(rows.reshape(shape[0], *rows.shape[3:])))
            self._codes[slots, layers] = codes.astype(np.uint8, casting="no").reshape(*rows.shape[:3], shape[1])

    def clear(self, start: int, stop: int) -> None:
        self._codes[start:stop] = 0

    def copy(self, source: int, target: int, count: int) -> None:
        self._codes[target : target + count] = self._codes[source : source + count]

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        heads = np.arange(len(sources))[:, None]
        self._codes[targets, layer, heads] = self._codes[sources, layer, heads]

    def give_back(self, start: int) -> None:
        give_back(self._codes[start:])


def _of_shape(shape: tuple[int, ...], given: Array) -> Numpy:
    array = np.asarray(given)
    if array.shape != shape:
        raise ValueError(f"it must return the shape {list(shape)}, not {list(array.shape)}")
    return array
