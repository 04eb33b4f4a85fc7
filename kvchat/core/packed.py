"""Quantised matrices in panels of 16 outputs: as they are stored, and as the native kernels read them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import Format, Quantized

PANEL = 16


def _element(plane: str) -> torch.dtype:
    """What stays together in a panel. A dot-product instruction takes four bytes of codes for each output."""
    return {"codes": torch.int32, "scales": torch.int16, "zeros": torch.uint8}[plane]


@dataclass(frozen=True)
class Packed:
    format: Format
    outputs: int
    inputs: int
    planes: dict[str, Tensor]  # those of Quantized, as bytes: [panels, elements of a row * PANEL * element size]
    balance: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())


Weight = Tensor | Packed  # a Tensor is exact, and [outputs, inputs]


def pack(matrix: Quantized) -> Packed:
    outputs = len(matrix.codes)
    planes = {}
    for name, plane in matrix.planes().items():
        rows = F.pad(plane.contiguous().view(_element(name)), (0, 0, 0, -outputs % PANEL))
        panels = rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)
        planes[name] = panels.flatten(1).contiguous().view(torch.uint8)
    return Packed(matrix.format, outputs, matrix.inputs, planes, matrix.balance)


def unpack(matrix: Packed) -> Quantized:
    rows = {}
    for name, plane in matrix.planes.items():
        panels = plane.view(_element(name)).view(len(plane), -1, PANEL).transpose(1, 2)
        rows[name] = panels.flatten().view(len(plane) * PANEL, -1)[: matrix.outputs]
    codes = rows["codes"].view(torch.uint8)
    scales = rows["scales"].view(torch.float16)
    return Quantized(matrix.format, matrix.inputs, codes, scales, rows.get("zeros"), matrix.balance)


def select(matrix: Packed, rows: range, columns: range) -> Packed:
    if len(rows) == matrix.outputs and len(columns) == matrix.inputs:
        return matrix
    own_rows = unpack(matrix).map_planes(lambda plane: plane[rows.start : rows.stop])
    return pack(own_rows.columns(columns.start, columns.stop))
