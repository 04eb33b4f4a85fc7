"""Turns activations into the rows that a quantised matrix's levels multiply."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.core.formats import RUN
from kvchat.core.quantized import Quantized

from .elementwise import Normed
from .overlap import wait_for_inputs
from .splits import Gpu


@triton.jit
def prepare_kernel(
    x: tl.tensor, norm: tl.tensor, balance: tl.tensor, choices: tl.tensor, out: tl.tensor, row_scales: tl.tensor,
    eps: tl.tensor, INPUTS: tl.constexpr, COPIES: tl.constexpr, RUNS: tl.constexpr, BLOCK_R: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """out * row_scale = rotate(norm(x) * balance), for one row. The scale keeps it within the range of 16 bits."""
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    runs = tl.arange(0, BLOCK_R)[:, None]
    columns = runs * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(x + row // COPIES * INPUTS + columns, mask=columns < INPUTS, other=0.0).to(tl.float32)
    row_scale = 1.0
    if norm is not None:
        row_scale = tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
        values *= tl.load(norm + columns, mask=columns < INPUTS, other=0.0)
    if choices is not None:
        balance += tl.load(choices + row) * (RUNS * 32)
    if balance is not None:
        values *= tl.load(balance + columns, mask=columns < INPUTS, other=0.0) * 32**-0.5
        for _ in tl.static_range(5):  # the fast Hadamard transform
            even, odd = tl.split(tl.reshape(values, (BLOCK_R, 16, 2)))
            values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCK_R, 32))
    # The first pair of every word of codes comes before the second pairs, in each half of a run.
    values = tl.reshape(tl.permute(tl.reshape(values, (BLOCK_R, 2, 4, 2, 2)), (0, 1, 3, 2, 4)), (BLOCK_R, 32))
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")))  # a NaN must not be lost in an integer
    IS_INTEGER: tl.constexpr = out.dtype.element_ty == tl.int16
    unit = tl.maximum(largest, 1e-30) / (32767 if IS_INTEGER else 1024)
    values *= 1 / unit
    if IS_INTEGER:  # [quarter, run, 8], so that neighbouring threads of the product read neighbouring words
        values = tl.floor(values + 0.5)
        within = tl.arange(0, 32)[None, :]
        columns = within // 8 * (RUNS * 8) + runs * 8 + within % 8
    tl.store(out + row * (RUNS * 32) + columns, values.to(out.dtype.element_ty), mask=runs < RUNS)
    tl.store(row_scales + row, row_scale * unit)


def prepare(
    gpu: Gpu, source: Tensor | Normed, weight: Quantized, dtype: torch.dtype, choices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The rows, in `dtype`, and a factor for each. With `choices` each has a row, under its expert's balance."""
    x, norm, eps = source if isinstance(source, Normed) else (source.contiguous(), None, 0.0)
    rows = len(x if choices is None else choices)
    runs = triton.cdiv(weight.inputs, RUN)
    block = triton.next_power_of_2(runs)
    out = x.new_empty(rows, runs * RUN, dtype=dtype)
    row_scales = x.new_empty(rows, dtype=torch.float32)
    warps = min(max(block // 16, 1), 16)
    prepare_kernel[(rows,)](
        x, norm, weight.balance, choices, out, row_scales, eps, weight.inputs, rows // len(x), runs, block,
        num_warps=warps, **gpu.overlap,
    )  # fmt: skip
    return out, row_scales
