"""The one definition of each quantised format. Every back end computes with these very codes.

Each row is cut into groups of 32, the last padded with zeros.

    q8   weight = scale * code                 code: int8, -127 to 127     8.5 bits a weight
    q4   weight = scale * (code - zero / 16)   code: 4 bits; zero: uint8   4.75 bits a weight

Scales are float16. In q4, byte j of a group holds code j in its low half and code j + 16 in its high half.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
BYTES_PER_WEIGHT = {"q8": 8.5 / 8, "q4": 4.75 / 8}
_PIECE = 1 << 18  # weights at a time, so that the search runs in the processor's cache


@dataclass(frozen=True)
class Quantized:
    inputs: int
    codes: Tensor  # q8: int8 [outputs, groups * 32]; q4: uint8 [outputs, groups * 16]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # q4: [outputs, groups]

    @property
    def format(self) -> str:
        return "q8" if self.zeros is None else "q4"

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.codes, "scales": self.scales} | ({} if self.zeros is None else {"zeros": self.zeros})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized(self.inputs, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = torch.unflatten(self.codes, 1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            codes = torch.cat((codes & 15, codes >> 4), dim=2) - self.zeros[..., None] / 16
        return (codes * self.scales[..., None].float()).flatten(1)[:, : self.inputs].to(dtype)


Weight = Tensor | Quantized  # [outputs, inputs]


def stack(parts: list[Quantized]) -> Quantized:
    columns = {name: torch.cat([part.tensors()[name] for part in parts]) for name in parts[0].tensors()}
    return Quantized(parts[0].inputs, **columns)


def quantize(weight: Tensor, format: str) -> Quantized:
    inputs, encode = weight.shape[1], {"q8": _q8, "q4": _q4}[format]
    pieces = (F.pad(rows.float(), (0, -inputs % GROUP)) for rows in weight.split(max(_PIECE // inputs, 1)))
    return stack([Quantized(inputs, *encode(rows.view(len(rows), -1, GROUP))) for rows in pieces])


def _as_stored(scales: Tensor) -> Tensor:
    return scales.clamp(min=2**-24).half().float()


def _q8(groups: Tensor) -> tuple[Tensor, ...]:
    """Of a few scales that all cover the group, keeps the one that happens to round best."""
    tried = _as_stored(groups.abs().amax(2, keepdim=True) / torch.tensor([127, 126.2, 125.4, 124.6, 123.8, 123]))
    errors = [(groups / each).round_().mul_(each).sub_(groups).square_().sum(2) for each in tried.split(1, dim=2)]
    scales = tried.gather(2, torch.stack(errors, dim=2).argmin(2, keepdim=True))
    return (groups / scales).round_().clamp_(-127, 127).to(torch.int8).flatten(1), scales[..., 0].half()


def _q4(groups: Tensor) -> tuple[Tensor, ...]:
    """Tries several ranges for each group, refits each by least squares, and keeps the best."""
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    mean = groups.mean(2, keepdim=True)
    centred = groups - mean

    def nearest(scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.addcmul(zeros, groups, 1 / scales).round_().clamp_(0, 15)

    best: tuple[Tensor, ...] = torch.full_like(mean, -1), high, low  # explained variance, scale, zero
    for levels in (14.2, 14.6, 15.0, 15.4, 15.8, 16.3):
        step = (high - low).clamp(min=1e-12) / levels
        codes = nearest(step, 7.5 - (high + low) / 2 / step)
        code_mean = codes.mean(2, keepdim=True)
        codes -= code_mean
        covariance, variance = (codes * centred).sum(2, keepdim=True), codes.square_().sum(2, keepdim=True)
        scales = torch.where(variance > 0, covariance / variance, step)
        zeros = code_mean - mean / scales
        # A group on one side of 0 would need a zero that the format cannot hold; it keeps the plain range.
        holdable = (zeros >= 0) & (zeros < 16)
        plain = torch.zeros_like(mean), step * levels / 15, -low / (step * levels / 15)
        fitted = [torch.where(holdable, *pair) for pair in zip((covariance * scales, scales, zeros), plain)]
        better = ~(fitted[0] <= best[0])  # NaN weights stay NaN
        best = tuple(torch.where(better, *pair) for pair in zip(fitted, best))

    scales, zeros = _as_stored(best[1]), (best[2] * 16).round().clamp(0, 255)
    first, second = nearest(scales, zeros / 16).to(torch.uint8).chunk(2, dim=2)
    return (first | second << 4).flatten(1), scales[..., 0].half(), zeros[..., 0].to(torch.uint8)


def quantize_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """The q8 cache: int8 codes, and one float32 scale for each head of each token."""
    scales = heads.float().abs().amax(-1, keepdim=True) / 127
    return (heads / scales.clamp(min=1e-30)).round().to(torch.int8), scales
