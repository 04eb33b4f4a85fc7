"""The two sides of a product with quantised weights (see formats.py), both as float16.

Even a bfloat16 model uses float16 here: codes become float16 by bit operations alone, and the scales are stored so.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.core.formats import RUN
from kvchat.core.quantized import Quantized

from .elementwise import Normed


@triton.jit
def load_levels(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, outputs: tl.tensor, runs: tl.tensor,
    dtype: tl.constexpr, RUNS: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[outputs, runs * 32]"""
    GROUPS: tl.constexpr = (RUNS + RUNS_PER_GROUP - 1) // RUNS_PER_GROUP
    present = runs[None, :] < RUNS
    run_at = (outputs[:, None] * RUNS + runs[None, :])[:, :, None]
    group_at = outputs[:, None] * GROUPS + (runs if RUNS_PER_GROUP == 1 else runs // RUNS_PER_GROUP)[None, :]
    if zeros is None:
        stored = tl.load(codes + run_at * 32 + tl.arange(0, 32)[None, None, :], mask=present[:, :, None])
        steps = _as_float16(stored, 0x6400) - (1024 + 128)  # 0x6400 is 1024, and its last bit is worth 1
    else:
        stored = tl.load(codes + run_at * 16 + tl.arange(0, 16)[None, None, :], mask=present[:, :, None])
        halves = tl.permute(tl.join(stored << 4, stored & 0xF0), (0, 1, 3, 2))
        sixteenths = tl.reshape(halves, (outputs.shape[0], runs.shape[0], 32))
        zero = tl.load(zeros + group_at, mask=present)[:, :, None]
        steps = _as_float16(sixteenths, 0x5400) - _as_float16(zero, 0x5400)  # 64, whose last bit is worth 1/16
    levels = steps.to(dtype) * tl.load(scales + group_at, mask=present, other=0.0)[:, :, None].to(dtype)
    return tl.reshape(levels, (outputs.shape[0], runs.shape[0] * 32))


@triton.jit
def load_blocks(
    codes: tl.tensor, scales: tl.tensor, steps: tl.tensor, offsets: tl.tensor, offset_steps: tl.tensor,
    table: tl.tensor, outputs: tl.tensor, runs: tl.tensor,
    dtype: tl.constexpr, RUNS: tl.constexpr, RUNS_PER_GROUP: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As load_levels(), for GGUF's blocks. Their factors are multiplied in float32."""
    GROUPS: tl.constexpr = (RUNS + RUNS_PER_GROUP - 1) // RUNS_PER_GROUP
    present = (runs < RUNS)[None, :, None]
    run_at = (outputs[:, None] * RUNS + runs[None, :])[:, :, None]
    group_at = (outputs[:, None] * GROUPS + runs[None, :] // RUNS_PER_GROUP)[:, :, None]
    index = tl.arange(0, 32)[None, None, :]
    run = codes + run_at * (4 * BITS)
    if BITS == 8:
        code = tl.load(run + index, mask=present, other=0).to(tl.int32)
    else:
        code = (tl.load(run + index % 16, mask=present, other=0).to(tl.int32) >> index // 16 * 4) & 15
    if BITS == 5 or BITS == 6:
        place = index // 4 * (BITS - 4)
        high = tl.load(run + 16 + place // 8 * 4 + index % 4, mask=present, other=0).to(tl.int32)
        code |= ((high >> place % 8) & ((1 << (BITS - 4)) - 1)) << 4

    step_at = run_at * 2 + index // 16 if BITS == 6 else run_at
    scale = _factor(scales, steps, group_at, step_at, present)
    if offsets is not None:
        levels = scale * code + _factor(offsets, offset_steps, group_at, step_at, present)
    elif table is not None:
        levels = scale * tl.load(table + code)
    else:
        levels = scale * (code - (1 << (BITS - 1)))
    return tl.reshape(levels.to(dtype), (outputs.shape[0], runs.shape[0] * 32))


@triton.jit
def _factor(
    by_group: tl.tensor, steps: tl.tensor, group_at: tl.tensor, step_at: tl.tensor, present: tl.tensor
) -> tl.tensor:
    factor = tl.load(by_group + group_at, mask=present, other=0.0).to(tl.float32)
    if steps is not None:
        factor = factor * tl.load(steps + step_at, mask=present, other=0)
    return factor


@triton.jit
def _as_float16(byte: tl.tensor, BASE: tl.constexpr) -> tl.tensor:
    """The float16 number BASE, with this byte as its last bits."""
    return (byte.to(tl.uint16) | BASE).to(tl.float16, bitcast=True)


@triton.jit
def prepare_kernel(
    x: tl.tensor, norm: tl.tensor, balance: tl.tensor, out: tl.tensor, row_scales: tl.tensor, eps: tl.tensor,
    INPUTS: tl.constexpr, RUNS: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """out * row_scale = rotate(norm(x) * balance), for one row. The scale keeps it within the range of float16."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_R)[:, None] * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(x + row * INPUTS + columns, mask=columns < INPUTS, other=0.0).to(tl.float32)
    row_scale = 1.0
    if norm is not None:
        row_scale = tl.rsqrt(tl.sum(values * values) / INPUTS + eps)
        values *= tl.load(norm + columns, mask=columns < INPUTS, other=0.0)
    if balance is not None:
        values *= tl.load(balance + columns, mask=columns < INPUTS, other=0.0) * 32**-0.5
        for _ in tl.static_range(5):  # the fast Hadamard transform
            even, odd = tl.split(tl.reshape(values, (BLOCK_R, 16, 2)))
            values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCK_R, 32))
    unit = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 1024
    tl.store(
        out + row * (RUNS * 32) + columns, (values * (1 / unit)).to(out.dtype.element_ty), mask=columns < RUNS * 32
    )
    tl.store(row_scales + row, row_scale * unit)


def prepare(source: Tensor | Normed, weight: Quantized, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows that this matrix's levels multiply, and a factor for each."""
    x, norm, eps = source if isinstance(source, Normed) else (source.contiguous(), None, 0.0)
    runs = triton.cdiv(weight.inputs, RUN)
    block = triton.next_power_of_2(runs)
    out = x.new_empty(len(x), runs * RUN, dtype=torch.float32 if dtype == torch.float32 else torch.float16)
    row_scales = x.new_empty(len(x), dtype=torch.float32)
    warps = min(max(block // 16, 1), 16)
    prepare_kernel[(len(x),)](
        x, norm, weight.balance, out, row_scales, eps, weight.inputs, runs, block, num_warps=warps
    )
    return out, row_scales
