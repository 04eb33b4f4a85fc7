"""The cache that every back end provides, as strategies see it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvchat.core.kv_formats import KV_BITS, KV_SCALES, pair_width
from kvchat.core.plan import AnyView, View
from kvchat.core.wording import counted
from kvchat_weights.arrays import BF16, Array, Numpy, as_numpy, as_tensor, convert
from kvchat_weights.config import AttentionSpec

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


class RowFormat(ABC):
    """A strategy's own way to store a head's key and value. Its arrays are numpy's."""

    @abstractmethod
    def size(self, head_dim: int) -> int:
        """The bytes of a key and a value together."""

    @abstractmethod
    def encode(self, rows: Numpy) -> Numpy:
        """From float32 [rows, key and value, head_dim] to uint8 [rows, size]."""

    @abstractmethod
    def decode(self, codes: Numpy, head_dim: int) -> Numpy:
        """The inverse. Encoding its result must give the same rows again, since that is how a cache is saved."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers with one head shape, which share a cache and its slot numbers."""

    layers: Mapping[int, AttentionSpec]  # by their numbers in the model
    dtype: str
    row_format: RowFormat | None = None  # what the rows are stored in, after they were rounded to `dtype`
    is_pool: bool = False  # a slot then holds one row of any head of any layer

    @property
    def _first(self) -> AttentionSpec:
        return next(iter(self.layers.values()))

    @cached_property
    def heads(self) -> int:
        return self._first.heads

    @cached_property
    def kv_heads(self) -> int:
        return self._first.kv_heads

    @cached_property
    def head_dim(self) -> int:
        return self._first.head_dim

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """A pass needs a view for each."""
        return tuple(dict.fromkeys(spec.window for spec in self.layers.values()))

    def __str__(self) -> str:
        kinds = [f"a window of {window}" if window else "no window" for window in self.windows]
        return f"{counted(len(self.layers), 'layer')} with {' or '.join(kinds)}"

    def split_by(self, key: Callable[[AttentionSpec], Hashable]) -> list["CacheGroup"]:
        parts: dict[Hashable, dict[int, AttentionSpec]] = {}
        for number, spec in self.layers.items():
            parts.setdefault(key(spec), {})[number] = spec
        return [replace(self, layers=layers) for layers in parts.values()]

    @property
    def is_quantized(self) -> bool:
        return self.dtype in KV_BITS

    @property
    def stored_width(self) -> int:
        """The elements that hold a key or a value, on average."""
        return pair_width(self.dtype, self.head_dim)

    @property
    def slot_shape(self) -> tuple[int, int]:
        """How many layers a slot has, and how many heads of each."""
        return (1, 1) if self.is_pool else (len(self.layers), self.kv_heads)

    @property
    def slots_per_token(self) -> int:
        return len(self.layers) * self.kv_heads if self.is_pool else 1

    @property
    def slot_bytes(self) -> int:
        scale = np.dtype(KV_SCALES[self.dtype]).itemsize if self.is_quantized else 0
        row_bytes = 2 * (self.stored_width * KV_STORAGE[self.dtype].itemsize + scale)
        return math.prod(self.slot_shape) * (self.row_format.size(self.head_dim) if self.row_format else row_bytes)

    @cached_property
    def frequencies(self) -> Numpy:
        """[layers, head_dim / 2], of RoPE. A layer without it has zeros."""
        ropes = [spec.rope for spec in self.layers.values()]
        by_rope = {rope: rope.frequencies(self.head_dim) for rope in set(ropes) if rope}
        return np.array([by_rope[rope] if rope else np.zeros(self.head_dim // 2) for rope in ropes], dtype=np.float64)


class Cache(ABC):
    """Numbered slots, zero at first, in the back end's own layout."""

    nowhere = -1  # the slot for a token whose keys and values are not to be kept

    def __init__(self, group: CacheGroup, slots: int) -> None:
        self.group = group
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

    # For slots that lie anywhere. A split cache lacks these.

    def take(self, slots: Numpy, layers: slice = slice(None)) -> Array:
        """As fetch()."""
        raise NotImplementedError

    def put(self, slots: Numpy, content: Array, layers: slice = slice(None)) -> None:
        raise NotImplementedError

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        """Each head's `targets` get what it had in `sources`, [heads, count]. Nothing is rounded."""
        raise NotImplementedError

    def give_back(self, start: int) -> None:
        """Returns the memory of all slots from this one on to the system, if it can. They then hold anything."""
        return

    # What a back end is given.

    @property
    def storage(self) -> "Cache":
        return self

    def locate(self, slots: list[int]) -> list[int] | Numpy:
        """Where these are in `storage`."""
        return slots

    def locate_view(self, view: View) -> AnyView:
        return view

    # Ranges of slots.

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
        if sources.shape[:-1] != (len(self.group.layers), self.group.kv_heads):
            raise ValueError(f"the slots to gather must be [layers, heads, count], not {list(sources.shape)}")
        targets = np.arange(start, start + sources.shape[2])
        if any(((slots < 0) | (slots >= self.slots)).any() for slots in (sources, targets)):
            raise IndexError("a slot to gather is outside the cache")
        for layer, own in enumerate(sources):
            self.move(layer, targets, own)

    def rotate(self, start: int, shifts: Array) -> None:
        """Moves the keys in the slots from `start` to later positions, by `shifts`: [layers or 1, heads or 1, count].

        Layers without RoPE stay as they are. The keys are rounded anew, so rotate each one only a few times.
        """
        by_slot = as_numpy(shifts).transpose(2, 0, 1)
        for offset in range(0, len(by_slot), _PIECE):
            angles = by_slot[offset : offset + _PIECE, :, :, None] * self.group.frequencies[:, None]
            if angles.any():
                first = start + offset
                content = convert(as_numpy(self.fetch(first, first + len(angles))), np.float32)
                content[:, :, 0] = turned(content[:, :, 0], angles)
                self.write(first, content)


class LayerPlace(NamedTuple):
    """Where a layer's keys and values are."""

    cache: int  # among those of a pass, which is also its group in the plan
    layer: int  # within that cache
    window: int | None


def layer_places(caches: Sequence[Cache]) -> dict[int, LayerPlace]:
    return {
        number: LayerPlace(cache, layer, spec.window)
        for cache, each in enumerate(caches)
        for layer, (number, spec) in enumerate(each.group.layers.items())
    }


@np.errstate(invalid="ignore")
def turned(keys: Numpy, angles: Numpy) -> Numpy:
    """A RoPE scaling's amplitude is in stored keys already, so only the angle changes."""
    cos = np.cos(angles).astype(np.float32)
    sin = np.sin(angles).astype(np.float32)
    low, high = np.split(keys, 2, axis=-1)
    return np.concatenate((low * cos - high * sin, high * cos + low * sin), axis=-1)
