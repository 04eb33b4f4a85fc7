"""Matrices as torch holds them."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvchat.core.formats import Format
from kvchat.core.quantized import Quantized, stack


class Part(NamedTuple):
    weight: Tensor | Quantized
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.weight.codes if isinstance(self.weight, Quantized) else self.weight)

    @property
    def format(self) -> Format | None:
        return self.weight.format if isinstance(self.weight, Quantized) else None

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.weight, Quantized)


Linear = tuple[Part, ...]  # their outputs lie side by side; there are several only if their formats differ


def expert_of(matrix: Linear, expert: int, experts: int, outputs: int) -> Linear:
    """One expert's projections, of so many outputs each."""

    def projection(part: Part, number: int) -> Part:
        rows = slice(number * outputs, (number + 1) * outputs)
        weight = part.weight
        bias = None if part.bias is None else part.bias[rows]
        if isinstance(weight, Tensor):
            return Part(weight[rows], bias)
        own = weight.map_planes(lambda plane: plane[rows])
        if weight.balance is not None and weight.has_many_balances:
            own = replace(own, balance=weight.balance[number])
        return Part(own, bias)

    return tuple(
        projection(part, number) for part in matrix for number in range(expert, part.outputs // outputs, experts)
    )


def are_alike(first: Tensor | Quantized, second: Tensor | Quantized) -> bool:
    """Whether one product can serve both."""
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.reads_like(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def joined(weights: list[Any]) -> Tensor | Quantized:
    first: Tensor | Quantized = weights[0]
    if len(weights) == 1:
        return first
    return torch.cat(weights) if isinstance(first, Tensor) else stack(weights)


def join_alike(weights: list[Tensor | Quantized]) -> list[Tensor | Quantized]:
    """Stacks neighbours that one product can serve."""
    cuts = [index for index in range(1, len(weights)) if not are_alike(weights[index - 1], weights[index])]
    return [joined(weights[start:stop]) for start, stop in pairwise([0, *cuts, len(weights)])]
