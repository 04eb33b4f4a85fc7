"""Quantised matrices in torch, one output a row: their weights, and their way into panels and back."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat_weights.arrays import as_numpy, as_tensor

from .formats import PANEL, Q8_OFFSET, RUN, Format, Packed
from .kv_formats import hadamard_matrix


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

    def planes(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        planes = {"codes": self.codes, "scales": self.scales}
        if self.zeros is not None:
            planes["zeros"] = self.zeros
        return planes

    def with_planes(self, planes: dict[str, Tensor]) -> "Quantized":
        return replace(self, codes=planes["codes"], scales=planes["scales"], zeros=planes.get("zeros"))

    def map_planes(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return self.with_planes({name: change(plane) for name, plane in self.planes().items()})

    def to(self, device: torch.device) -> "Quantized":
        moved = self.map_planes(lambda plane: plane.to(device))
        return moved if self.balance is None else replace(moved, balance=self.balance.to(device))

    def levels(self) -> Tensor:
        """float32 [outputs, runs * RUN]"""
        runs_per_group = self.format.group // RUN
        codes = torch.unflatten(self.codes, 1, (-1, RUN * self.format.bits // 8))

        def for_each_run(by_group: Tensor) -> Tensor:
            repeated = by_group.float()[..., None].expand(-1, -1, runs_per_group)
            return repeated.flatten(1)[:, : codes.shape[1], None]

        if self.zeros is None:
            steps = codes.float() - Q8_OFFSET
        else:
            steps = torch.cat((codes & 15, codes >> 4), dim=2) - for_each_run(self.zeros) / 16
        return (steps * for_each_run(self.scales)).flatten(1)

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
        bits = self.format.bits
        return Quantized(
            Format(bits, group),
            stop - start,
            codes=self.codes[:, start * bits // 8 : padded_stop * bits // 8].contiguous(),
            scales=self.scales[:, groups],
            zeros=None if self.zeros is None else self.zeros[:, groups],
            balance=None if self.balance is None else self.balance[start:padded_stop].clone(),
        )

    def reads_like(self, other: "Quantized") -> bool:
        """Whether the two can be stacked into one matrix."""
        if self.balance is None or other.balance is None:
            return self.format == other.format and self.balance is other.balance
        return self.format == other.format and self.balance.equal(other.balance)


def stack(parts: list[Quantized]) -> Quantized:
    """They must all read alike."""
    names = parts[0].planes()
    return parts[0].with_planes({name: torch.cat([part.planes()[name] for part in parts]) for name in names})


def _element(plane: str) -> torch.dtype:
    """What stays together in a panel. A dot-product instruction takes four bytes of codes for each output."""
    return {"codes": torch.int32, "scales": torch.int16, "zeros": torch.uint8}[plane]


def pack(matrix: Quantized) -> Packed:
    outputs = len(matrix.codes)
    planes = {}
    for name, plane in matrix.planes().items():
        rows = F.pad(plane.contiguous().view(_element(name)), (0, 0, 0, -outputs % PANEL))
        panels = rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)
        planes[name] = as_numpy(panels.flatten(1).contiguous().view(torch.uint8))
    balance = None if matrix.balance is None else as_numpy(matrix.balance)
    return Packed(matrix.format, outputs, matrix.inputs, planes, balance)


def unpack(matrix: Packed) -> Quantized:
    rows = {}
    for name, plane in matrix.planes.items():
        panels = as_tensor(plane).view(_element(name)).view(len(plane), -1, PANEL).transpose(1, 2)
        rows[name] = panels.flatten().view(len(plane) * PANEL, -1)[: matrix.outputs]
    codes = rows["codes"].view(torch.uint8)
    scales = rows["scales"].view(torch.float16)
    balance = None if matrix.balance is None else as_tensor(matrix.balance)
    return Quantized(matrix.format, matrix.inputs, codes, scales, rows.get("zeros"), balance)


def select(matrix: Packed, rows: range, columns: range) -> Packed:
    own_rows = unpack(matrix).map_planes(lambda plane: plane[rows.start : rows.stop])
    return pack(own_rows.columns(columns.start, columns.stop))
