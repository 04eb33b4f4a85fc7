"""The cache as torch tensors, laid out as flash-attn wants it."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from kvchat.core.kv_formats import KV_SCALES, dequantize_pairs, quantize_pairs
from kvchat_weights.arrays import Array, Numpy, as_tensor

from .cache import Cache, CacheGroup
from .memory import give_back, lazy_zeros

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_CODES = {"q8": torch.int8, "q4": torch.uint8}


class CacheLayer(NamedTuple):
    data: Tensor  # [keys and values, slots, heads, head_dim]
    scales: Tensor | None  # if quantised: [keys and values, slots, heads, 1]
    group: CacheGroup
    layer: int = 0  # within the group. The layers of a pool all have the same tensors

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data] if self.scales is None else [self.data, self.scales]

    def take(self, slots: slice | Tensor) -> Tensor:
        if self.scales is None:
            return self.data[:, slots]
        return dequantize_pairs(self.data[:, slots], self.scales[:, slots], self.group.dtype, self.group.head_dim)

    def put(self, slots: slice | Tensor, content: Tensor) -> None:
        if self.scales is not None:
            content, self.scales[:, slots] = quantize_pairs(content, self.group.dtype)
        self.data[:, slots] = content.to(self.data.dtype)


class TorchCache(Cache):
    """Has one slot more than was asked for: it takes the writes that are not to be kept."""

    def __init__(self, group: CacheGroup, slots: int, device: torch.device) -> None:
        super().__init__(group, slots)
        self.nowhere = slots
        layers, heads = group.slot_shape

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            size = (layers, 2, slots + 1, heads, width)
            if device.type == "cpu":
                return as_tensor(lazy_zeros(math.prod(size) * dtype.itemsize)).view(dtype).view(size)
            return torch.zeros(size, dtype=dtype, device=device)

        self._data = zeros(group.stored_width, (DTYPES | _CODES)[group.dtype])
        self._scales = zeros(1, getattr(torch, KV_SCALES[group.dtype])) if group.is_quantized else None
        self.layers = [self._view(itemgetter(layer % layers), layer) for layer in range(len(group.layers))]

    def _view(self, part: Callable[..., Tensor], layer: int = 0) -> CacheLayer:
        return CacheLayer(part(self._data), None if self._scales is None else part(self._scales), self.group, layer)

    def _layers_in_each_slot(self, layers: slice = slice(None)) -> CacheLayer:
        """[keys and values, slots, layers, heads, width]"""
        return self._view(lambda tensor: tensor[layers].movedim(0, 2))

    def _on_device(self, slots: slice | Numpy) -> slice | Tensor:
        return slots if isinstance(slots, slice) else as_tensor(slots).to(self._data.device)

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        return self.take(slice(start, stop), layers)

    def take(self, slots: slice | Numpy, layers: slice = slice(None)) -> Tensor:
        content = self._layers_in_each_slot(layers).take(self._on_device(slots))
        return content.movedim(0, 2).clone(memory_format=torch.contiguous_format)

    def write(self, start: int, content: Array) -> None:
        self.put(slice(start, start + len(content)), content)

    def put(self, slots: slice | Numpy, content: Array, layers: slice = slice(None)) -> None:
        pairs = as_tensor(content).movedim(2, 0).to(self._data.device)
        self._layers_in_each_slot(layers).put(self._on_device(slots), pairs)

    def clear(self, start: int, stop: int) -> None:
        for tensor in self._layers_in_each_slot().tensors:
            tensor[:, start:stop].zero_()

    def give_back(self, start: int) -> None:
        if self._data.is_cpu:
            for half in self._data.flatten(0, 1):
                give_back(half[start:].view(torch.uint8).numpy())

    def move(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        device = self._data.device
        slots = as_tensor(sources).T.to(device)
        heads = torch.arange(len(sources), device=device)
        for tensor in self.layers[layer].tensors:
            tensor[:, as_tensor(targets).to(device)] = tensor[:, slots, heads]


# (queries [tokens, heads, dim], one layer's cache, sinks [tokens, heads] or None) -> [tokens, heads, dim]
Attend = Callable[[Tensor, CacheLayer, Tensor | None], Tensor]
