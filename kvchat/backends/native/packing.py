"""Lays weights out as the kernels read them: panels of 16 outputs (Matrix in kernels.h)."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import DTYPES
from ..memory import Arena
from . import _core
from ._core import PANEL

_FORMATS = {dtype: _core.Format[name] for name, dtype in DTYPES.items()}


def pack(parts: list[Tensor], bias: Tensor | None, gated: bool, arena: Arena) -> _core.Matrix:
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))  # every value stays exact
    outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
    rows = _in_panels(parts, gated)
    panels = arena.take(rows.numel() * dtype.itemsize).view(len(rows), -1)
    panels.view(dtype).view(-1, inputs, PANEL).copy_(rows.transpose(1, 2))
    if bias is not None:
        bias = _in_panels(list(bias[:, None].chunk(2 if gated else 1)), gated).flatten()
    return _core.Matrix(panels.numpy(), _FORMATS[dtype], outputs, inputs, None if bias is None else bias.numpy())


def _in_panels(parts: list[Tensor], gated: bool) -> Tensor:
    """[panels, PANEL, inputs]. A gated panel is half gate and half up, so that they meet in registers."""
    if gated:
        return torch.cat([_in_groups(part, PANEL // 2) for part in parts], dim=1)
    return _in_groups(torch.cat(parts) if len(parts) > 1 else parts[0], PANEL)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    if padding := -len(rows) % size:
        rows = F.pad(rows, (0, 0, 0, padding))
    return torch.unflatten(rows, 0, (-1, size))
