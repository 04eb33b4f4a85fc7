"""Lays weights out as the kernels read them: panels of 16 outputs (Matrix in kernels.h)."""

import numpy as np
from numpy.typing import NDArray

from kvchat.backends.memory import Arena
from kvchat.core.formats import Packed, Weight
from kvchat_weights.arrays import BF16, Array, Numpy, as_numpy, pad_to

from . import _core
from ._core import PANEL, Format

Parts = tuple[_core.Matrix, ...]  # matrices that read the same input, each in its own format

_FORMATS = {np.dtype(np.float32): Format.f32, np.dtype(np.float16): Format.f16, BF16: Format.bf16}


def pack_parts(weights: list[Weight], bias: Array | None, arena: Arena, pool: _core.Pool) -> Parts:
    parts = []
    start = 0
    for weight in weights:
        stop = start + (weight.outputs if isinstance(weight, Packed) else len(weight))
        own_bias = None if bias is None else pad_to(as_numpy(bias)[start:stop], PANEL)
        if isinstance(weight, Packed):
            parts.append(_quantized_matrix(weight, own_bias, arena))
        else:
            parts.append(_exact_matrix(as_numpy(weight), own_bias, arena, pool))
        start = stop
    return tuple(parts)


def _exact_matrix(weight: Numpy, bias: NDArray[np.float32] | None, arena: Arena, pool: _core.Pool) -> _core.Matrix:
    outputs, inputs = weight.shape
    rows = np.ascontiguousarray(weight).view(np.uint8)
    panels = -(-outputs // PANEL)
    data = arena.take(panels * PANEL * rows.shape[1]).reshape(panels, -1)
    _core.interleave(pool, rows, weight.itemsize, data)
    return _core.Matrix(_FORMATS[weight.dtype], outputs, inputs, data, bias)


def _quantized_matrix(weight: Packed, bias: NDArray[np.float32] | None, arena: Arena) -> _core.Matrix:
    def in_huge_pages(plane: Numpy) -> NDArray[np.uint8]:
        copy = arena.take(plane.size).reshape(plane.shape)
        copy[:] = plane
        return copy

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
        balance=None if weight.balance is None else weight.balance.copy(),
    )
