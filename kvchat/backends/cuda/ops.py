"""The reference operations, with a Triton kernel in place of each that has passed its self-check."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kvchat.backends.reference import Inputs, Linear, TorchOps
from kvchat.backends.torch_cache import TorchCache
from kvchat.core.formats import Format
from kvchat.core.quantized import Quantized

from . import elementwise, product
from .elementwise import Normed
from .splits import Gpu


def product_kernel_for(format: Format | None) -> str:
    """The name of its fast path."""
    if format is None:
        return "product"
    return "block product" if format.is_blocks else "quantised product"


class CudaOps(TorchOps):
    def __init__(
        self, inputs: Inputs, caches: Sequence[TorchCache], dtype: torch.dtype, gpu: Gpu, kernels: Collection[str]
    ) -> None:
        super().__init__(inputs, caches, dtype)
        self.gpu = gpu
        self.kernels = kernels
        self.caller: Callable[[Callable[[Tensor], Tensor], Tensor, int], Tensor] | None = None  # a graph has its own
        # A residual, and cuBLAS's product that is still to be added to it: the next norm does that in passing.
        self._owed: tuple[Tensor, Tensor] | None = None

    def _settle(self) -> None:
        if self._owed:
            residual, result = self._owed
            residual += result
            self._owed = None

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Any:
        return Normed(x, weight, eps)  # only products read a norm, so it is left for them to compute

    def linear(self, x: Tensor | Normed, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        if self._is_fused(x, matrix):
            self._settle()
            return product.product(self.gpu, x, matrix, self.dtype, residual)
        result = super().linear(self._rows(x), matrix)
        if residual is None:
            return result
        self._owed = residual, result
        return residual

    def gated_linear(self, x: Any, matrix: Linear, activation: str = "silu") -> Tensor:
        if self._is_fused(x, matrix) and len(matrix) == 1:
            self._settle()
            return product.product(self.gpu, x, matrix, self.dtype, gate=activation)
        if "gate" in self.kernels:
            return elementwise.gate(self.gpu, self.linear(x, matrix), activation)
        return super().gated_linear(x, matrix, activation)

    def _is_fused(self, x: Tensor | Normed, matrix: Linear) -> bool:
        rows = len(x.x if isinstance(x, Normed) else x)
        for part in matrix:
            kernel = product_kernel_for(part.weight.format if isinstance(part.weight, Quantized) else None)
            if kernel not in self.kernels or not self.gpu.tuning.tile(rows, part.is_quantized):
                return False
        return True

    def _rows(self, x: Tensor | Normed) -> Tensor:
        """The input as a plain tensor for cuBLAS, with any owed sum and pending norm computed."""
        if isinstance(x, Normed) and "norm" in self.kernels and self._owed and self._owed[0] is x.x:
            _, owed = self._owed
            self._owed = None
            return elementwise.add_norm(self.gpu, x, owed, self.dtype)
        self._settle()
        if not isinstance(x, Normed):
            return x.to(self.dtype)
        return elementwise.add_norm(self.gpu, x, None, self.dtype) if "norm" in self.kernels else super().norm(*x)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        if "rotate and store" not in self.kernels:
            return super().rotate_and_store(qkv, angles, layer, norms, eps)
        cache, slots = self.storage(layer)
        return elementwise.rotate_store(self.gpu, qkv, angles, norms, eps, slots, cache, self.dtype)

    def select_outputs(self, x: Tensor) -> Tensor:
        self._settle()
        return super().select_outputs(x)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        self._settle()
        return self.caller(function, x, width) if self.caller else function(x)
