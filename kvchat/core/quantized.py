"""Quantised matrices in torch, one output a row: their weights, and their way into panels and back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvchat_weights.arrays import as_numpy, as_tensor
from kvchat_weights.codebooks import codebook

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
def table(coding: str, name: str, device: torch.device) -> Tensor:
    """The levels or the grid of a codebook."""
    return torch.tensor(getattr(codebook(coding), name), device=device)


@functools.cache
def hadamard(device: torch.device) -> Tensor:
    return as_tensor(hadamard_matrix(RUN)).to(device)


def rotate(rows: Tensor) -> Tensor:
    runs = rows.reshape(-1, RUN)
    return (runs @ hadamard(rows.device)).view(rows.shape)


def run_halves(rows: Tensor) -> Tensor:
    """[..., runs, 8, half, 2]. One half has a run's inputs 0, 1, 4, 5, 8, 9 and so on; the other has the rest."""
    return torch.unflatten(rows, -1, (-1, RUN // 4, 2, 2))


def _fields(packed: Tensor, bits: int) -> Tensor:
    """[..., field, byte]: the lowest bits of each byte, then the next higher ones, and so on."""
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-2)


@dataclass(frozen=True)
class Quantized:
    """A matrix, one output a row."""

    format: Format
    inputs: int
    codes: Tensor  # uint8 [outputs, runs * RUN * bits / 8]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # with 4 bits: [outputs, groups]
    balance: Tensor | None = None  # float32 [runs * RUN], or in a stack of experts perhaps [experts, runs * RUN]
    # Only blocks may have these.
    steps: Tensor | None = None  # int8 [outputs, runs * RUN / step_width]
    offsets: Tensor | None = None  # as the scales
    offset_steps: Tensor | None = None

    @property
    def has_many_balances(self) -> bool:
        return self.balance is not None and self.balance.ndim == 2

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

        steps, offset_steps = self.steps, self.offset_steps
        if steps is not None and self.format.has_short_steps:
            steps, offset_steps = steps & 15, steps >> 4 & 15
            steps = 2 * steps + 1 if self.format.has_grid else steps
        scales = factors(self.scales, steps)
        if self.zeros is not None:
            return scales * (codes - factors(self.zeros) / 16)
        if self.offsets is not None:
            return scales * codes + factors(self.offsets, offset_steps)
        if book := self.format.codebook:
            return scales * book.unit * table(self.format.coding, "levels", codes.device)[codes.int()]
        return scales * (codes.float() - (1 << self.format.bits - 1))

    def _unpacked_codes(self) -> Tensor:
        """A byte each."""
        bits, low_bits = self.format.bits, self.format.low_bits
        if bits == 8:
            return self.codes
        low, high = torch.unflatten(self.codes, 1, (-1, 4 * bits)).tensor_split([4 * low_bits], dim=2)
        codes = self._on_grid(low) if self.format.has_grid else _fields(low, low_bits).flatten(1)
        if high_bits := bits - low_bits:
            words = torch.unflatten(high, 2, (-1, 4))
            codes |= _fields(words, high_bits).flatten(1) << (3 if self.format.has_grid else low_bits)
        return codes

    def _on_grid(self, low_bytes: Tensor) -> Tensor:
        assert self.steps is not None
        points = low_bytes.reshape(*self.steps.shape, -1).int()
        if self.format.step_width < RUN:
            high_bits = _fields(self.steps[..., None], 4 // points.shape[2])[:, :, points.shape[2] :, 0]
            points |= high_bits.int() << 8
        return table(self.format.coding, "grid", points.device)[points].flatten(1)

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
    """Joins their rows. They must have one format, and only experts may differ in their balance."""
    planes = {name: torch.cat([part.planes()[name] for part in parts]) for name in parts[0].planes()}
    whole = parts[0].with_planes(planes)
    if all(map(whole.reads_like, parts)):
        return whole
    return replace(whole, balance=torch.stack([part.balance for part in parts if part.balance is not None]))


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
    if matrix.format.coding == "mxfp4":  # its scales have float32's range
        rows["scales"] = rows["scales"].view(torch.bfloat16)
    balance = None if matrix.balance is None else as_tensor(matrix.balance)
    return Quantized(matrix.format, matrix.inputs, balance=balance, **rows)


def select(matrix: Packed, rows: range, columns: range) -> Packed:
    own_rows = unpack(matrix).map_planes(lambda plane: plane[rows.start : rows.stop])
    return pack(own_rows.columns(columns.start, columns.stop))
