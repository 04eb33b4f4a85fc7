"""Lays weights out as the kernels read them: panels of 16 outputs (Matrix in kernels.h)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvchat.backends.base import DTYPES
from kvchat.backends.memory import Arena
from kvchat.core.formats import pad_to
from kvchat.core.packed import Packed, Weight

from . import _core
from ._core import PANEL, Format

Parts = tuple[_core.Matrix, ...]  # matrices that read the same input, each in its own format

_FORMATS = {dtype: Format[name] for name, dtype in DTYPES.items()}


def pack_parts(weights: list[Weight], bias: Tensor | None, arena: Arena, pool: _core.Pool) -> Parts:
    parts = []
    start = 0
    for weight in weights:
        stop = start + (weight.outputs if isinstance(weight, Packed) else len(weight))
        own_bias = None if bias is None else pad_to(bias[start:stop], PANEL).numpy()
        if isinstance(weight, Packed):
            parts.append(_quantized_matrix(weight, own_bias, arena))
        else:
            parts.append(_exact_matrix(weight, own_bias, arena, pool))
        start = stop
    return tuple(parts)


def _exact_matrix(weight: Tensor, bias: NDArray[np.float32] | None, arena: Arena, pool: _core.Pool) -> _core.Matrix:
    outputs, inputs = weight.shape
    rows = weight.contiguous().view(torch.uint8).numpy()
    panels = -(-outputs // PANEL)
    data = arena.take(panels * PANEL * rows.shape[1]).view(panels, -1).numpy()
    _core.interleave(pool, rows, weight.element_size(), data)
    return _core.Matrix(_FORMATS[weight.dtype], outputs, inputs, data, bias)


def _quantized_matrix(weight: Packed, bias: NDArray[np.float32] | None, arena: Arena) -> _core.Matrix:
    def in_huge_pages(plane: Tensor) -> NDArray[np.uint8]:
        return arena.take(plane.numel()).view(plane.shape).copy_(plane).numpy()

    planes = {name: in_huge_pages(plane) for name, plane in weight.planes.items()}
    return _core.Matrix(
        Format[weight.format.name],
        weight.outputs,
        weight.inputs,
        planes["codes"],
        bias,
        group=weight.format.group,
        scales=planes["scales"],
        zeros=planes.get("zeros"),
        balance=None if weight.balance is None else weight.balance.numpy().copy(),
    )
