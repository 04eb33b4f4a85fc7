"""The cache that every back end provides, as strategies see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kvchat.core.kv_formats import KV_BITS, KV_SCALES, pair_width
from kvchat_weights.arrays import BF16, Array, Numpy, as_numpy, as_tensor, convert
from kvchat_weights.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

KV_STORAGE: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": BF16,
    "q8": np.dtype(np.int8),
    "q4": np.dtype(np.uint8),
}
_PIECE = 256  # slots at a time, so that converting them needs little memory


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int
    dtype: str
    ropes: tuple[Rope | None, ...] = ()  # for each layer

    @property
    def is_quantized(self) -> bool:
        return self.dtype in KV_BITS

    @property
    def stored_width(self) -> int:
        """The elements that hold a key or a value, on average."""
        return pair_width(self.dtype, self.head_dim)

    @property
    def slot_bytes(self) -> int:
        scale = np.dtype(KV_SCALES[self.dtype]).itemsize if self.is_quantized else 0
        return 2 * self.layers * self.heads * (self.stored_width * KV_STORAGE[self.dtype].itemsize + scale)


class Cache(ABC):
    """Numbered slots, zero at first, in the back end's own layout."""

    nowhere = -1  # the slot for a token whose keys and values are not to be kept

    def __init__(self, shape: CacheShape, slots: int) -> None:
        self.shape = shape
        self.slots = slots

    @abstractmethod
    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Array:
        """read(), in the back end's own library."""

    def read(self, start: int, stop: int, layers: slice = slice(None)) -> "Tensor":
        """A copy, as [slots, layers, keys and values, heads, head_dim]. A quantised cache gives float32."""
        return as_tensor(self.fetch(start, stop, layers))

    @abstractmethod
    def write(self, start: int, content: Array) -> None:
        """The inverse of read()."""

    def is_finite(self, start: int, stop: int) -> bool:
        """A NaN in any layer reaches the last, so only that one is read."""
        content = as_numpy(self.fetch(start, stop, layers=slice(-1, None)))
        return bool(np.isfinite(convert(content, np.float32)).all())

    @abstractmethod
    def clear(self, start: int, stop: int) -> None: ...

    def copy(self, source: int, target: int, count: int) -> None:
        """The two ranges may overlap."""
        offsets = range(0, count, _PIECE)
        for offset in reversed(offsets) if target > source else offsets:
            self.write(target + offset, self.fetch(source + offset, source + min(offset + _PIECE, count)))

    def gather(self, start: int, sources: Array) -> None:
        """Each head's slots from `start` get what it had in `sources`, [layers, heads, count]. Nothing is rounded."""
        sources = as_numpy(sources).astype(np.int64)
        if sources.shape[:-1] != (self.shape.layers, self.shape.heads):
            raise ValueError(f"the slots to gather must be [layers, heads, count], not {list(sources.shape)}")
        targets = np.arange(start, start + sources.shape[2])
        if any(((slots < 0) | (slots >= self.slots)).any() for slots in (sources, targets)):
            raise IndexError("a slot to gather is outside the cache")
        for layer, own in enumerate(sources):
            self._gather_layer(layer, targets, own)

    def _gather_layer(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        raise NotImplementedError("a split cache cannot gather")

    def rotate(self, start: int, shifts: Array) -> None:
        """Moves the keys in the slots from `start` to later positions, by `shifts`: [layers or 1, heads or 1, count].

        Layers without RoPE stay as they are. The keys are rounded anew, so rotate each one only a few times.
        """
        shape = self.shape
        # A scaling's amplitude is in the stored keys already. Only the angle changes.
        by_rope = {rope: rope.frequencies_in_numpy(shape.head_dim) for rope in set(shape.ropes) if rope}
        still = np.zeros(shape.head_dim // 2)
        frequencies = np.array([by_rope[rope] if rope else still for rope in shape.ropes], dtype=np.float64)
        by_slot = as_numpy(shifts).transpose(2, 0, 1)
        for offset in range(0, len(by_slot), _PIECE):
            angles = by_slot[offset : offset + _PIECE, :, :, None] * frequencies[:, None]
            if angles.any():
                first = start + offset
                content = convert(as_numpy(self.fetch(first, first + len(angles))), np.float32)
                content[:, :, 0] = _turned(content[:, :, 0], angles)
                self.write(first, content)


@np.errstate(invalid="ignore")
def _turned(keys: Numpy, angles: Numpy) -> Numpy:
    cos = np.cos(angles).astype(np.float32)
    sin = np.sin(angles).astype(np.float32)
    low, high = np.split(keys, 2, axis=-1)
    return np.concatenate((low * cos - high * sin, high * cos + low * sin), axis=-1)
