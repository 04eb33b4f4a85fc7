"""Lays weights out as the kernels read them: panels of 16 outputs (Matrix in kernels.h)."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvchat.backends.cache import KV_STORAGE
from kvchat.backends.memory import Arena
from kvchat.core.formats import Format, Packed, Panels, Weight
from kvchat_weights.arrays import Array, Numpy, as_numpy, pad_to

from . import _core

PANEL = _core.PANEL

Parts = tuple[_core.Matrix, ...]  # matrices that read the same input, each in its own format

_FORMATS = {KV_STORAGE[name]: _core.Format[name] for name in ("f32", "f16", "bf16")}


def lay_out(arena: Arena, pool: _core.Pool, weight: Weight) -> Panels:
    """Copies it into huge pages, unless it is laid out already."""
    if isinstance(weight, Panels):
        return weight
    if isinstance(weight, Packed):
        planes = {name: arena.copy(as_numpy(plane)) for name, plane in weight.planes.items()}
        if weight.balance is not None:
            planes["balance"] = weight.balance.copy()
        return Panels(weight.format, weight.outputs, weight.inputs, planes)
    return _interleave(arena, pool, as_numpy(weight))


def _interleave(arena: Arena, pool: _core.Pool, weight: Numpy) -> Panels:
    outputs, inputs = weight.shape
    rows = np.ascontiguousarray(weight).view(np.uint8)
    panels = -(-outputs // PANEL)
    data = arena.take(panels * PANEL * rows.shape[1]).reshape(panels, -1)
    _core.interleave(pool, rows, weight.itemsize, data)
    return Panels(None, outputs, inputs, {"values": data.view(weight.dtype)})


def pack_parts(weights: list[Panels], bias: Array | None) -> Parts:
    parts = []
    start = 0
    for weight in weights:
        stop = start + weight.outputs
        own_bias = None if bias is None else pad_to(as_numpy(bias)[start:stop], PANEL)
        parts.append(_matrix(weight, own_bias))
        start = stop
    return tuple(parts)


def _matrix(weight: Panels, bias: NDArray[np.float32] | None) -> _core.Matrix:
    planes = weight.planes
    if weight.format is None:
        values = planes["values"]
        return _core.Matrix(_FORMATS[values.dtype], weight.outputs, weight.inputs, values.view(np.uint8), bias)
    format = weight.format
    kind = _core.Format[format.name]
    arrays: dict[str, Any] = planes | _codebook(format)
    return _core.Matrix(kind, weight.outputs, weight.inputs, bias=bias, group=format.group, **arrays)


@functools.cache
def _codebook(format: Format) -> dict[str, Any]:
    """As kernels.h and grids.h have it."""
    if not (book := format.codebook):
        return {}
    levels = book.levels.astype(np.int16) + _core.middle_level(_core.Format[format.name])
    arguments = {"levels": levels.astype(np.uint8), "unit": book.unit}
    if book.grid is not None:
        shifts = np.array([0, 8, 4, 12, 2, 10, 6, 14])[: book.grid.shape[1]]
        arguments["grid"] = (book.grid << shifts).sum(1, dtype=np.uint16)
    return arguments
