"""Lays weights out as the kernels read them: panels of 16 outputs (Matrix in kernels.h)."""

from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...formats import Quantized, Weight
from ..base import DTYPES
from ..memory import Arena
from . import _core
from ._core import PANEL, Format

_FORMATS = {dtype: Format[name] for name, dtype in DTYPES.items()}


def pack(parts: list[Weight], bias: Tensor | None, gated: bool, arena: Arena, pool: _core.Pool) -> _core.Matrix:
    def in_panels(tensors: list[Tensor], element_bytes: int | None = None) -> NDArray[np.uint8]:
        rows = [each.contiguous().view(torch.uint8).numpy() for each in tensors]
        panels = -(-sum(map(len, rows)) // PANEL)
        out = arena.take(panels * PANEL * rows[0].shape[1]).view(panels, -1).numpy()
        _core.interleave(pool, rows, element_bytes or tensors[0].element_size(), gated, out)
        return out

    biases = None if bias is None else in_panels(list(bias[:, None].chunk(2 if gated else 1)))
    if quantized := [part for part in parts if isinstance(part, Quantized)]:
        first, outputs = quantized[0], sum(len(part.codes) for part in quantized)
        # A dot-product instruction takes four bytes of codes for each output.
        planes = {
            name: in_panels([part.tensors()[name] for part in quantized], 4 if name == "codes" else None)
            for name in first.tensors()
        }
        return _core.Matrix(
            planes["codes"], Format[first.format], outputs, first.inputs, biases, planes["scales"], planes.get("zeros")
        )
    exact = [part for part in parts if isinstance(part, Tensor)]
    dtype = reduce(torch.promote_types, (part.dtype for part in exact))  # every value stays as it is
    panels = in_panels([part.to(dtype) for part in exact])
    return _core.Matrix(panels, _FORMATS[dtype], sum(map(len, exact)), exact[0].shape[1], biases, None, None)
