"""The reference operations, with a Triton kernel in place of each that has passed its self-check."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from kvchat.backends.reference import Inputs, Linear, Part, TorchOps
from kvchat.backends.torch_cache import TorchCache
from kvchat.core.formats import Quantized

from . import elementwise, quantized


class CudaOps(TorchOps):
    def __init__(self, inputs: Inputs, cache: TorchCache, dtype: torch.dtype, kernels: Collection[str]) -> None:
        super().__init__(inputs, cache, dtype)
        self.kernels = kernels
        # A residual and the product still to be added to it: the next norm does that in passing.
        self._owed: tuple[Tensor, Tensor] | None = None

    def _settle(self) -> None:
        if self._owed:
            residual, product = self._owed
            residual += product
            self._owed = None

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if "norm" not in self.kernels or (self._owed and self._owed[0] is not x):
            self._settle()
            return super().norm(x, weight, eps)
        owed = self._owed
        self._owed = None
        return elementwise.add_norm(x, owed[1] if owed else None, weight, eps, self.dtype)

    def linear(self, x: Tensor, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        self._settle()
        product = super().linear(x, matrix)
        if residual is None:
            return product
        self._owed = residual, product
        return residual

    def multiply(self, x: Tensor, part: Part) -> Tensor:
        if isinstance(part.weight, Quantized) and "quantised product" in self.kernels:
            return quantized.product(x, part.weight, part.bias)
        return super().multiply(x, part)

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return elementwise.gate(self.linear(x, matrix)) if "gate" in self.kernels else super().gated_linear(x, matrix)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        if "rotate and store" not in self.kernels:
            return super().rotate_and_store(qkv, angles, layer, norms, eps)
        return elementwise.rotate_store(qkv, angles, norms, eps, self.slots, self.cache.layers[layer])

    def select_outputs(self, x: Tensor) -> Tensor:
        self._settle()
        return super().select_outputs(x)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        self._settle()
        return function(x)
