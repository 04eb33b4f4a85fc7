"""The reference operations, with a Triton kernel in place of each that has passed its self-check."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvchat.backends.base import BackendOps, DeltaWeights, ExpertWeights
from kvchat.backends.recurrent import gated_norm
from kvchat.backends.torch_cache import TorchCache
from kvchat.backends.torch_ops import Inputs, TorchOps
from kvchat.backends.torch_weights import Linear
from kvchat.core.formats import Format
from kvchat.core.states import StatePlace
from kvchat_weights.config import ConvolutionSpec, DeltaSpec, ExpertsSpec

from . import elementwise, product, recurrent, routing
from .elementwise import Normed
from .splits import Gpu


def product_kernel_for(format: Format | None, of_experts: bool = False) -> str:
    """The name of its fast path."""
    kind = "" if format is None else f"{format.name} " if format.is_blocks else "quantised "
    return kind + ("experts" if of_experts else "product")


@dataclass
class Sum:
    """A residual, and cuBLAS's product that is still to be added to it. A norm's kernel does that in passing."""

    residual: Tensor
    addend: Tensor | None

    def take_addend(self) -> Tensor | None:
        """Whoever takes it adds it to the residual, in place."""
        addend, self.addend = self.addend, None
        return addend

    def total(self) -> Tensor:
        addend = self.take_addend()
        return self.residual if addend is None else self.residual.add_(addend)


class NormedSum(NamedTuple):
    x: Sum
    weight: Tensor
    eps: float


Value = Tensor | Sum | Normed | NormedSum


def _summed(x: Value) -> Tensor | Normed:
    if isinstance(x, NormedSum):
        return Normed(x.x.total(), x.weight, x.eps)
    return x.total() if isinstance(x, Sum) else x


def _rows(x: Value) -> int:
    if isinstance(x, Normed | NormedSum):
        return _rows(x.x)
    return len(x.residual if isinstance(x, Sum) else x)


class CudaOps(TorchOps):
    def __init__(
        self, inputs: Inputs, caches: Sequence[TorchCache], dtype: torch.dtype, gpu: Gpu, kernels: Collection[str]
    ) -> None:
        super().__init__(inputs, caches, dtype)
        self.gpu = gpu
        self.kernels = kernels
        self.caller: Callable[[Callable[[Tensor], Tensor], Tensor, int], Tensor] | None = None  # a graph has its own

    def computed(self, x: Value) -> Tensor:
        if isinstance(x, NormedSum) and "norm" in self.kernels:
            return elementwise.add_norm(self.gpu, Normed(x.x.residual, x.weight, x.eps), x.x.take_addend(), self.dtype)
        x = _summed(x)
        if not isinstance(x, Normed):
            return x
        return elementwise.add_norm(self.gpu, x, None, self.dtype) if "norm" in self.kernels else super().norm(*x)

    def norm(self, x: Value, weight: Tensor, eps: float) -> Any:
        """It is left for the product that reads it to compute."""
        return NormedSum(x, weight, eps) if isinstance(x, Sum) else Normed(self.computed(x), weight, eps)

    def linear(self, x: Value, matrix: Linear, residual: Value | None = None) -> Any:
        residual = None if residual is None else self.computed(residual)
        if self._is_fused(x, matrix):
            return product.product(self.gpu, _summed(x), matrix, self.dtype, residual)
        result = super().linear(self.computed(x).to(self.dtype), matrix)
        return result if residual is None else Sum(residual, result)

    def gated_linear(self, x: Any, matrix: Linear, activation: str = "silu") -> Tensor:
        if self._is_fused(x, matrix) and len(matrix) == 1:
            return product.product(self.gpu, _summed(x), matrix, self.dtype, gate=activation)
        if "gate" in self.kernels:
            return elementwise.gate(self.gpu, self.linear(x, matrix), activation)
        return super().gated_linear(x, matrix, activation)

    def _is_fused(self, x: Value, matrix: Linear) -> bool:
        tile = partial(self.gpu.tuning.tile, _rows(x))
        return all(product_kernel_for(part.format) in self.kernels and tile(part.is_quantized) for part in matrix)

    def experts(
        self,
        x: Value,
        scores: Tensor,
        weights: ExpertWeights[Linear, Tensor],
        spec: ExpertsSpec,
        residual: Value | None = None,
    ) -> Tensor:
        gate_up, down, bias, scales = weights
        needed = {product_kernel_for(part.format, of_experts=True) for part in gate_up + down}
        needed |= {"sigmoid routing"} if spec.sigmoid else set()
        source = _summed(x) if _rows(x) == 1 else self.computed(x)  # one row's products norm it themselves
        total = None if residual is None else self.computed(residual)
        if not _rows(x) or not needed.issubset(self.kernels):
            plain = TorchOps(self.inputs, self.caches, self.dtype)
            return plain.experts(self.computed(source), scores, weights, spec, total)
        routes = routing.route(self.gpu, scores, spec, bias)
        if scales is not None:
            routes.weights *= scales.index_select(0, routes.choices)
        multiply = partial(product.product, self.gpu, dtype=self.dtype, routes=routes)
        if len(gate_up) == 1:
            inner = multiply(source, gate_up, gate=spec.activation)
        else:
            inner = elementwise.gate(self.gpu, multiply(source, gate_up), spec.activation).to(self.dtype)
        results = multiply(inner, down)
        total = results.new_zeros(len(scores), results.shape[1]) if total is None else total
        routing.mix(self.gpu, results, routes, total)
        return total

    def short_convolution(self, bcx: Tensor, taps: Tensor, spec: ConvolutionSpec, place: StatePlace) -> Tensor:
        plan, table = self.inputs.recurrent, self.inputs.state_table
        if "convolution" not in self.kernels or plan is None or table is None:
            return super().short_convolution(bcx, taps, spec, place)
        b, c, x = bcx.float().chunk(3, dim=1)
        convolved, _ = recurrent.convolve(self.gpu, plan, table, b * x, taps, spec, place)
        return (c * convolved).to(self.dtype)

    def delta_net(
        self, projected: Tensor, weights: DeltaWeights[Tensor], spec: DeltaSpec, place: StatePlace, eps: float
    ) -> Tensor:
        plan, table = self.inputs.recurrent, self.inputs.state_table
        if "delta rule" not in self.kernels or plan is None or table is None:
            return super().delta_net(projected, weights, spec, place, eps)
        heads = recurrent.delta_rule(self.gpu, plan, table, projected, weights, spec, place)
        return gated_norm(heads, projected[:, spec.input_size :], weights.norm, eps).to(self.dtype)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: Sequence[Tensor], eps: float
    ) -> Tensor:
        cache, slots = self.storage(layer)
        if ("store by head" if cache.group.is_pool else "rotate and store") not in self.kernels:
            return super().rotate_and_store(qkv, angles, layer, norms, eps)
        return elementwise.rotate_store(self.gpu, qkv, angles, norms, eps, slots, cache, self.dtype)

    def call(self, function: Callable[[Tensor], Tensor], x: Value, width: int) -> Tensor:
        x = self.computed(x)
        return self.caller(function, x, width) if self.caller else function(x)


def _on_tensors(name: str) -> Callable[..., Any]:
    """The reference's operation, which gets a tensor in place of each value that is not computed yet."""

    def operation(ops: CudaOps, *arguments: object, **keywords: object) -> Any:
        def plain(argument: object) -> object:
            return ops.computed(argument) if isinstance(argument, Value) else argument

        return getattr(TorchOps, name)(ops, *map(plain, arguments), **{key: plain(keywords[key]) for key in keywords})

    return operation


for _name in BackendOps.__abstractmethods__ - vars(CudaOps).keys():
    setattr(CudaOps, _name, _on_tensors(_name))
