"""The one definition of each quantised format. Every back end computes with these very codes.

A row is padded with zeros to whole runs of 32 inputs. A group of runs shares a float16 scale; the
last group may be short.

    8 bits   level = scale * (code - 128)         code: uint8, from 1 to 255
    4 bits   level = scale * (code - zero / 16)   zero: uint8, one for each group

With 4 bits, byte j of a run holds code j in its low half and code j + 16 in its high half.

Without a balance, the levels are the weights. With one, weights = rotate(levels) * balance, so that
x @ weights.T = rotate(x * balance) @ levels.T. Both sides of that product have few outliers.

With 8 bits, the signed codes of each half of a run (see `run_halves`) have a norm of at most 181.
x86 kernels without VNNI sum a half's products in 16 bits, and by Cauchy-Schwarz they then fit.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

QUANTIZATION_VERSION = 2  # raise it whenever a checkpoint would get other codes; what was derived is then made again
RUN = 32
Q8_OFFSET = 128


@dataclass(frozen=True)
class Format:
    bits: int  # 8 or 4
    group: int  # inputs that share a scale: 32, 64, 128 or 256

    @property
    def name(self) -> str:
        return f"q{self.bits}"

    @property
    def bytes_per_weight(self) -> float:
        group_bytes = 3 if self.bits == 4 else 2
        return self.bits / 8 + group_bytes / self.group


Q8 = Format(bits=8, group=256)
Q8_FINE = Format(bits=8, group=64)
Q4 = Format(bits=4, group=32)


@functools.cache
def hadamard(device: torch.device) -> Tensor:
    """The orthonormal Hadamard matrix of a run. It is symmetric, and its own inverse."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(RUN)] for row in range(RUN)]
    return (torch.tensor(signs) / math.sqrt(RUN)).to(device)


def rotate(rows: Tensor) -> Tensor:
    runs = rows.reshape(-1, RUN)
    return (runs @ hadamard(rows.device)).view(rows.shape)


def pad_to(rows: Tensor, multiple: int, value: float = 0) -> Tensor:
    missing = -rows.shape[-1] % multiple
    return F.pad(rows, (0, missing), value=value) if missing else rows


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


def quantize_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The q8 cache: int8 codes, and one float32 scale for each head of each token."""
    scales = heads.float().abs().amax(-1, keepdim=True) / 127
    return (heads / scales.clamp(min=1e-30)).round().to(torch.int8), scales
