"""The `torch` back end: every operation in plain torch, on any device. The others are checked against it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan import Plan
from .attention import Attend, prepare_attention
from .base import DTYPES, Backend, Cache, CacheShape, Forward, Ops
from .memory import lazy_zeros


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class TorchCache(Cache):
    def __init__(self, shape: CacheShape, slots: int, device: torch.device) -> None:
        super().__init__(shape, slots)
        size, dtype = (shape.layers, 2, slots, shape.heads, shape.head_dim), DTYPES[shape.dtype]
        if device.type == "cpu":
            self.data = lazy_zeros(math.prod(size) * dtype.itemsize).view(dtype).view(size)
        else:
            self.data = torch.zeros(size, dtype=dtype, device=device)

    def read(self, start: int, stop: int, layers: slice = slice(None)) -> Tensor:
        return self.data[layers, :, start:stop].movedim(2, 0).clone(memory_format=torch.contiguous_format)

    def write(self, start: int, content: Tensor) -> None:
        self.data[:, :, start : start + len(content)] = content.movedim(0, 2)

    def clear(self, start: int, stop: int) -> None:
        self.data[:, :, start:stop] = 0


class TorchOps(Ops[Tensor, Linear, Tensor]):
    def __init__(
        self, indices: Tensor, outputs: Tensor, attention: dict[int | None, Attend], cache: TorchCache
    ) -> None:
        self.tokens, self.positions, self.slots = indices
        self.outputs, self.attention, self.cache = outputs, attention, cache

    def embed(self, table: Linear) -> Tensor:
        return F.embedding(self.tokens, table.weight)

    def angles(self, frequencies: Tensor, amplitude: float) -> Tensor:
        angles = self.positions[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * amplitude

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        product = F.linear(x, matrix.weight, matrix.bias)
        return product if residual is None else residual + product

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        kv_heads = self.cache.shape.heads
        heads = torch.unflatten(qkv, 1, (-1, self.cache.shape.head_dim))
        q, k, v = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
        if norms:
            q, k = self.norm(q, norms[0], eps), self.norm(k, norms[1], eps)
        if angles is not None:
            q, k = _rotate(q, angles), _rotate(k, angles)
        self.cache.data[layer].index_copy_(1, self.slots, torch.stack((k, v)).to(self.cache.data.dtype))
        return q.flatten(1)

    def attend(self, q: Tensor, layer: int, window: int | None) -> Tensor:
        heads = q.unflatten(1, (-1, self.cache.shape.head_dim))
        return self.attention[window](heads, self.cache.data[layer]).flatten(1)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.outputs)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(heads.dtype)


class TorchBackend(Backend[Linear, Tensor, TorchCache]):
    """Computes in float32 on a CPU, where 16-bit products are several times slower."""

    name = "torch"

    def __init__(self, device: torch.device, threads: int, dtype: str = "f32", compile_flex: bool = False) -> None:
        self.device, self.dtype, self.compile_flex = device, DTYPES[dtype], compile_flex
        self.precision = dtype
        if device.type != "cpu":
            self.kv_dtype = dtype
        torch.set_num_threads(threads)

    def describe(self) -> str:
        return f"plain torch on {self.device}, in {self.dtype}"

    def pack_matrix(self, parts: list[Tensor], bias: Tensor | None, gated: bool) -> Linear:
        weight = torch.cat([part.to(self.device, self.dtype) for part in parts])
        return Linear(weight, None if bias is None else bias.to(self.device, self.dtype))

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def allocate(self, shape: CacheShape, slots: int) -> TorchCache:
        return TorchCache(shape, slots, self.device)

    def capture(self, forward: Forward[Linear, Tensor], cache: TorchCache) -> Callable[[Plan], Tensor]:
        def run(plan: Plan) -> Tensor:
            indices = torch.tensor([plan.tokens, plan.positions, plan.slots], device=self.device)
            outputs = torch.tensor(plan.outputs, dtype=torch.int64, device=self.device)
            attention = {
                window: prepare_attention(view, self.device, self.compile_flex) for window, view in plan.views.items()
            }
            return forward(TorchOps(indices, outputs, attention, cache)).float()

        return run

    def bytes_per_weight(self, stored: int) -> float:
        return self.dtype.itemsize

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else super().free_memory()
