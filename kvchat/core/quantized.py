"""Quantised matrices in torch, one output a row: their weights, and their way into panels and back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvchat_weights.arrays import as_numpy, as_tensor
from kvchat_weights.blocks import TABLE

from .formats import PANEL, RUN, Format, Packed, into_panels, panel_element
from .kv_formats import hadamard_matrix

_PLANE_TYPES = {
    "codes": torch.uint8,
    "scales": torch.float16,
    "zeros": torch.uint8,
    "steps": torch.int8,
    "offsets": torch.float16,
    "offset_steps": torch.int8,
}


@functools.cache
def table(device: torch.device) -> Tensor:
    return torch.tensor(TABLE, device=device)


@functools.cache
def hadamard(device: torch.device) -> Tensor:
    return as_tensor(hadamard_matrix(RUN)).to(device)


def rotate(rows: Tensor) -> Tensor:
    runs = rows.reshape(-1, RUN)
    return (runs @ hadamard(rows.device)).view(rows.shape)


def run_halves(rows: Tensor) -> Tensor:
    """[..., runs, 8, half, 2]. One half has a run's inputs 0, 1, 4, 5, 8, 9 and so on; the other has the rest."""
    return torch.unflatten(rows, -1, (-1, RUN // 4, 2, 2))


@dataclass(frozen=True)
class Quantized:
    """A matrix, one output a row."""

    format: Format
    inputs: int
    codes: Tensor  # uint8 [outputs, runs * RUN * bits / 8]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # with 4 bits: [outputs, groups]
    balance: Tensor | None = None  # float32 [runs * RUN]
    # Only blocks may have these.
    steps: Tensor | None = None  # int8 [outputs, runs * RUN / step_width]
    offsets: Tensor | None = None  # as the scales
    offset_steps: Tensor | None = None

    def planes(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        return {name: plane for name in _PLANE_TYPES if (plane := getattr(self, name)) is not None}

    def with_planes(self, planes: dict[str, Tensor]) -> "Quantized":
        return Quantized(self.format, self.inputs, balance=self.balance, **planes)

    def map_planes(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return self.with_planes({name: change(plane) for name, plane in self.planes().items()})

    def to(self, device: torch.device) -> "Quantized":
        moved = self.map_planes(lambda plane: plane.to(device))
        return moved if self.balance is None else replace(moved, balance=self.balance.to(device))

    def levels(self) -> Tensor:
        """float32 [outputs, runs * RUN]. For GGUF's blocks, Blocks.values() is the same formula in numpy."""
        codes = self._unpacked_codes()

        def spread(plane: Tensor, width: int) -> Tensor:
            return plane.float()[..., None].expand(-1, -1, width).flatten(1)[:, : codes.shape[1]]

        def factors(by_group: Tensor, steps: Tensor | None = None) -> Tensor:
            own = spread(by_group, self.format.group)
            return own if steps is None else own * spread(steps, self.format.step_width)

        scales = factors(self.scales, self.steps)
        if self.zeros is not None:
            return scales * (codes - factors(self.zeros) / 16)
        if self.offsets is not None:
            return scales * codes + factors(self.offsets, self.offset_steps)
        if self.format.coding == "table":
            return scales * table(codes.device)[codes.int()]
        return scales * (codes.float() - (1 << self.format.bits - 1))

    def _unpacked_codes(self) -> Tensor:
        """A byte each."""
        bits = self.format.bits
        if bits == 8:
            return self.codes
        runs = torch.unflatten(self.codes, 1, (-1, RUN * bits // 8))
        low, high = runs.tensor_split([RUN // 2], dim=2)
        codes = torch.cat((low & 15, low >> 4), dim=2)
        if high_bits := bits - 4:
            words = torch.unflatten(high, 2, (-1, 4))
            shifted = torch.stack([words >> shift for shift in range(0, 8, high_bits)], dim=3)
            codes |= (shifted.flatten(2) & (1 << high_bits) - 1) << 4
        return codes.flatten(1)

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that the codes stand for, [outputs, inputs]."""
        weights = self.levels()
        if self.balance is not None:
            weights = rotate(weights) * self.balance
        return weights[:, : self.inputs].to(dtype)

    def columns(self, start: int, stop: int) -> "Quantized":
        """The same weights for some inputs, which must be whole runs or reach to the last."""
        assert start % RUN == 0 and (stop % RUN == 0 or stop == self.inputs)
        padded_stop = stop + -stop % RUN
        # A slice that begins inside a group gets narrower groups, which repeat their scale.
        group = math.gcd(self.format.group, start)
        groups = torch.arange(start, stop, group) // self.format.group
        planes = {}
        for name, plane in self.planes().items():
            if name == "codes":
                bits = self.format.bits
                planes[name] = plane[:, start * bits // 8 : padded_stop * bits // 8].contiguous()
            elif name.endswith("steps"):
                width = self.format.step_width
                planes[name] = plane[:, start // width : padded_stop // width].contiguous()
            else:
                planes[name] = plane[:, groups]
        balance = None if self.balance is None else self.balance[start:padded_stop].clone()
        return Quantized(replace(self.format, group=group), stop - start, balance=balance, **planes)

    def reads_like(self, other: "Quantized") -> bool:
        """Whether the two can be stacked into one matrix."""
        if self.format != other.format or self.planes().keys() != other.planes().keys():
            return False
        if self.balance is None or other.balance is None:
            return self.balance is other.balance
        return self.balance.equal(other.balance)


def stack(parts: list[Quantized]) -> Quantized:
    """Joins their rows. reads_like() must hold between all of them."""
    names = parts[0].planes()
    return parts[0].with_planes({name: torch.cat([part.planes()[name] for part in parts]) for name in names})


def pack(matrix: Quantized) -> Packed:
    planes = {name: into_panels(name, as_numpy(plane)) for name, plane in matrix.planes().items()}
    balance = None if matrix.balance is None else as_numpy(matrix.balance)
    return Packed(matrix.format, len(matrix.codes), matrix.inputs, planes, balance)


def unpack(matrix: Packed) -> Quantized:
    rows = {}
    for name, plane in matrix.planes.items():
        elements = as_tensor(plane).view(getattr(torch, panel_element(name)))
        panels = elements.view(len(plane), -1, PANEL).transpose(1, 2)
        rows[name] = panels.flatten().view(len(plane) * PANEL, -1)[: matrix.outputs].view(_PLANE_TYPES[name])
    balance = None if matrix.balance is None else as_tensor(matrix.balance)
    return Quantized(matrix.format, matrix.inputs, balance=balance, **rows)


def select(matrix: Packed, rows: range, columns: range) -> Packed:
    own_rows = unpack(matrix).map_planes(lambda plane: plane[rows.start : rows.stop])
    return pack(own_rows.columns(columns.start, columns.stop))
