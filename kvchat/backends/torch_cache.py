"""The cache as torch tensors, laid out as flash-attn wants it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvchat.core.kv_formats import dequantize_heads, quantize_heads
from kvchat_weights.arrays import Array, Numpy, as_tensor

from .cache import Cache, CacheShape
from .memory import lazy_zeros

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_CODES = {"q8": torch.int8, "q4": torch.uint8}


class CacheLayer(NamedTuple):
    data: Tensor  # [keys and values, slots, heads, head_dim]
    scales: Tensor | None  # if quantised: [keys and values, slots, heads, 1]

    def take(self, slots: slice | Tensor) -> Tensor:
        if self.scales is None:
            return self.data[:, slots]
        content: Tensor = dequantize_heads(self.data[:, slots], self.scales[:, slots])
        return content

    def put(self, slots: slice | Tensor, content: Tensor) -> None:
        if self.scales is not None:
            kv_dtype = "q8" if self.data.dtype == _CODES["q8"] else "q4"
            content, self.scales[:, slots] = quantize_heads(content, kv_dtype)
        self.data[:, slots] = content.to(self.data.dtype)


class TorchCache(Cache):
    """Has one slot more than was asked for: it takes the writes that are not to be kept."""

    def __init__(self, shape: CacheShape, slots: int, device: torch.device) -> None:
        super().__init__(shape, slots)
        self.nowhere = slots

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            size = (2 * shape.layers, slots + 1, shape.heads, width)
            if device.type == "cpu":
                return as_tensor(lazy_zeros(math.prod(size) * dtype.itemsize)).view(dtype).view(size)
            return torch.zeros(size, dtype=dtype, device=device)

        scales = zeros(1, torch.float32) if shape.is_quantized else None
        self._all = CacheLayer(zeros(shape.stored_width, (DTYPES | _CODES)[shape.dtype]), scales)
        self.layers = [self._planes(2 * layer, 2 * layer + 2) for layer in range(shape.layers)]

    def _planes(self, first: int, stop: int) -> CacheLayer:
        data, scales = self._all
        return CacheLayer(data[first:stop], None if scales is None else scales[first:stop])

    def fetch(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        first, last, _ = layers.indices(self.shape.layers)
        content = self._planes(2 * first, 2 * last).take(slice(start, stop)).transpose(0, 1)
        return torch.unflatten(content.clone(memory_format=torch.contiguous_format), 1, (-1, 2))

    def write(self, start: int, content: Array) -> None:
        planes = as_tensor(content).flatten(1, 2).transpose(0, 1).to(self._all.data.device)
        self._all.put(slice(start, start + len(content)), planes)

    def clear(self, start: int, stop: int) -> None:
        for tensor in self._all:
            if tensor is not None:
                tensor[:, start:stop].zero_()

    def _gather_layer(self, layer: int, targets: Numpy, sources: Numpy) -> None:
        device = self._all.data.device
        slots = as_tensor(sources).T.to(device)
        heads = torch.arange(self.shape.heads, device=device)
        for tensor in self.layers[layer]:
            if tensor is not None:
                tensor[:, as_tensor(targets).to(device)] = tensor[:, slots, heads]


# (queries [tokens, heads, dim], one layer's cache) -> [tokens, heads, dim]
Attend = Callable[[Tensor, CacheLayer], Tensor]
