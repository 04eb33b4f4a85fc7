"""The `torch` back end: every operation in plain torch, on any device. The others are checked against it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Quantized, Weight, stack
from ..plan import PartialView, Plan, View
from .attention import Attend, prepare_attention
from .base import DTYPES, Backend, BackendOps, CacheShape, Forward
from .memory import explain_out_of_memory
from .torch_cache import TorchCache


class Linear(NamedTuple):
    weight: Weight
    bias: Tensor | None


class Inputs(NamedTuple):
    """A plan, on the device."""

    indices: Tensor  # [tokens, positions and slots, tokens]
    outputs: Tensor
    attention: dict[int | None, Attend]


class TorchOps(BackendOps[Tensor, Linear, Tensor]):
    def __init__(self, inputs: Inputs, cache: TorchCache, dtype: torch.dtype) -> None:
        self.tokens, self.positions, self.slots = inputs.indices
        self.inputs, self.cache, self.dtype = inputs, cache, dtype

    def embed(self, table: Linear) -> Tensor:
        """In float32, which the residual stream keeps."""
        if isinstance(table.weight, Quantized):
            return table.weight.map(lambda rows: rows.index_select(0, self.tokens)).values().contiguous()
        return F.embedding(self.tokens, table.weight).float()

    def angles(self, frequencies: Tensor, amplitude: float) -> Tensor:
        angles = self.positions[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * amplitude

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps).to(self.dtype)

    def linear(self, x: Tensor, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        weight = matrix.weight.values(x.dtype) if isinstance(matrix.weight, Quantized) else matrix.weight
        product = F.linear(x, weight, matrix.bias)
        return product if residual is None else residual + product

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        kv_heads, dim = self.cache.shape.heads, self.cache.shape.head_dim
        q, k, v = torch.unflatten(qkv.float(), 1, (-1, dim)).tensor_split((-2 * kv_heads, -kv_heads), dim=1)
        if norms:
            q, k = F.rms_norm(q, (dim,), norms[0], eps), F.rms_norm(k, (dim,), norms[1], eps)
        if angles is not None:
            q, k = _rotate(q, angles), _rotate(k, angles)
        self.cache.layers[layer].put(self.slots, torch.stack((k, v)))
        return q.flatten(1).to(self.dtype).contiguous()

    def attend(self, q: Tensor, layer: int, window: int | None) -> Tensor:
        heads = torch.unflatten(q, 1, (-1, self.cache.shape.head_dim))
        return self.inputs.attention[window](heads, self.cache.layers[layer]).flatten(1)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.inputs.outputs)

    attend_partly = attend  # the view decides

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class TorchBackend(Backend[Linear, Tensor, TorchCache]):
    """Computes in float32 on a CPU, where 16-bit products are several times slower."""

    name = "torch"

    def __init__(self, device: torch.device, threads: int, precision: str = "f32", compile_flex: bool = False) -> None:
        self.device, self.precision, self.dtype, self.compile_flex = device, precision, DTYPES[precision], compile_flex
        self.kv_dtype = "f16" if device.type == "cpu" else precision
        # On a CPU, expanding quantised weights for every product would take longer than the product.
        self.expands_weights = device.type == "cpu"
        torch.set_num_threads(threads)

    def describe(self) -> str:
        return f"plain torch on {self.device}, in {self.precision}"

    def pack_matrix(self, parts: list[Weight], bias: Tensor | None, gated: bool) -> Linear:
        with explain_out_of_memory("the weights", "Use -q q8, -q q4 or a smaller model."):
            moved = [self._move(part) for part in parts]
            quantized = [part for part in moved if isinstance(part, Quantized)]
            weight = stack(quantized) if quantized else torch.cat([part for part in moved if isinstance(part, Tensor)])
            return Linear(weight, None if bias is None else bias.to(self.device, self.dtype))

    def _move(self, weight: Weight) -> Weight:
        if isinstance(weight, Tensor):
            return weight.to(self.device).to(self.dtype)
        return weight.values(self.dtype) if self.expands_weights else weight.map(lambda part: part.to(self.device))

    def pack_vector(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def allocate(self, shape: CacheShape, slots: int) -> TorchCache:
        with explain_out_of_memory(f"a cache of {slots} tokens", "Lower --context or --max-batch."):
            return TorchCache(shape, slots, self.device)

    def capture(self, forward: Forward[Linear, Tensor], cache: TorchCache) -> Callable[[Plan], Tensor]:
        def run(plan: Plan) -> Tensor:
            with explain_out_of_memory(f"a pass of {len(plan.tokens)} tokens", "Lower --context or --max-batch."):
                indices = torch.tensor([plan.tokens, plan.positions, plan.slots], device=self.device)
                outputs = torch.tensor(plan.outputs, dtype=torch.int64, device=self.device)
                attention = {window: self.attention(view, cache) for window, view in plan.views.items()}
                return forward(self.ops(Inputs(indices, outputs, attention), cache)).float()

        return run

    def ops(self, inputs: Inputs, cache: TorchCache) -> TorchOps:
        return TorchOps(inputs, cache, self.dtype)

    def attention(self, view: View | PartialView, cache: TorchCache) -> Attend:
        return prepare_attention(view, self.device, self.compile_flex)

    def bytes_per_weight(self, stored: float) -> float:
        return stored if stored < 2 and not self.expands_weights else self.dtype.itemsize

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return super().free_memory()
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused
